"""`lungfish service`."""

import getpass
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from lungfish.cli.flags import DEFAULT_HOME, Flags, Home
from lungfish.errors import StartupError
from lungfish.service.definition import KEY_FILE, define, save_key
from lungfish.service.launchd import Launchd
from lungfish.service.manager import Manager
from lungfish.service.systemd import Systemd
from lungfish.supervision.listener import listen

app = typer.Typer(
    help="Run the server under systemd or launchd.\n\nExample: lungfish service install -- --model Qwen3.5-9B"
)

Arguments = Annotated[list[str] | None, typer.Argument(metavar="[-- SERVE_ARGS]", help="Flags of `lungfish serve`.")]
ManagerName = Annotated[Literal["launchd", "systemd"] | None, typer.Option("--manager", help="Default: this system's.")]
System = Annotated[bool, typer.Option("--system", help="A systemd system unit, which starts at boot and runs as you.")]
_TAKE_ANY_FLAG = {"ignore_unknown_options": True}


@app.command(context_settings=_TAKE_ANY_FLAG)
def install(arguments: Arguments = None, name: ManagerName = None, system: System = False) -> None:
    """Check the flags, download the model, then install and start the service.

    Run it again to change the flags. LUNGFISH_* variables that are set now go into the service.

    Example: lungfish service install -- --model Qwen3.5-9B --port 9000
    """
    import trio

    from lungfish.cli.serve import make_home, prepare
    from lungfish.cluster.launch import check_launch

    if os.geteuid() == 0 and os.environ.get("SUDO_USER", "root") != "root":
        raise StartupError("Run this without sudo, so that the models and the cache are yours. It asks when it must.")
    manager = _manager(name, system)
    flags = Flags.parse(arguments or [])
    service = define(arguments or [], os.environ)
    manager.require()
    if not manager.path.exists():  # Otherwise the service itself may hold the port.
        listen(flags.host, flags.port).close()
    make_home(flags.home)
    settings = prepare(flags)
    trio.run(check_launch, settings)
    try:
        save_key(service)
        manager.install(service)
    except OSError as error:
        raise StartupError(f"Cannot write {error.filename}: {error.strerror}.") from None
    print(f"Installed {manager.path}. It is starting {settings.model.name}: see `lungfish status`.")
    print(manager.advice(flags.home))
    model = settings.model
    drafter = model.draft.path if model.draft else None
    files = (model.path, model.adapter, model.chat_template, drafter)
    for path in dict.fromkeys((Path(sys.prefix), flags.home, *files, service.directory)):
        if path and (access_problem := manager.access_problem(path)):
            print(
                f"The service may be unable to open {path}: {access_problem}. If it fails, move that.", file=sys.stderr
            )


@app.command()
def uninstall(name: ManagerName = None, system: System = False) -> None:
    """Stop the service and remove it. Models and the home folder stay.

    Example: lungfish service uninstall
    """
    manager = _manager(name, system)
    if not manager.path.exists():
        print(f"There is no {manager.path}, so nothing to remove.")
        return
    manager.uninstall()
    print(f"Stopped the service and removed {manager.path}.")


@app.command()
def status(name: ManagerName = None, system: System = False, home: Home = DEFAULT_HOME) -> None:
    """Show whether the service runs. Exits 3 if it does not.

    Example: lungfish service status
    """
    manager = _manager(name, system)
    if not manager.path.exists():
        print(f"Not installed: there is no {manager.path}. Run `lungfish service install`.")
        raise typer.Exit(3)
    running, words = manager.state()
    print(f"{manager.path}: {words}.\n{manager.advice(home)}")
    raise typer.Exit(0 if running else 3)


@app.command("print", context_settings=_TAKE_ANY_FLAG)
def print_file(arguments: Arguments = None, name: ManagerName = None, system: System = False) -> None:
    """Print the service's file. The flags are not checked, and nothing is changed.

    Example: lungfish service print --manager systemd -- --port 9000
    """
    service = define(arguments or [], os.environ)
    sys.stdout.buffer.write(_manager(name, system).render(service).encode())
    if service.key:
        print(f"The API key is left out. Put it in {service.home / KEY_FILE}, with mode 600.", file=sys.stderr)


def _manager(name: str | None, system: bool) -> Manager:
    if name == "systemd" or (name is None and sys.platform != "darwin"):
        return Systemd(getpass.getuser() if system else None)
    if system:
        raise StartupError("--system is for systemd. Under launchd, Lungfish runs as a login agent: leave it out.")
    return Launchd()
