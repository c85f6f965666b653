"""JSON and its relatives, passed on as JSON while they are written."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeAlias

from lungfish.chat.events import Slip
from lungfish.chat.parsing.marks import LONGEST_NAME, PLAIN_NAME, Ending
from lungfish.chat.parsing.parser import MalformedError, Parser
from lungfish.chat.parsing.scanner import Scanner, Sink, Waiting, result
from lungfish.chat.parsing.strings import Notation, Strings, TopLevel
from lungfish.chat.schema import PYTHON_WORDS, Schema, to_json, typed

MAX_DEPTH = 100
JSON = Notation()

_WORD = re.compile(r"[\w+.-]*")
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE_KEY = re.compile(r"[^:=,{}()\[\]<\"'\n]*")
_CLOSERS = ("}", "]", ")")

ReadMember: TypeAlias = Callable[[str], Waiting[None]]


@dataclass(frozen=True)
class _Tail:
    """How the last value ended, which tells whether a closing bracket is missing there or further back."""

    kind: str = ""  # Its closing bracket, if any.
    later_keys: Collection[str] = ()  # All of an object's but the first.
    doubtful: bool = False  # Members of an object in it might belong further out.


class JsonReader:
    """For one call, or one value. Of its quotes and brackets only one is mended: two slips may hide each other."""

    def __init__(
        self, scanner: Scanner, mend: Callable[[Slip], None], notation: Notation = JSON, ending: Ending | None = None
    ) -> None:
        self._scanner = scanner
        self._mend = mend
        self._notation = notation
        self._ending = ending or Ending()
        self._strings = Strings(scanner, notation, self._note)
        self._restructured = False
        self._tail = _Tail()
        self._may_have_closed_early = False

    def _note(self, slip: Slip) -> None:
        if slip in ("quote", "bracket", "missing separator"):
            if self._restructured or self._strings.mentioned_quote:
                raise MalformedError
            self._restructured = True
        self._mend(slip)

    def arguments(self, parser: Parser, outer_braces: int = 0) -> Waiting[None]:
        """Those of the open call. They may stand inside other objects."""
        call, brackets = parser.call, self._notation.brackets
        marks = (brackets[1], *"}" * outer_braces, *self._ending.marks)
        top = TopLevel(call.lacks, call.keys, marks if self._ending.marks else (), parser.limit)

        def read_member(key: str) -> Waiting[None]:
            return parser.argument(key, lambda sink: self.argument(call.schema.member(key), sink, top))

        return self.members(read_member, call.keys, brackets, opener_optional=True)

    def finish(self) -> Waiting[None]:
        """Reads a closing bracket too many."""
        if (yield from self._scanner.accept(self._tail.kind if self._tail.kind == ")" else "}")):
            if self._may_have_closed_early:
                raise MalformedError
            self._note("bracket")

    def members(
        self, read_member: ReadMember, keys: Collection[str], brackets: str = "{}", opener_optional: bool = False
    ) -> Waiting[None]:
        """An object. `keys` are those that it may have, if that is known."""
        opener, closer = brackets[0], brackets[1]
        if not (yield from self._scanner.accept(opener)):
            if not opener_optional:
                raise MalformedError
            self._note("bracket")
        elif (yield from self._scanner.accept(opener)):
            self._note("bracket")
        given: dict[str, None] = {}
        later_keys: list[str] = []
        doubtful, more = False, not (yield from self._scanner.accept(closer))
        while more:
            self._may_have_closed_early |= bool(given) and self._tail.kind == "}"
            key = yield from self._key(keys, "=" if brackets == "()" else ":")
            if self._restructured and key not in keys and not PLAIN_NAME.fullmatch(key):
                raise MalformedError
            later_keys += [key] if given else []
            given[key] = None
            yield from read_member(key)
            unused = (it not in given and (it in keys or not keys) for it in self._tail.later_keys)
            doubtful = self._tail.doubtful or any(unused)
            more = yield from self._goes_on(closer, doubtful, (*self._notation.quotes, *keys))
        self._tail = _Tail(closer, later_keys, doubtful)

    def _key(self, keys: Collection[str], sign: str) -> Waiting[str]:
        scanner, notation = self._scanner, self._notation
        yield from scanner.space()
        start, key = scanner.position, None
        if (yield from scanner.ahead(*notation.quotes)):
            key = yield from self._strings.key()
        elif notation.bare_keys or sign == "=":
            key = (yield from scanner.collect(_BARE_KEY, LONGEST_NAME)).strip() or None
        separator = yield from scanner.accept(":", "=")
        if key is None or not (separator or (yield from self._lacks_only_colon(key))):
            scanner.seek(start)
            key, separator = yield from self._misquoted_key()
            if keys and key not in keys:
                raise MalformedError
        if notation.python and (sign, separator) == (":", "="):
            raise MalformedError  # It may be the next argument, after a missing brace.
        if not separator:
            self._note("missing separator")
        elif separator != sign or (yield from scanner.take(":", "=")):
            self._note("separator")
        return key

    def _lacks_only_colon(self, key: str) -> Waiting[bool]:
        scanner, start = self._scanner, self._scanner.position
        yield from scanner.accept(*self._notation.quotes)
        swapped = yield from scanner.accept(":", "=")
        scanner.seek(start)
        return bool(PLAIN_NAME.fullmatch(key)) and not swapped

    def _misquoted_key(self) -> Waiting[tuple[str, str]]:
        scanner, quotes = self._scanner, 0
        while (yield from scanner.take(*self._notation.quotes)):
            quotes += 1
        key = yield from scanner.collect(_WORD, LONGEST_NAME)
        while (yield from scanner.take(*self._notation.quotes)):
            quotes += 1
        if not key or not (separator := (yield from scanner.accept(":", "="))):
            raise MalformedError
        self._note("quote" if quotes else "notation")
        return key, separator

    def _goes_on(self, closer: str, doubtful: bool, starts: tuple[str, ...]) -> Waiting[bool]:
        """Reads what follows a member or an item. `doubtful`: a missing closer could stand in several places."""
        scanner, commas = self._scanner, 0
        astray = self._strings.last_character  # A mark may have got inside the quote.
        while (yield from scanner.accept(",")):
            commas += 1
        if (yield from scanner.accept(closer)):
            if commas:
                self._note("separator")
            return False
        if commas:
            if commas > 1:
                self._note("separator")
            return True
        yield from scanner.space()
        ending = self._ending
        if (yield from scanner.ahead(*_CLOSERS, *ending.marks, *ending.boundaries)) or not (yield from scanner.peek()):
            if doubtful or scanner.at_cut or astray in _CLOSERS:
                raise MalformedError
            self._note("bracket")
            return False
        if (astray == "," and not self._tail.kind) or not (yield from scanner.ahead(*starts)):
            raise MalformedError
        self._note("missing separator")
        return True

    def argument(self, schema: Schema, sink: Sink, top: TopLevel | None = None) -> Waiting[None]:
        """A value that takes the type in its schema."""
        scanner, types = self._scanner, schema.types
        space = yield from scanner.space()
        if (yield from scanner.ahead(*self._notation.quotes)):
            if "string" in types:
                yield from self._strings.read(sink, top)
                if self._restructured and self._strings.mentioned_quote:
                    raise MalformedError
                if "array" not in types and (yield from scanner.ahead("]}")) and (yield from self._surplus_bracket()):
                    self._note("bracket")
            else:
                sink(parse_value((yield from self._strings.whole()), schema, self._mend))
        elif (yield from scanner.ahead("{", "[", "(")) or types - {"null"} != {"string"}:
            yield from self.value(sink)
            items = schema.items.types
            if self._tail.kind == "]" and "array" not in items and (yield from self._surplus_bracket()):
                self._note("bracket")
            elif self._tail.kind == "]" and "string" not in types and (yield from scanner.ahead('"}')):
                yield from scanner.take('"')
                self._note("quote")
            return
        elif word := (yield from self._literal()):
            sink(word if word == "null" else to_json(word))
        elif top and space == self._notation.space_before_value:
            yield from self._strings.read_unopened(sink, top)
        elif top and self._notation.raw_quote and space.startswith("\n"):
            scanner.seek(scanner.position - len(space))
            yield from self._strings.read_unopened(sink, top)
        else:
            raise MalformedError
        self._tail = _Tail()

    def _surplus_bracket(self) -> Waiting[bool]:
        return "]" not in self._ending.marks and bool((yield from self._scanner.accept("]")))

    def value(self, sink: Sink, depth: int = 0) -> Waiting[None]:
        scanner = self._scanner
        if depth > MAX_DEPTH:
            raise MalformedError
        yield from scanner.space()
        match (yield from scanner.ahead("{", "[", self._notation.brackets[0], *self._notation.quotes)):
            case "{":
                yield from self._object(sink, depth)
                return
            case "[" | "(" as opener:
                yield from scanner.take(opener)
                yield from self._array(sink, depth, "]" if opener == "[" else ")")
                return
            case None:
                if not (word := (yield from self._literal())):
                    raise MalformedError
                sink(word)
            case _:
                yield from self._strings.read(sink)
        self._tail = _Tail()

    def string(self) -> Waiting[str]:
        yield from self._scanner.space()
        self._tail = _Tail()
        return (yield from self._strings.whole())

    def _object(self, sink: Sink, depth: int) -> Waiting[None]:
        given: set[str] = set()

        def read_member(key: str) -> Waiting[None]:
            if key in given:
                raise MalformedError  # Two objects may have run together.
            sink(f"{', ' if given else ''}{to_json(key)}: ")
            given.add(key)
            return self.value(sink, depth + 1)

        sink("{")
        yield from self.members(read_member, ())
        sink("}")

    def _array(self, sink: Sink, depth: int, closer: str) -> Waiting[None]:
        sink("[")
        nested, items, more = False, 0, not (yield from self._scanner.accept(closer))
        while more:
            yield from self.value(sink, depth + 1)
            nested, items = nested or self._tail.kind == "]", items + 1
            if more := (yield from self._goes_on(closer, nested, ("{", *self._notation.quotes))):
                sink(", ")
        if closer == ")" and items == 1:
            raise MalformedError  # A tuple, or only a value in parentheses.
        sink("]")
        self._tail = _Tail("]")

    def _literal(self) -> Waiting[str]:
        """Reads a number, a boolean or null that stands alone, or nothing."""
        scanner, start = self._scanner, self._scanner.position
        written = yield from scanner.collect(_WORD)
        word = PYTHON_WORDS.get(written, written)
        if not _LITERAL.fullmatch(word) or (yield from scanner.ahead(*self._notation.quotes)):
            scanner.seek(start)
            return ""
        if word != written and not self._notation.python:
            self._note("notation")
        self._strings.forget()
        return word


def parse_value(text: str, schema: Schema, mend: Callable[[Slip], None]) -> str:
    """As JSON, a text whose end is known and which only its schema can give a type. Failing that, it is a string."""
    types = schema.types - {"string"}
    exact = typed(text, types)
    if not exact.startswith('"') or "string" in schema.types or not text.lstrip().startswith(("{", "[", '"')):
        return exact
    scanner, pieces, slips = Scanner.of(text), list[str](), list[Slip]()
    reader = JsonReader(scanner, slips.append)
    try:
        result(reader.argument(schema, pieces.append))
        result(reader.finish())
    except MalformedError:
        return exact
    mended = typed("".join(pieces), types)
    if text[scanner.position :].strip() or mended.startswith('"'):
        return exact
    for slip in slips or ["notation"]:
        mend(slip)
    return mended
