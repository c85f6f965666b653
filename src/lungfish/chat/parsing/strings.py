"""Quoted strings, in JSON and its relatives."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from lungfish.chat.events import Slip
from lungfish.chat.parsing.parser import MalformedError
from lungfish.chat.parsing.scanner import Scanner, Sink, Waiting
from lungfish.chat.schema import to_json

_HEX = re.compile(r"[0-9a-fA-F]*")
_DIGITS = {"x": 2, "u": 4, "U": 8}
_DELIMITERS = (",", ":", "}", "]", ")")
# Next to a missing quote, one of these may be what was written in its place.
_STRUCTURAL = frozenset("{}[]()<>|,:=`'\"\u201c\u201d\u2018\u2019")
_ANYTHING = re.compile(r".*", re.DOTALL)
_BARE_KEY = re.compile(r"\w+:(?!/)")
_NEXT_MEMBER = re.compile(r",\s*([\w.-]+)\s*[:=(]")


@dataclass(frozen=True)
class Notation:
    raw_quote: str = ""  # Between two of these nothing is escaped.
    bare_keys: bool = False
    python: bool = False  # Its words, escapes and quotes, and arguments in parentheses.
    space_before_value: str = " "

    @property
    def quotes(self) -> tuple[str, ...]:
        return ('"', "'", *filter(None, [self.raw_quote]), *(('"""', "'''") if self.python else ()))

    @property
    def brackets(self) -> str:
        """Around the arguments."""
        return "()" if self.python else "{}"


@dataclass(frozen=True)
class TopLevel:
    """What may follow an argument, and so shows where one ends that has lost its closing quote."""

    lacks: Callable[[str], bool]
    keys: Collection[str]
    ending: tuple[str, ...]  # The marks from here to the end of the call, if those cannot be mistaken for text.
    limit: tuple[str, ...]


def escaping(sink: Sink) -> Sink:
    return lambda text: sink(to_json(text)[1:-1])


def _may_hold_marks(text: str, top: TopLevel) -> bool:
    """Whether a string that has lost a quote may have taken in what stood in its place, an argument or a call."""
    keys, closers = _NEXT_MEMBER.findall(text), (it for it in top.ending if len(it) > 3)
    return text[-1:] in _STRUCTURAL or any(it in top.keys for it in keys) or any(it in text for it in closers)


class Strings:
    """Writes each as JSON."""

    def __init__(self, scanner: Scanner, notation: Notation, mend: Callable[[Slip], None]) -> None:
        self.last_character = ""  # Of the last string, space aside.
        self.mentioned_quote = False  # A raw quote has been taken for a part of some string.
        self._scanner = scanner
        self._notation = notation
        self._mend = mend

    def forget(self) -> None:
        """A value has followed the last string."""
        self.last_character = ""

    def key(self) -> Waiting[str | None]:
        """None if it is not a string as it stands."""
        slips: list[Slip] = []
        try:
            key = yield from Strings(self._scanner, self._notation, slips.append).whole()
        except MalformedError:
            return None
        return None if "quote" in slips else key

    def whole(self) -> Waiting[str]:
        pieces: list[str] = []
        yield from self.read(pieces.append)
        # Half a surrogate pair could not be sent on.
        return str(json.loads("".join(pieces))).encode(errors="replace").decode()

    def read(self, sink: Sink, top: TopLevel | None = None) -> Waiting[None]:
        scanner = self._scanner
        if not (quote := (yield from scanner.take(*self._notation.quotes))):
            raise MalformedError
        if quote == "'" and not self._notation.python:
            self._mend("notation")
        start = scanner.position
        if (yield from scanner.take(quote)):
            if (yield from scanner.look(self._delimited(top))) or not (yield from scanner.peek()).strip():
                scanner.seek(start)
            else:
                self._mend("quote")
        yield from self._rest(quote, sink, None if quote in ('"""', "'''") else top)

    def read_unopened(self, sink: Sink, top: TopLevel) -> Waiting[None]:
        """An argument that has lost its opening quote."""
        start = (yield from self._scanner.look(self._scanner.collect(_ANYTHING, 12))).lstrip()
        if not start or start[0] in _STRUCTURAL or _BARE_KEY.match(start):
            raise MalformedError
        self._mend("quote")
        yield from self._rest(self._notation.raw_quote or '"', sink, top, opened=False)

    def _rest(self, quote: str, sink: Sink, top: TopLevel | None, opened: bool = True) -> Waiting[None]:
        """Models often leave the newlines of a file unescaped, and their meaning is plain."""
        scanner, start, raw, write = self._scanner, self._scanner.position, self._is_raw(quote), escaping(sink)
        marks = (quote, *(() if raw else ("\\",)), *((",", *top.ending[:1], *top.limit) if top else ()))
        escapes: set[str] = set()
        quoted = inside_quoted = False  # Raw quotes that are a part of the text.
        sink('"')
        while True:
            mark = yield from scanner.until(marks, write)
            if not mark or (top and mark in top.limit):
                raise MalformedError
            end = scanner.position - len(mark)
            if mark == "\\":
                escapes.add((yield from self._escape(quote, sink)))
            elif mark != quote:
                if top and not quoted and (yield from scanner.look(self._ends_here(mark, quote, top, start))):
                    if _may_hold_marks(scanner.text(start, end), top):
                        raise MalformedError
                    self._mend("quote" if opened else "notation")
                    scanner.seek(end)
                    break
                write(mark)
            elif not inside_quoted and (yield from self._closes(quote, top, start, end, quoted)):
                break
            else:
                write(mark)
                self.mentioned_quote = True
                quoted, inside_quoted = True, not inside_quoted and scanner.text(end - 1, end) in (":", ",", "[")
        if escapes >= {"known", "unknown"} and not self._notation.python:
            raise MalformedError  # In "C:\new\dir", the first backslash is no more an escape than the second.
        self.last_character = scanner.text(max(start, end - 8), end).rstrip()[-1:]
        sink('"')

    def _is_raw(self, quote: str) -> bool:
        return quote == self._notation.raw_quote

    def _closes(self, quote: str, top: TopLevel | None, start: int, end: int, quoted: bool) -> Waiting[bool]:
        """Whether the quote that has just been read is the string's own. Also reads a double of it."""
        scanner, after = self._scanner, self._scanner.position
        if (yield from scanner.take(quote)) and (yield from scanner.look(self._delimited(top))):
            # Or the closing quote is missing, and these two are the next, empty string.
            text = scanner.text(start, end)
            pairs_up = not self._is_raw(quote) and text.count(quote) % 2  # With an escaped one in the text.
            if not quoted and not pairs_up and text[-1:] not in (":", ",", "[", "=", " "):
                self._mend("quote")
                return True
            if not (top and self._is_raw(quote)):
                raise MalformedError
        scanner.seek(after)
        return not (top and self._is_raw(quote)) or (yield from scanner.look(self._delimited(top)))

    def _delimited(self, top: TopLevel | None) -> Waiting[bool]:
        """Whether what comes next may follow a string."""
        scanner = self._scanner
        if (yield from scanner.accept(*_DELIMITERS, *(top.ending if top else ()))):
            return True
        if top and (yield from scanner.accept(*top.keys)):
            return bool((yield from scanner.take(":", "=")))
        yield from scanner.space()
        return not (yield from scanner.peek())

    def _ends_here(self, mark: str, quote: str, top: TopLevel, start: int) -> Waiting[bool]:
        """Whether this comma or bracket, and what follows it, cannot be a part of the string."""
        scanner, end = self._scanner, self._scanner.position - len(mark)
        if mark == ",":
            return (yield from self._next_argument(quote, top))
        for closer in top.ending[1:]:
            if not (yield from scanner.accept(closer)):
                return False
        yield from scanner.space()
        if (yield from scanner.peek()) or scanner.at_cut:
            return False
        return not _NEXT_MEMBER.search(scanner.text(start, end))

    def _next_argument(self, quote: str, top: TopLevel) -> Waiting[bool]:
        scanner, bare = self._scanner, self._notation.bare_keys or self._notation.python
        yield from scanner.take(" ", "\n")
        if not bare and not (yield from scanner.accept(quote)):
            return False
        key = yield from scanner.take(*top.keys)
        if not key or not top.lacks(key):
            return False
        if not bare:
            return bool((yield from scanner.take(quote + ":")))
        if not (yield from scanner.take(":", "=", ": ")):
            return False
        if (yield from scanner.take(quote)):
            return not (yield from self._delimited(None))
        if not self._is_raw(quote) or not scanner.may_reread:
            return False
        # Its value is no string, so this one has ended only if the next quote, if any, opens another.
        if not (yield from scanner.until((quote,))):
            return not scanner.at_cut
        at = scanner.position - len(quote)
        return scanner.text(at - 1, at) in (":", "[") and not (yield from self._delimited(None))

    def _escape(self, quote: str, sink: Sink) -> Waiting[str]:
        """From just after a backslash. Says whether the escape is "known", "unknown", or of a quote."""
        scanner, python = self._scanner, self._notation.python
        start, letter = scanner.position, (yield from scanner.peek())
        if not letter or (letter == "'" and quote == '"' and not python):
            raise MalformedError
        yield from scanner.take(letter)
        if letter in "\"'":
            escaping(sink)(letter)
            return "quote"
        if letter in "\\bfnrt" or (letter == "/" and not python):
            sink("\\" + letter)
            return "known"
        if letter == "u" or (python and letter in _DIGITS):
            digits = yield from scanner.collect(_HEX, _DIGITS[letter])
            if len(digits) == _DIGITS[letter] and int(digits, 16) <= 0x10FFFF:
                sink(f"\\u{digits}" if letter == "u" else json.dumps(chr(int(digits, 16)))[1:-1])
                return "known"
        scanner.seek(start)
        if not python:
            self._mend("escape")
        sink("\\\\")
        return "unknown"
