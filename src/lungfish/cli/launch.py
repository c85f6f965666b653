"""`lungfish launch`."""

import os
import shlex
import shutil
import signal
import sys
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NoReturn
from urllib.parse import urlsplit

import typer

from lungfish.cli.agents import AGENTS, Secret, Target, Variables
from lungfish.cli.flags import DEFAULT_HOME, ApiKey, Home
from lungfish.cli.running import ServerClient, Url
from lungfish.errors import StartupError


def launch(
    client: Annotated[Literal["claude", "codex", "opencode"], typer.Argument(metavar="claude|codex|opencode")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- CLIENT_ARGS]")] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="A served model. Default: the server's default.")
    ] = None,
    show: Annotated[bool, typer.Option("--print", help="Print the settings as a shell command instead.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
    home: Home = DEFAULT_HOME,
) -> None:
    """Start a coding agent on the running server. The agent's own configuration is not edited.

    Example: lungfish launch claude -- --continue
    """
    agent = AGENTS[client]
    program = client if show else shutil.which(client)
    if program is None:
        raise StartupError(f"`{client}` is not on the PATH. Install {agent.title} with `npm i -g {agent.package}`.")
    server = ServerClient.find(home, url, api_key)
    target = _target(server, model)
    if target.context < agent.least_context:
        _note(
            f"{agent.title} needs a context of about {agent.least_context:,} tokens, and {target.model} has "
            f"{target.context:,}. Restart the server with a larger --context, --kv-bits 8 or another model."
        )
    if target.sees:
        _note(f"{target.model} sees images.")
    else:
        _note(f"{target.model} does not see images. That takes a vision model, on a server with `lungfish[vlm]`.")
    invocation = agent.invocation(target)
    variables = {**invocation.variables, **_no_proxy_variables(server.url)}
    command = [client, *invocation.arguments, *(arguments or ())]
    if show:
        print("(", *(f"  {line}" for line in _shell_lines(variables, command)), ")", sep="\n")
    else:
        _exec(program, command, variables, server.key)


def _target(server: ServerClient, name: str | None) -> Target:
    entry = _model(server, name)
    if entry["max_input_tokens"] is None:
        _note(f"Waiting for {entry['id']} to load, which settles its context.")
        _load(server, entry["id"])
        entry = _model(server, name)
    if entry["max_input_tokens"] is None:
        raise StartupError(f"The server at {server.url} is restarting. Try again; `lungfish status` shows its state.")
    sees = "image" in entry.get("input_modalities", ())  # A server of an earlier release has no such field.
    return Target(server.url, entry["id"], entry["max_input_tokens"], keyed=server.key is not None, sees=sees)


def _model(server: ServerClient, name: str | None) -> dict[str, Any]:
    match server.get("/v1/models"):
        case {"data": [{"owned_by": "lungfish"}, *_] as entries}:
            chatting = [entry for entry in entries if entry.get("task", "chat") == "chat"]
            if not chatting:
                raise StartupError("The server has no chat model. Choose one from `lungfish models`, and pull it.")
            for entry in chatting:
                if name is None or entry["id"].casefold() == name.casefold():
                    return dict(entry)
            served = ", ".join(entry["id"] for entry in chatting)
            raise StartupError(f"The server has no chat model named {name!r}. Give --model one of: {served}.")
    raise StartupError(f"The server at {server.url} is not Lungfish. Check --url.")


def _load(server: ServerClient, name: str) -> None:
    """A model is loaded for its first request."""
    import httpx2

    body = {"model": name, "prompt": ".", "max_tokens": 1}
    headers = {"x-api-key": server.key} if server.key else {}
    try:
        answer = httpx2.post(f"{server.url}/v1/completions", json=body, headers=headers, timeout=None, trust_env=False)
        error = answer.json().get("error")
    except (httpx2.HTTPError, ValueError):
        raise StartupError(f"The server at {server.url} went away while {name} was loading. See its log.") from None
    if error:
        raise StartupError(f"{name} did not load: {error['message']}")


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


def _note(text: str) -> None:
    print("lungfish:", text, file=sys.stderr, flush=True)
