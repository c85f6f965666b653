"""The parts from which a syntax builds its parser: `Scanner` for text, `Values` for JSON, and `Parser` for a reply.

A parser is a generator that reads like a recursive descent, and yields whenever it has to wait for more text. So no
result depends on where the text was cut. What these parts do with a damaged call holds for every syntax.
"""

import json
import re
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, Self, TypeAlias, TypeVar

from lungfish.chat.events import CallArguments, CallEnded, CallStarted, Event, Text, Thought
from lungfish.chat.schema import ALL_TYPES, PYTHON_WORDS, Schema, to_json, typed
from lungfish.message import Json
from lungfish.messages.reply_format import ReplyFormat, Signature

T = TypeVar("T")
Waiting: TypeAlias = Generator[None, None, T]
Sink = Callable[[str], None]

MAX_DEPTH = 100
NAME = re.compile(r"[^\s<>{}()\"]*")  # Of a tool, where it is not quoted.
KEY = re.compile(r"[^<>\n]*")  # Of an argument, in a tag.

_NEWLINES = re.compile(r"[\r\n]*")
_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w+.-]*")
_BARE_KEY = re.compile(r"[^:{}]*")
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_UNESCAPED = {quote: re.compile(rf"[^\\{quote}]*") for quote in "\"'"}


class MalformedError(Exception):
    """The text is not what the syntax needs here, or it has ended."""


def undecided(text: str, markers: Iterable[str]) -> int:
    """Where the tail begins that more text might turn into one of the markers."""
    earliest = len(text)
    for marker in markers:
        start = max(len(text) - len(marker), -1)
        while 0 <= (start := text.find(marker[0], start + 1)) < earliest:
            if marker.startswith(text[start:]):
                earliest = start
    return earliest


class Scanner:
    def __init__(self) -> None:
        self.cut_off = False  # The text has ended, and not by the model's choice.
        self._ended = False
        self._unread = ""
        self._record: list[str] | None = None

    def feed(self, text: str, last: bool, cut_off: bool) -> None:
        self._unread += text
        self._ended, self.cut_off = last, cut_off

    @property
    def at_cut(self) -> bool:
        return self.cut_off and not self._unread

    def put_back(self, text: str) -> None:
        self._unread = text + self._unread

    def start_recording(self) -> None:
        self._record = []

    def stop_recording(self) -> str:
        """All that was read since `start_recording`."""
        recorded, self._record = "".join(self._record or []), None
        return recorded

    def _advance(self, length: int) -> str:
        read, self._unread = self._unread[:length], self._unread[length:]
        if self._record is not None:
            self._record.append(read)
        return read

    def peek(self) -> Waiting[str]:
        """The next character, which is empty at the end."""
        while not self._unread and not self._ended:
            yield
        return self._unread[:1]

    def ahead(self, *options: str) -> Waiting[str | None]:
        """The option that comes next, if any."""
        while True:
            for option in options:
                if self._unread.startswith(option):
                    return option
            if self._ended or not any(option.startswith(self._unread) for option in options):
                return None
            yield

    def take(self, *options: str) -> Waiting[str | None]:
        if option := (yield from self.ahead(*options)):
            self._advance(len(option))
        return option

    def expect(self, *options: str) -> Waiting[str]:
        """Reads any space, and then one of the options."""
        yield from self.space()
        if (option := (yield from self.take(*options))) is None:
            raise MalformedError
        return option

    def stream(self, run: re.Pattern[str], sink: Sink) -> Waiting[None]:
        """Reads a run of characters of one class."""
        while (yield from self.peek()) and (found := run.match(self._unread)) and found[0]:
            sink(self._advance(found.end()))

    def collect(self, run: re.Pattern[str]) -> Waiting[str]:
        pieces: list[str] = []
        yield from self.stream(run, pieces.append)
        return "".join(pieces)

    def space(self) -> Waiting[str]:
        return self.collect(_SPACE)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Waiting[str | None]:
        """Hands over all before the first marker, reads that, and returns it. None if the text ends first."""
        while True:
            found = [(place, marker) for marker in markers if (place := self._unread.find(marker)) >= 0]
            if found:
                place, marker = min(found)
                if place:
                    sink(self._advance(place))
                return self._advance(len(marker))
            if certain := len(self._unread) if self._ended else undecided(self._unread, markers):
                sink(self._advance(certain))
            if self._ended:
                return None
            yield


def escaping(sink: Sink) -> Sink:
    return lambda text: sink(to_json(text)[1:-1])


class Values:
    """Passes JSON on to the sink while it is written.

    If `loose`, it also reads single quotes, Python's words and bare keys. Between a `raw_quote` nothing is escaped.
    """

    def __init__(self, scanner: Scanner, sink: Sink, loose: bool = False, raw_quote: str = "") -> None:
        self._scanner = scanner
        self._sink = sink
        self._loose = loose
        self._raw_quote = raw_quote
        self._quotes = list(filter(None, ['"', "'" if loose else "", raw_quote]))

    def members(self, schema: Schema | None = None, depth: int = 0) -> Waiting[None]:
        """An object, less its closing brace: until the caller adds that, nobody can take it for complete."""
        self._sink((yield from self._scanner.expect("{")))
        yield from self._scanner.space()
        more = not (yield from self._scanner.take("}"))
        while more:
            key = yield from self._key()
            self._sink(f"{to_json(key)}: ")
            yield from self.value(schema.member(key).types if schema else ALL_TYPES, depth + 1)
            if more := (yield from self._scanner.expect(",", "}")) == ",":
                self._sink(", ")

    def _key(self) -> Waiting[str]:
        yield from self._scanner.space()
        if self._loose and not (yield from self._scanner.ahead(*self._quotes)):
            key = (yield from self._scanner.collect(_BARE_KEY)).strip()
        else:
            key = yield from self.whole_string()
        yield from self._scanner.expect(":")
        return key

    def value(self, types: frozenset[str] = ALL_TYPES, depth: int = 0) -> Waiting[None]:
        if depth > MAX_DEPTH:
            raise MalformedError
        yield from self._scanner.space()
        match (yield from self._scanner.ahead("{", "[", *self._quotes)):
            case "{":
                yield from self.members(None, depth)
                self._sink("}")
            case "[":
                yield from self._array(depth)
            case None:
                yield from self._literal(types)
            case _ if "string" in types:
                yield from self._string(self._sink)
            case _:
                self._sink(typed((yield from self.whole_string()), types))

    def _array(self, depth: int) -> Waiting[None]:
        self._sink((yield from self._scanner.expect("[")))
        yield from self._scanner.space()
        more = not (yield from self._scanner.take("]"))
        while more:
            yield from self.value(ALL_TYPES, depth + 1)
            if more := (yield from self._scanner.expect(",", "]")) == ",":
                self._sink(", ")
        self._sink("]")

    def _literal(self, types: frozenset[str]) -> Waiting[None]:
        word = yield from self._scanner.collect(_WORD)
        word = PYTHON_WORDS.get(word, word) if self._loose else word
        if not _LITERAL.fullmatch(word):
            self._sink(word)
            raise MalformedError
        self._sink(to_json(word) if types - {"null"} == {"string"} and word != "null" else word)

    def whole_string(self) -> Waiting[str]:
        pieces: list[str] = []
        yield from self._string(pieces.append)
        # Half a surrogate pair could not be sent on.
        return str(json.loads("".join(pieces))).encode(errors="replace").decode()

    def _string(self, sink: Sink) -> Waiting[None]:
        quote = yield from self._scanner.expect(*self._quotes)
        sink('"')
        if quote == self._raw_quote:
            if not (yield from self._scanner.until((quote,), escaping(sink))):
                raise MalformedError
        else:
            while not (yield from self._scanner.take(quote)):
                if not (yield from self._scanner.peek()):
                    raise MalformedError
                # Models often leave the newlines of a file unescaped, and their meaning is plain.
                yield from self._scanner.stream(_UNESCAPED[quote], escaping(sink))
                if (yield from self._scanner.take("\\")):
                    yield from self._escape(quote, sink)
        sink('"')

    def _escape(self, quote: str, sink: Sink) -> Waiting[None]:
        if quote == "'" and (yield from self._scanner.take("'")):
            sink("'")
            return
        sink("\\")
        sink(letter := (yield from self._one_of('"\\/bfnrtu')))
        for _ in range(4 if letter == "u" else 0):
            sink((yield from self._one_of("0123456789abcdefABCDEF")))

    def _one_of(self, characters: str) -> Waiting[str]:
        if (character := (yield from self._scanner.take(*characters))) is None:
            raise MalformedError
        return character


class _Spaced:
    """Holds space back until text follows it. Space next to a marker is the template's, which will write it again."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if solid := text.rstrip():
            self._held.append(solid)
            self.flush()
        self._held.append(text[len(solid) :])

    def flush(self) -> None:
        if held := self.withdraw():
            self._sink(held)

    def withdraw(self) -> str:
        held, self._held = "".join(self._held), []
        return held


class Parser:
    """Turns one reply into events. A call is `start_call`, then its arguments as JSON, then `end_call`."""

    def __init__(self, scanner: Scanner, reply_format: ReplyFormat, emit: Callable[[Event], None]) -> None:
        self.scanner = scanner
        self.format = reply_format
        self._emit = emit
        self._call: Signature | None = None  # Of the call that is open.
        self._lead = ""  # What led up to a call, and is text unless one starts.
        self._separator = ""

    def write_text(self, text: str) -> None:
        self._emit(Text(text))

    def write_thought(self, text: str) -> None:
        self._emit(Thought(text))

    def write_arguments(self, text: str) -> None:
        self._emit(CallArguments(text))

    def thought(self, call_open: str, call_close: str) -> Waiting[None]:
        """The start of a reply, up to the end of its thought if it has one."""
        scanner, markers = self.scanner, self.format.thought
        if not markers or self.format.stage == "answering":
            return
        space = yield from scanner.space()
        if not (yield from scanner.take(markers.open)) and self.format.stage != "opened":
            scanner.put_back(space)
            return
        yield from scanner.space()
        thought = _Spaced(self.write_thought)
        openers = (call_open,) if call_close and self.format.tools else ()
        while (found := (yield from scanner.until((markers.close, *openers), thought.write))) in openers:
            written = yield from self._calls_in_thought(call_open, call_close, markers.close)
            ends_turn = not (yield from scanner.peek()) and not scanner.cut_off
            if ends_turn and written.rstrip().endswith(call_close):
                scanner.put_back(written)  # The model has only forgotten to close its thought.
                return
            thought.write(written)
        if not found:
            thought.flush()
        yield from scanner.collect(_NEWLINES)

    def _calls_in_thought(self, call_open: str, call_close: str, thought_close: str) -> Waiting[str]:
        """Their text, from the opener that has just been read. Only what follows tells whether they are meant."""
        scanner, pieces = self.scanner, [call_open]
        while (closer := (yield from scanner.until((call_close, thought_close), pieces.append))) == call_close:
            pieces += [call_close, (yield from scanner.space())]
            if not (yield from scanner.ahead(call_open)):
                return "".join(pieces)
        scanner.put_back(closer or "")
        return "".join(pieces)

    def answer(self, readers: Mapping[str, Callable[[Self], Waiting[None]]], at_start: bool = False) -> Waiting[None]:
        """Text and calls, each call with the reader for its opener. With `at_start`, one must open the answer."""
        scanner, text, openers = self.scanner, _Spaced(self.write_text), tuple(readers)
        if not self.format.tools:
            yield from scanner.until((), self.write_text)
            return
        if at_start or self.format.structured:
            text.write((yield from scanner.space()))
            openers = openers if (yield from scanner.ahead(*openers)) else ()
        while opener := (yield from scanner.until(openers, text.write)):
            if (yield from self.try_call(readers[opener](self), text.withdraw() + opener, text.write)):
                if not self.format.parallel_calls:
                    return
                yield from scanner.space()
        text.flush()

    def try_call(self, reading: Waiting[None], lead: str, as_text: Sink) -> Waiting[bool]:
        """Whether it was well formed. If not, an open call ends incomplete, and what started no call is text."""
        self._call, self._lead = None, lead
        self.scanner.start_recording()
        try:
            yield from reading
        except MalformedError:
            if self._call:
                self._emit(CallEnded(complete=False))
            else:
                as_text(self._lead + self.scanner.stop_recording())
            return False
        self.scanner.stop_recording()
        return True

    def start_call(self, name: str) -> None:
        if not name or (self.scanner.at_cut and name not in self.format.tools):
            raise MalformedError
        self.scanner.stop_recording()
        self._call, self._lead, self._separator = self.format.tools.get(name, Signature(parameters={})), "", ""
        self._emit(CallStarted(name))

    def end_call(self, close: str) -> Waiting[None]:
        """Reads the closing marker, if there is one, and only then writes the arguments' closing brace."""
        if close:
            yield from self.scanner.space()
            # A model that ends its turn after whole arguments has only left out the marker.
            if (yield from self.scanner.peek()) or self.scanner.cut_off:
                yield from self.scanner.expect(close)
        self.write_arguments("}")
        self._emit(CallEnded(complete=True))
        self._call = None
        self.scanner.start_recording()  # In case the same opener holds another call.

    def json_arguments(self, loose: bool = False, raw_quote: str = "") -> Waiting[None]:
        """All the arguments, written as an object."""
        assert self._call
        return Values(self.scanner, self.write_arguments, loose, raw_quote).members(Schema.of(self._call.parameters))

    def tagged_argument(self, key: str, closers: tuple[str, ...], next_tags: tuple[str, ...]) -> Waiting[None]:
        """One value between tags, where only the schema tells a string from anything else. Write "{" first."""
        assert self._call
        scanner, write, schema = self.scanner, self.write_arguments, Schema.of(self._call.parameters).member(key)
        write(f"{self._separator}{to_json(key)}: ")
        self._separator, types = ", ", schema.types
        if self._call.enforced and not schema.plain_string:
            yield from Values(scanner, write).value()
            yield from scanner.expect(closers[-1])
        elif types - {"null"} == {"string"}:
            nulls = [word + closer for word in ("null", "None") for closer in closers if "null" in types]
            if (yield from scanner.take(*nulls)):
                write("null")
                return
            write('"')
            yield from self._to_closer(closers, next_tags, escaping(write))
            write('"')
        elif "string" not in types and (yield from scanner.ahead("{", "[")):
            yield from Values(scanner, write, loose=True).value()
            yield from scanner.expect(closers[-1])
        else:
            pieces: list[str] = []
            try:
                yield from self._to_closer(closers, next_tags, pieces.append)
            finally:
                write(typed("".join(pieces), types - {"string"}))

    def _to_closer(self, closers: tuple[str, ...], next_tags: tuple[str, ...], sink: Sink) -> Waiting[None]:
        """Nothing is escaped between tags, so a closing tag that no other tag follows is part of the value."""
        while closer := (yield from self.scanner.until(closers, sink)):
            space = yield from self.scanner.space()
            if (yield from self.scanner.ahead(*next_tags)) or not (yield from self.scanner.peek()):
                return
            sink(closer)
            self.scanner.put_back(space)  # The real closer may begin in it.
        raise MalformedError

    def whole_calls(self, close: str, parse: Callable[[str], Any]) -> Waiting[None]:
        """Without streaming: `parse` gets all between the markers, and gives a call's object or a list of them."""
        if not (yield from self.scanner.until((close,) if close else (), lambda _: None)) and self.scanner.cut_off:
            raise MalformedError
        text = self.scanner.stop_recording()
        self._lead += text
        try:
            parsed = parse(text.removesuffix(close))
            calls = [_checked(call) for call in (parsed if isinstance(parsed, list) else [parsed])]
        except Exception:  # A parser from a library fails in whatever way the text leads it to.
            raise MalformedError from None
        if not calls:
            raise MalformedError
        for name, arguments in calls:
            for event in (CallStarted(name), CallArguments(arguments), CallEnded(complete=True)):
                self._emit(event)


def _checked(call: Json) -> tuple[str, str]:
    name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise MalformedError
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return name.encode().decode(), text.encode(errors="replace").decode()
