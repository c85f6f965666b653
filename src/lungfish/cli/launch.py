"""`lungfish launch`."""

import os
import shlex
import shutil
import signal
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal, NoReturn
from urllib.parse import urlsplit

import typer

from lungfish.cli import served
from lungfish.cli.agents import AGENTS, Secret, Target, Variables
from lungfish.cli.flags import DEFAULT_HOME, ApiKey, Home, flag
from lungfish.cli.progress import note
from lungfish.cli.running import RequestError, ServerClient, Url
from lungfish.cli.starting import connect
from lungfish.errors import StartupError
from lungfish.message import Json


def launch(
    client: Annotated[Literal["claude", "codex", "opencode"], typer.Argument(metavar="claude|codex|opencode")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- CLIENT_ARGS]")] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="A name, alias or Hub id. Default: the server's.")
    ] = None,
    small_model: Annotated[
        str | None, flag("--small-model", "NAME", "Another model, for background work such as titles.")
    ] = None,
    show: Annotated[bool, typer.Option("--print", help="Print the settings as a shell command instead.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
    home: Home = DEFAULT_HOME,
) -> None:
    """Start a coding agent on the server, and the server if none runs.

    The agent's own configuration is not edited.

    Example: lungfish launch claude -- --continue
    """
    agent = AGENTS[client]
    program = client if show else shutil.which(client)
    if program is None:
        raise StartupError(f"`{client}` is not on the PATH. Install {agent.title} with `npm i -g {agent.package}`.")
    names = [model, small_model] if small_model else [model]
    if show:
        server = ServerClient.find(home, url, api_key)
        entries = [served.chat_model(server, name) for name in names]
    else:
        server, entries = connect(home, url, api_key, names)
    target = _target(server, entries[0])
    if small_model:
        target = _with_small(server, target, entries[1])
    if target.context < agent.least_context:
        note(
            f"{agent.title} needs a context of about {agent.least_context:,} tokens, and {target.model} has "
            f"{target.context:,}. Restart the server with a larger --context, --kv-bits 8 or another model."
        )
    if target.sees:
        note(f"{target.model} sees images.")
    else:
        note(f"{target.model} does not see images. That takes a vision model, on a server with `lungfish[vlm]`.")
    invocation = agent.invocation(target)
    variables = {**invocation.variables, **_no_proxy_variables(server.url)}
    command = [client, *invocation.arguments, *(arguments or ())]
    if show:
        print("(", *(f"  {line}" for line in _shell_lines(variables, command)), ")", sep="\n")
    else:
        _exec(program, command, variables, server.key)


def _target(server: ServerClient, entry: Json) -> Target:
    name = entry["id"]
    if entry["max_input_tokens"] is None:
        note(f"Waiting for {name} to load, which settles its context.")
        try:
            # A model is loaded for its first request.
            server.post("/v1/completions", {"model": name, "prompt": ".", "max_tokens": 1}, timeout=None)
        except RequestError as error:
            raise StartupError(f"{name} did not load: {error}") from None
        entry = served.chat_model(server, name)
    if entry["max_input_tokens"] is None:
        raise StartupError(f"The server at {server.url} is restarting. Try again; `lungfish status` shows its state.")
    sees = "image" in entry.get("input_modalities", ())  # A server of an earlier release has no such field.
    return Target(server.url, name, entry["max_input_tokens"], keyed=server.key is not None, sees=sees)


def _with_small(server: ServerClient, target: Target, entry: Json) -> Target:
    if entry["id"] == target.model:
        return target
    was_loaded = target.model in served.loaded(server)
    small = _target(server, entry)
    if was_loaded and target.model not in served.loaded(server):
        note(
            f"{target.model} was unloaded to make room for {small.model}, so the two would take turns to load. "
            "Leave --small-model out, or choose a smaller one."
        )
    return replace(target, small=small)


def _no_proxy_variables(url: str) -> Variables:
    """A proxy could not reach a server on loopback, and should not see the prompts."""
    if not any(os.environ.get(name) for name in _in_both_cases("http_proxy", "https_proxy", "all_proxy")):
        return {}
    names = _in_both_cases("no_proxy")
    listed = [host.strip() for name in names for host in os.environ.get(name, "").split(",")]
    hosts = dict.fromkeys(filter(None, [*listed, urlsplit(url).hostname]))
    return {} if "*" in hosts else dict.fromkeys(names, ",".join(hosts))


def _in_both_cases(*names: str) -> list[str]:
    return [*names, *map(str.upper, names)]


def _shell_lines(variables: Variables, command: list[str]) -> Iterator[str]:
    """With `export`, since `env` would have the key among its arguments."""
    for name, value in variables.items():
        match value:
            case None:
                yield f"unset {name}"
            case Secret():
                yield f'export {name}="${{{value.value}:?}}"'
            case _:
                yield f"export {name}={shlex.quote(value)}"
    yield shlex.join(command)


def _exec(program: str, command: list[str], variables: Variables, key: str | None) -> NoReturn:
    """The client takes over this process, and so has the terminal, the signals and the exit status to itself."""
    wanted = {name: key if isinstance(value, Secret) else value for name, value in variables.items()}
    environment = {name: value for name, value in {**os.environ, **wanted}.items() if value is not None}
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the client would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, command, environment)
    except OSError as error:
        raise StartupError(f"Cannot run {program}: {error.strerror}. Install it again.") from None
