"""A conversation in the terminal. Answers go to standard output, and all else to standard error."""

import contextlib
import importlib
import re
import select
import sys
from typing import TextIO

import typer

from lungfish.cli.progress import note
from lungfish.cli.running import RequestError, ServerClient
from lungfish.errors import StartupError
from lungfish.message import Json

_QUOTES = '"""'
_HELP = f"""\
/clear   forget the conversation
/bye     leave, as Ctrl-D does
{_QUOTES}      begin and end a message of several lines
Ctrl-C   stop a reply"""
# A reply may repeat what it has read, and a terminal would obey an escape sequence in it.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Chat:
    def __init__(self, server: ServerClient, options: Json, system: str | None) -> None:
        """`options` are fields of each request, the model among them."""
        self._server = server
        self._options = options
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[Json] = []

    def ask(self, text: str) -> None:
        """Prints the reply as it comes. The exchange is remembered if any of the reply was shown."""
        question = {"role": "user", "content": text}
        body = self._options | {"messages": [*self._system, *self._turns, question], "stream": True}
        thought, answer, reason = _Printer(sys.stderr, dim=True), _Printer(sys.stdout), None
        try:
            with contextlib.closing(self._server.events("/v1/chat/completions", body)) as events:
                for choice in (choice for event in events for choice in event["choices"]):
                    thought.write(choice["delta"].get("reasoning_content") or "")
                    if content := choice["delta"].get("content"):
                        thought.end_line()
                        answer.write(content)
                    reason = choice["finish_reason"] or reason
        finally:
            thought.end_line()
            answer.end_line()
            if answer.text:
                reasoning = {"reasoning_content": thought.text} if thought.text else {}
                self._turns += [question, {"role": "assistant", "content": answer.text, **reasoning}]
        if reason == "length":
            limit = "--max-tokens" if "max_tokens" in self._options else "the end of the context"
            note(f"The reply was cut off at {limit}.")

    def converse(self) -> None:
        with contextlib.suppress(ImportError):  # Some builds of Python lack it.
            importlib.import_module("readline")  # Gives `input` its editing keys and history.
        _say(f"Chatting with {self._options['model']}. /help lists the commands, and Ctrl-D leaves.")
        while True:
            try:
                if not self._take(_read_message()):
                    return
            except KeyboardInterrupt:
                _say("")
            except EOFError:
                _say("")
                return
            except RequestError as error:
                full = error.code == "context_length_exceeded"
                note("That does not fit in the context. Send less, or /clear the chat." if full else str(error))
            except StartupError as error:
                note(str(error))

    def _take(self, message: str) -> bool:
        """Tells whether the chat goes on."""
        match message.strip():
            case "/bye" | "/exit" | "/quit":
                return False
            case "/clear":
                self._turns.clear()
                _say("The conversation is forgotten.")
            case "/help" | "/?":
                _say(_HELP)
            case command if re.fullmatch(r"/[a-z]+", command):
                _say(f"There is no {command}.\n{_HELP}")
            case "":
                pass
            case _:
                self.ask(message)
                _say("")
        return True


class _Printer:
    """Writes one part of a reply, and keeps its text."""

    def __init__(self, stream: TextIO, dim: bool = False) -> None:
        self.text = ""
        self._stream = stream
        self._dim = dim
        self._in_line = False

    def write(self, text: str) -> None:
        if not text:
            return
        self.text += text
        self._in_line = not text.endswith("\n")
        if self._stream.isatty():
            text = _CONTROLS.sub("", text)
            text = typer.style(text, dim=True) if self._dim else text
        print(text, end="", file=self._stream, flush=True)

    def end_line(self) -> None:
        if self._in_line:
            self._in_line = False
            print(file=self._stream, flush=True)


def _read_message() -> str:
    """Lines that arrive together were pasted, and are one message."""
    text = input(">>> ")
    quoted = text.startswith(_QUOTES)
    while (quoted and not text[len(_QUOTES) :].rstrip().endswith(_QUOTES)) or _more_waits():
        text += "\n" + input("... ")
    return text.rstrip().removeprefix(_QUOTES).removesuffix(_QUOTES).strip("\n") if quoted else text


def _more_waits() -> bool:
    return bool(select.select([sys.stdin], [], [], 0.02)[0])


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
