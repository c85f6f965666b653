"""A server that has the models which a command names. One is started in the background if none runs."""

import contextlib
import fcntl
import os
import shlex
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from lungfish.cli import served
from lungfish.cli.flags import DEFAULT_HOME, Flags
from lungfish.cli.progress import Bar, note
from lungfish.cli.running import NoServerError, ServerClient, published
from lungfish.cli.serve import make_home
from lungfish.errors import EXIT_TEMPORARY, StartupError, TooEarlyError
from lungfish.message import Json
from lungfish.models.catalogue import ModelEntry
from lungfish.models.resolve import Resolver
from lungfish.models.weights import Folder, expand
from lungfish.service.definition import LOG_FILE, define
from lungfish.settings import ModelSpec
from lungfish.supervision.listener import listen

_LOCK_FILE = "start.lock"


def connect(
    home: Path, url: str | None, key: str | None, names: Sequence[str | None]
) -> tuple[ServerClient, list[Json]]:
    """The server, and its entry for each chat model. A new server has the first as its default."""
    if not url and not _runs(home, key):
        make_home(home)
        with (home / _LOCK_FILE).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Another command may be starting one.
            if not _runs(home, key):
                _start(Flags.of_home(home, api_key=key), names)
    server = ServerClient.find(home, url, key)
    return server, [served.chat_model(server, name and _offered_as(server, home, name)) for name in names]


def _runs(home: Path, key: str | None) -> bool:
    try:
        ServerClient.find(home, None, key).get("/v1/models", timeout=300)  # One that is starting answers late.
    except NoServerError:
        return False
    return True


def _offered_as(server: ServerClient, home: Path, name: str) -> str:
    """The server's name for that model. For this home's own server, one that is not here is downloaded."""
    if served.find(server, name) or not server.record(home):
        return name
    resolver = Flags.of_home(home).resolver(note)
    try:
        model = resolver.find(name)
    except StartupError:
        return name
    if not served.find(server, name := _full_name(model)):
        if _named_by_path(model):
            raise StartupError(
                f"The running server opens no folder that {home / 'models.toml'} does not list. "
                f"Add {name} there, or run `{_stop_command(home)}` and try again."
            )
        _download(resolver, name, {})
    return name


def _named_by_path(model: ModelEntry) -> bool:
    return not (model.configured or model.built_in) and model.weights == (Folder(expand(model.name, Path.cwd())),)


def _full_name(model: ModelEntry) -> str:
    """The name itself for an alias, the Hub id for its page's URL, and an absolute path for a folder."""
    weights = model.weights[0]
    if _named_by_path(model):
        return os.path.normpath(str(weights))
    return model.name if model.configured or model.built_in or isinstance(weights, Folder) else weights.id


def _download(resolver: Resolver, name: str | None, overrides: dict[str, object]) -> ModelSpec:
    _require_chat(resolver.find(name))
    with Bar() as bar:
        spec = resolver.resolve(name, overrides, bar.show)
    _require_chat(spec)
    return spec


def _require_chat(model: ModelEntry | ModelSpec) -> None:
    if model.task not in ("chat", None):
        raise StartupError(f"{model.name} is for {model.task}, and does not chat. Name another from `lungfish models`.")


def _start(flags: Flags, names: Sequence[str | None]) -> None:
    """What can go wrong, or take long, comes first and in this process, where the user sees it."""
    flags.key()
    listen(flags.host, flags.port).close()
    resolver = flags.resolver(note)
    default, *others = (_full_name(resolver.find(name)) if name else None for name in names)
    spec = _download(resolver, default or flags.model, flags.model_overrides)
    for name in others:
        _download(resolver, name, {})
    note(f"Starting a server with {spec.name}.")
    url = _spawn(flags, [f"--model={default}"] if default else [])
    note(f"The server at {url} stays running in the background. Stop it with `{_stop_command(flags.home)}`.")


def _spawn(flags: Flags, arguments: list[str]) -> str:
    """Gives the server's URL once it is ready."""
    from lungfish.logs import open_log  # Slow to import.

    log = flags.log_file or flags.home / LOG_FILE
    service = define([*arguments, f"--home={flags.home}", f"--log-file={log}"], os.environ)
    key = {"LUNGFISH_API_KEY": flags.api_key} if flags.api_key else {}
    with os.fdopen(open_log(log), "rb") as output:
        start = output.seek(0, os.SEEK_END)
        process = subprocess.Popen(
            service.command,
            cwd=service.directory or "/",  # The user's folder may be deleted while the server runs.
            env=os.environ | key,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Out of reach of this terminal's Ctrl-C, and of its closing.
        )
    try:
        while (record := published(flags.home)).get("pid") != process.pid:
            if (status := process.poll()) is not None:
                kind = TooEarlyError if status == EXIT_TEMPORARY else StartupError
                raise kind(f"The server did not start. {_cause(log, start) or f'It exited with {status}: see {log}.'}")
            time.sleep(0.05)
    except KeyboardInterrupt:
        process.terminate()
        raise
    return str(record["url"])


def _cause(log: Path, start: int) -> str | None:
    """The line with which the server gave up."""
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(start)
        for line in reversed(file.read().decode(errors="replace").splitlines()):
            if line.startswith("lungfish: "):
                return line.removeprefix("lungfish: ")
    return None


def _stop_command(home: Path) -> str:
    usual = expand(os.environ.get("LUNGFISH_HOME") or str(DEFAULT_HOME), Path.cwd())
    return "lungfish stop" if home == usual else f"lungfish stop --home {shlex.quote(str(home))}"
