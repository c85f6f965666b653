"""Argument values, passed on as JSON while they are written."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from lungfish.chat.parsing.scanner import MalformedError, Scanner, Sink, Waiting
from lungfish.chat.schema import ALL_TYPES, Schema, type_name

GEMMA_QUOTE = '<|"|>'
MAX_DEPTH = 100

_WORD = re.compile(r"[\w+.-]*")
_BARE_KEY = re.compile(r"[^:{}]*")
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_UNESCAPED = {quote: re.compile(rf"[^\\{quote}]*") for quote in "\"'"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaping(sink: Sink) -> Sink:
    return lambda text: sink(quoted(text)[1:-1])


def typed(text: str, types: frozenset[str]) -> str:
    """Text as the JSON of a type that the schema allows. Failing that it stays a string, for the tool to judge."""
    word = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(word)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return quoted(text)
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return str(int(value))
    return word if type_name(value) in types else quoted(text)


@dataclass
class Values:
    """Reads JSON. If `loose`, also as Python and Gemma write it: with other quotes, other words and bare keys."""

    scanner: Scanner
    sink: Sink
    loose: bool = False

    @property
    def _quotes(self) -> tuple[str, ...]:
        return ('"', "'", GEMMA_QUOTE) if self.loose else ('"',)

    def members(self, member: Callable[[str], Schema] | None = None, depth: int = 0) -> Waiting[None]:
        """An object, less its closing brace: until the caller adds that, nobody can take it for complete."""
        self.sink((yield from self.scanner.expect("{")))
        yield from self.scanner.space()
        more = not (yield from self.scanner.take("}"))
        while more:
            key = yield from self.key()
            self.sink(f"{quoted(key)}: ")
            yield from self.value(member(key).types if member else ALL_TYPES, depth + 1)
            if more := (yield from self.scanner.expect(",", "}")) == ",":
                self.sink(", ")

    def key(self) -> Waiting[str]:
        yield from self.scanner.space()
        if self.loose and not (yield from self.scanner.ahead(*self._quotes)):
            key = (yield from self.scanner.collect(_BARE_KEY)).strip()
        else:
            key = yield from self.whole_string()
        yield from self.scanner.expect(":")
        return key

    def value(self, types: frozenset[str] = ALL_TYPES, depth: int = 0) -> Waiting[None]:
        if depth > MAX_DEPTH:
            raise MalformedError
        yield from self.scanner.space()
        match (yield from self.scanner.ahead("{", "[", *self._quotes)):
            case "{":
                yield from self.members(None, depth)
                self.sink("}")
            case "[":
                yield from self._array(depth)
            case None:
                yield from self._literal(types)
            case _ if "string" in types:
                yield from self._string(self.sink)
            case _:
                self.sink(typed((yield from self.whole_string()), types))

    def _array(self, depth: int) -> Waiting[None]:
        self.sink(self.scanner.advance(1))
        yield from self.scanner.space()
        more = not (yield from self.scanner.take("]"))
        while more:
            yield from self.value(ALL_TYPES, depth + 1)
            if more := (yield from self.scanner.expect(",", "]")) == ",":
                self.sink(", ")
        self.sink("]")

    def _literal(self, types: frozenset[str]) -> Waiting[None]:
        word = yield from self.scanner.collect(_WORD)
        word = _PYTHON_WORDS.get(word, word) if self.loose else word
        if not _LITERAL.fullmatch(word):
            self.sink(word)
            raise MalformedError
        self.sink(quoted(word) if types - {"null"} == {"string"} and word != "null" else word)

    def whole_string(self) -> Waiting[str]:
        pieces: list[str] = []
        yield from self._string(pieces.append)
        # Half a surrogate pair could not be sent on.
        return str(json.loads("".join(pieces))).encode(errors="replace").decode()

    def _string(self, sink: Sink) -> Waiting[None]:
        quote = yield from self.scanner.expect(*self._quotes)
        sink('"')
        if quote == GEMMA_QUOTE:
            if not (yield from self.scanner.until((quote,), escaping(sink))):
                raise MalformedError
        else:
            while not (yield from self.scanner.take(quote)):
                if not (yield from self.scanner.peek()):
                    raise MalformedError
                # Models often leave the newlines of a file unescaped, and their meaning is plain.
                yield from self.scanner.stream(_UNESCAPED[quote], escaping(sink))
                if (yield from self.scanner.take("\\")):
                    yield from self._escape(quote, sink)
        sink('"')

    def _escape(self, quote: str, sink: Sink) -> Waiting[None]:
        if quote == "'" and (yield from self.scanner.take("'")):
            return sink("'")
        sink("\\")
        sink(letter := (yield from self._one_of('"\\/bfnrtu')))
        for _ in range(4 if letter == "u" else 0):
            sink((yield from self._one_of("0123456789abcdefABCDEF")))
        return None

    def _one_of(self, characters: str) -> Waiting[str]:
        if (character := (yield from self.scanner.take(*characters))) is None:
            raise MalformedError
        return character
