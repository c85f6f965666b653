"""One tool call in each syntax, from just after its opening marker."""

import json
import re
from collections.abc import Callable
from typing import Any

from lungfish.chat.borrowed import mlx_lm_module
from lungfish.chat.events import CallArguments, CallEnded, CallStarted, Event
from lungfish.chat.parsing.scanner import MalformedError, Scanner, Sink, Waiting
from lungfish.chat.parsing.values import Values, escaping, quoted, typed
from lungfish.chat.schema import Schema
from lungfish.messages.reply_format import CallMarkers, Signature

XML_FUNCTION = "<function="

_NAME = re.compile(r"[^\s<>{}()\"]*")
_KEY = re.compile(r"[^<>\n]*")
_ARGUMENTS_KEYS = ('"arguments"', '"parameters"')


class Call:
    """Raises `MalformedError` with the call still open, if it has started."""

    def __init__(
        self, scanner: Scanner, markers: CallMarkers, tools: dict[str, Signature], emit: Callable[[Event], None]
    ) -> None:
        self.started = False
        self._scanner = scanner
        self._markers = markers
        self._tools = tools
        self._emit = emit
        self._schema = Schema({}, {})
        self._enforced = False

    def read(self, opener: str) -> Waiting[None]:
        match self._markers.syntax:
            case "json":
                yield from self._json()
            case "bare_json":
                yield from self._json_from_name()
            case "xml":
                yield from self._xml(opener)
            case "glm":
                yield from self._glm()
            case "gemma":
                yield from self._gemma()
            case _:
                yield from self._whole(self._by_mlx_lm)

    def read_arguments(self, name: str) -> Waiting[None]:
        """For a call whose name stood in a header."""
        self._start(name)
        yield from Values(self._scanner, self._write).members(self._schema.member)
        yield from self._close()

    def _start(self, name: str) -> None:
        if not name or (not self._scanner.unread and self._scanner.cut_off and name not in self._tools):
            raise MalformedError
        signature = self._tools.get(name, Signature(parameters={}))
        self._schema, self._enforced = Schema(signature.parameters, signature.parameters), signature.enforced
        self._scanner.record = None
        self.started = True
        self._emit(CallStarted(name))

    def _write(self, text: str) -> None:
        self._emit(CallArguments(text))

    def _close(self) -> Waiting[None]:
        """A model that ends its turn after whole arguments has only left out the marker."""
        if self._markers.close:
            yield from self._scanner.space()
            if (yield from self._scanner.peek()) or self._scanner.cut_off:
                yield from self._scanner.expect(self._markers.close)
        self._write("}")
        self._emit(CallEnded(complete=True))

    def _json(self) -> Waiting[None]:
        yield from self._scanner.expect("{")
        yield from self._scanner.space()
        if (yield from self._scanner.take('"name"')):
            yield from self._json_from_name()
        else:
            yield from self._whole(_by_json)

    def _json_from_name(self) -> Waiting[None]:
        scanner, values = self._scanner, Values(self._scanner, self._write)
        yield from scanner.expect(":")
        name = yield from values.whole_string()
        if self._markers.syntax == "bare_json" and name not in self._tools:
            raise MalformedError  # An answer in JSON may well begin with a name.
        self._start(name)
        if (yield from scanner.expect(",", "}")) == "}":
            self._write("{")
        else:
            yield from scanner.expect(*_ARGUMENTS_KEYS)
            yield from scanner.expect(":")
            yield from scanner.space()
            if (yield from scanner.ahead('"')):
                self._write_whole((yield from values.whole_string()))
            else:
                yield from values.members(self._schema.member)
            yield from scanner.expect("}")
        yield from self._close()

    def _write_whole(self, arguments: str) -> None:
        arguments = typed(arguments, frozenset({"object"}))
        if not arguments.startswith("{"):
            self._write(arguments[:-1])
            raise MalformedError
        self._write(arguments[:-1])

    def _xml(self, opener: str) -> Waiting[None]:
        scanner, next_tags = self._scanner, ("<parameter=", "</function>")
        if opener != XML_FUNCTION:
            yield from scanner.expect(XML_FUNCTION)
        name = yield from scanner.collect(_NAME)
        if opener == XML_FUNCTION and name not in self._tools:
            raise MalformedError  # Without the outer tag, only a tool's name tells a call from talk of one.
        yield from scanner.expect(">")
        self._start(name)
        self._write("{")
        separator = ""
        while (yield from scanner.expect(*next_tags)) == "<parameter=":
            key = yield from scanner.collect(_KEY)
            yield from scanner.expect(">")
            yield from scanner.take("\n")
            self._write(f"{separator}{quoted(key)}: ")
            yield from self._unquoted(key, ("\n</parameter>", "</parameter>"), next_tags)
            separator = ", "
        yield from self._close()

    def _glm(self) -> Waiting[None]:
        scanner = self._scanner
        yield from scanner.space()
        self._start((yield from scanner.collect(_NAME)))
        self._write("{")
        separator = ""
        yield from scanner.space()
        while (yield from scanner.take("<arg_key>")):
            key = yield from scanner.collect(_KEY)
            yield from scanner.expect("</arg_key>")
            yield from scanner.expect("<arg_value>")
            self._write(f"{separator}{quoted(key.strip())}: ")
            yield from self._unquoted(key.strip(), ("</arg_value>",), ("<arg_key>", self._markers.close))
            separator = ", "
            yield from scanner.space()
        yield from self._close()

    def _unquoted(self, key: str, closers: tuple[str, ...], next_tags: tuple[str, ...]) -> Waiting[None]:
        """A value between tags, where only the schema tells a string from anything else."""
        scanner, schema = self._scanner, self._schema.member(key)
        types = schema.types
        if self._enforced and not schema.plain_string:
            yield from Values(scanner, self._write).value()
            yield from scanner.expect(closers[-1])
        elif types - {"null"} == {"string"}:
            nulls = [word + closer for word in ("null", "None") for closer in closers if "null" in types]
            if (yield from scanner.take(*nulls)):
                return self._write("null")
            self._write('"')
            yield from self._to_closer(closers, next_tags, escaping(self._write))
            self._write('"')
        elif "string" not in types and (yield from scanner.ahead("{", "[")):
            yield from Values(scanner, self._write, loose=True).value()
            yield from scanner.expect(closers[-1])
        else:
            pieces: list[str] = []
            try:
                yield from self._to_closer(closers, next_tags, pieces.append)
            finally:
                self._write(typed("".join(pieces), types - {"string"}))
        return None

    def _to_closer(self, closers: tuple[str, ...], next_tags: tuple[str, ...], sink: Sink) -> Waiting[None]:
        """Nothing is escaped between tags, so a closing tag that no other tag follows is part of the value."""
        while closer := (yield from self._scanner.until(closers, sink)):
            space = yield from self._scanner.space()
            if (yield from self._scanner.ahead(*next_tags)) or not (yield from self._scanner.peek()):
                return
            sink(closer)
            self._scanner.unread = space + self._scanner.unread  # The real closer may begin in it.
        raise MalformedError

    def _gemma(self) -> Waiting[None]:
        yield from self._scanner.expect("call:")
        self._start((yield from self._scanner.collect(_NAME)))
        yield from Values(self._scanner, self._write, loose=True).members(self._schema.member)
        yield from self._close()

    def _whole(self, parse: Callable[[str], Any]) -> Waiting[None]:
        scanner, close = self._scanner, self._markers.close
        closed = yield from scanner.until((close,) if close else (), lambda _: None)
        if not closed and scanner.cut_off:
            raise MalformedError
        text = "".join(scanner.record or []).removeprefix(self._markers.open).removesuffix(close)
        try:
            parsed = parse(text)
            calls = [self._checked(call) for call in (parsed if isinstance(parsed, list) else [parsed])]
        except Exception:  # mlx-lm's parsers fail in whatever way the text leads them to.
            raise MalformedError from None
        if not calls:
            raise MalformedError
        for name, arguments in calls:
            for event in (CallStarted(name), CallArguments(arguments), CallEnded(complete=True)):
                self._emit(event)

    def _checked(self, call: dict[str, Any]) -> tuple[str, str]:
        name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(name, str) or not name or not isinstance(arguments, dict):
            raise MalformedError
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        return name.encode().decode(), text.encode(errors="replace").decode()

    def _by_mlx_lm(self, text: str) -> Any:
        tools = [
            {"type": "function", "function": {"name": name, "parameters": signature.parameters}}
            for name, signature in self._tools.items()
        ]
        return mlx_lm_module("tool_parsers", self._markers.parser or "json_tools").parse_tool_call(text, tools)


def _by_json(text: str) -> Any:
    return json.loads(text, strict=False)
