"""`lungfish run`."""

import contextlib
import os
import re
import select
import sys
from pathlib import Path
from typing import Annotated

import typer

from lungfish.cli import served
from lungfish.cli.chat import Chat
from lungfish.cli.flags import DEFAULT_HOME, ApiKey, Home
from lungfish.cli.progress import note
from lungfish.cli.running import ServerClient, Url
from lungfish.cli.starting import connect
from lungfish.errors import StartupError, UnknownNameError
from lungfish.models.catalogue import Catalogue
from lungfish.sizes import format_size

_INPUT_LIMIT = 16 * 2**20  # Far past any context, and within a request's body.
_QUIET_SECONDS = 3
_PROMPT_FORM = 'To ask the default model, write `lungfish run "Say hello"`, or `lungfish run "" Hello` for one word.'


def run(
    model: Annotated[
        str | None, typer.Argument(help="A name, an alias, a folder or a Hub id. Default: the server's.")
    ] = None,
    prompt: Annotated[list[str] | None, typer.Argument(help="Answer this and exit. Piped text comes first.")] = None,
    system: Annotated[str | None, typer.Option("--system", metavar="TEXT", help="A system prompt.")] = None,
    think: Annotated[
        bool | None, typer.Option("--think/--no-think", help="Think before answering. Default: the model's.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option("--max-tokens", metavar="N", min=1, help="The longest reply.")
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    home: Home = DEFAULT_HOME,
) -> None:
    """Chat in the terminal, or get one answer. The model is downloaded and a server is started, if need be.

    \b
    Examples: lungfish run
              lungfish run Qwen3.5-9B "Why is the sky blue?"
              git diff | lungfish run "Write a commit message."
    """
    words = prompt or []
    if model and not words and not _names_a_model(model, home, url, api_key):
        words, model = [model], None
    interactive = not words and sys.stdin is not None and sys.stdin.isatty()
    question = None if interactive else _question(" ".join(words), model)
    try:
        server, [entry] = connect(home, url, api_key, [model])
    except UnknownNameError as error:
        raise StartupError(f"{error} {_PROMPT_FORM}") from None
    options = {"model": entry["id"], "enable_thinking": think, "max_tokens": max_tokens}
    chat = Chat(server, {name: value for name, value in options.items() if value is not None}, system)
    if question is None:
        chat.converse()
    else:
        chat.ask(question)


def _names_a_model(text: str, home: Path, url: str | None, key: str | None) -> bool:
    """A single word does, so that a mistyped name gets an error and not an answer."""
    if re.fullmatch(r"[\w.:/~@+-]+", text, re.ASCII) or os.path.isdir(os.path.expanduser(text)):  # noqa: PTH111, PTH112
        return True
    with contextlib.suppress(StartupError):
        if url:
            return len(text) < 256 and served.find(ServerClient.find(home, url, key), text) is not None
        return Catalogue.read(home).get(text) is not None
    return False


def _question(prompt: str, model: str | None) -> str:
    if not (question := "\n\n".join(part for part in (_piped(), prompt) if part.strip())):
        cause = f", since {model} is taken for a model's name" if model else ""
        raise StartupError(f"There is nothing to answer{cause}. Give a prompt, or pipe one. {_PROMPT_FORM}")
    return question


def _piped() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if not select.select([sys.stdin], [], [], _QUIET_SECONDS)[0]:
        note("Waiting for standard input. If none is to come, add `</dev/null`.")
    content = sys.stdin.buffer.read(_INPUT_LIMIT + 1)
    if len(content) > _INPUT_LIMIT:
        raise StartupError(f"Standard input is over {format_size(_INPUT_LIMIT)}, more than any context. Send a part.")
    text = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", "replace")
    if "\0" in text:
        raise StartupError("Standard input is not text. Convert it first; images go through the dashboard or the API.")
    return text.replace("\r\n", "\n").rstrip("\n")
