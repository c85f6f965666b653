"""The `lungfish` command. Every child of a server imports this file again, so it imports nothing heavy."""

import io
import os
import signal
import sys
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

from lungfish.errors import EXIT_CONFIGURATION, EXIT_TEMPORARY, StartupError, TooEarlyError

if TYPE_CHECKING:
    import typer

# Each is a module here, with a function of the same name or, for a group of commands, a typer `app`.
COMMANDS = (
    "run",
    "serve",
    "launch",
    "models",
    "pull",
    "rm",
    "status",
    "logs",
    "stop",
    "restart",
    "doctor",
    "selftest",
    "service",
    "cache",
    "placement",
    "worker",
)
_UNLISTED = ("serve-check",)


def main() -> NoReturn:
    if sys.argv[1:2] == ["serve"]:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])  # Until `serve` can tell what one means.
    import typer

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the terminal's encoding.
    try:
        status = _application(sys.argv[1:2])(sys.argv[1:] or ["--help"], prog_name="lungfish", standalone_mode=False)
    except TooEarlyError as error:
        _fail(str(error), EXIT_TEMPORARY)
    except StartupError as error:
        _fail(str(error))
    except typer.BadParameter as error:
        _fail(error.format_message())
    except typer.TyperException as error:
        command = context.command_path if (context := getattr(error, "ctx", None)) else "lungfish"
        _fail(f"{error.format_message().rstrip('.')}. See `{command} --help`.")
    sys.exit(status)


def _application(named: list[str]) -> "typer.Typer":
    """Holds only the command that is named, if one is, so that it starts without the others' imports."""
    import typer

    from lungfish.cli import root

    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(root.lungfish)
    for name in [name for name in named if name in COMMANDS + _UNLISTED] or COMMANDS:
        identifier = name.replace("-", "_")
        module = import_module(f"lungfish.cli.{identifier}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(getattr(module, identifier))
    return app


def _fail(message: str, status: int = EXIT_CONFIGURATION) -> NoReturn:
    print("lungfish:", " ".join(line.strip() for line in message.splitlines()), file=sys.stderr)
    # launchd restarts whatever exits with a status other than 0, so its agent asks for 0 after a mistake.
    # The check before a restart has the agent's variables too, and must still be seen to fail.
    as_agent = sys.argv[1:2] == ["serve"] and os.environ.get("LUNGFISH_SERVICE") == "launchd"
    sys.exit(0 if status == EXIT_CONFIGURATION and as_agent else status)
