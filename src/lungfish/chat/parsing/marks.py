"""The fixed text around a call and its arguments, as the template writes it and as models get it wrong."""

import functools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lungfish.chat.parsing.scanner import Scanner, Waiting

NAME = re.compile(r"[^\s<>{}()\[\]\"'`,:=/\\]*")  # Of a tool or an argument that the request does not list.
PLAIN_NAME = re.compile(r"[\w.$@-]+")
LONGEST_NAME = 256

_PUNCTUATION = re.compile(r'[<>/=":|\[\]]')
_SPACED_NAME = re.compile(r"[^\n<>{}()\[\]\"'`,:=/\\]*")
_TAG_NAME = re.compile(r"[\w:]*")
_FOREIGN_CLOSERS = ("call>", "calls>", "function>", "invoke>")  # How other syntaxes' tags after a call end.
_TAG = re.compile(r"<[^<>]+>")
_BLANK = re.compile(r"[ \t]*")
_WORD = re.compile(r"\w*")
_MOST_SLIPS = 2  # In one head, such as both of a name's quotes.


@functools.lru_cache(maxsize=1024)
def forms(mark: str) -> tuple[str, ...]:
    """The mark, and what it becomes if one bracket, or one tag of several, is dropped or doubled."""
    units = [*_PUNCTUATION.finditer(mark), *_TAG.finditer(mark)]
    changed = [mark[: it.start()] + it[0] * times + mark[it.end() :] for it in units for times in (0, 2)]
    return tuple(dict.fromkeys(it for it in (mark, mark.replace('"', "'"), *changed) if it and it != mark * 2))


class Named(NamedTuple):
    name: str
    attribute: str
    slipped: bool
    ends_unsure: bool  # The slip is at its end, so what follows may be a part of it.


@dataclass(frozen=True)
class Head:
    """What stands around the name of a tool or an argument, in parts between which space does not matter."""

    open: tuple[str, ...] = ()
    close: tuple[str, ...] = ()
    attribute: tuple[str, ...] = ()  # Between the name and a further word, such as a type or an id.
    attribute_rule: str = ""  # A regular expression for that word.

    def read(self, scanner: Scanner, known: Collection[str]) -> Waiting[Named | None]:
        """Reads a head or nothing. Only a known name vouches for one that has slipped."""
        start = scanner.position
        slips = yield from _read_parts(scanner, self.open)
        if slips <= _MOST_SLIPS and (name := (yield from self._name(scanner, known, listed_only=bool(slips)))):
            attribute, slipped = yield from self._attribute(scanner)
            closing = yield from _read_parts(scanner, self.close, precedes_value=True)
            slips += name.slipped + slipped + closing
            if not slips or (slips <= _MOST_SLIPS and name.name in known):
                return Named(name.name, attribute, bool(slips), bool(closing))
        scanner.seek(start)
        return None

    def _name(self, scanner: Scanner, known: Collection[str], listed_only: bool) -> Waiting[Named | None]:
        yield from scanner.space()
        start = scanner.position
        quoted = '"' not in self.close and (yield from scanner.take('"', 'name="'))
        if (name := (yield from scanner.take(*known))) and not (yield from scanner.collect(NAME, 1)):
            if quoted:
                yield from scanner.take('"')
            return Named(name, "", bool(quoted), False)
        scanner.seek(start)
        unlisted = _SPACED_NAME if self.open and self.close else NAME
        name = "" if listed_only else (yield from scanner.collect(unlisted, LONGEST_NAME)).rstrip()
        return Named(name, "", False, False) if name else None

    def _attribute(self, scanner: Scanner) -> Waiting[tuple[str, bool]]:
        start = scanner.position
        slips = yield from _read_parts(scanner, self.attribute)
        if slips < min(len(self.attribute), 2) and (word := (yield from scanner.collect(_WORD, LONGEST_NAME))):
            return word, bool(slips)
        scanner.seek(start)
        return "", bool(self.attribute)


def _read_parts(scanner: Scanner, parts: tuple[str, ...], precedes_value: bool = False) -> Waiting[int]:
    """How many were missing, doubled or damaged."""
    slips = 0
    for place, part in enumerate(map(str.strip, parts), 1):
        start = scanner.position
        yield from scanner.collect(_BLANK) if precedes_value and len(part) == 1 else scanner.space()
        if precedes_value and place == len(parts) and (yield from scanner.take(part)):
            break  # A value may begin with anything.
        form = yield from scanner.take(*forms(part))
        if not form and not (part.startswith("</") and (yield from _closing_tag(scanner))):
            scanner.seek(start)
        slips += form != part or (yield from scanner.take(part)) is not None
    return slips


def _closing_tag(scanner: Scanner, endings: tuple[str, ...] = (">",)) -> Waiting[str | None]:
    """Reads space and a closing tag that ends in one of these ways, or nothing."""
    start = scanner.position
    if (yield from scanner.accept("</")):
        tag = f"</{(yield from scanner.collect(_TAG_NAME, LONGEST_NAME))}>"
        if tag.endswith(endings) and (yield from scanner.take(">")):
            return tag
    scanner.seek(start)
    return None


class Closed(NamedTuple):
    marks: tuple[str, ...]  # As they were written.
    exact: bool
    follows: Literal["call", "boundary", "end", "text"]


@dataclass(frozen=True)
class Ending:
    """What follows a call's arguments."""

    call: tuple[str, ...] = ()  # Closes each call.
    section: tuple[str, ...] = ()  # Closes the last of the calls behind one opener.
    boundaries: tuple[str, ...] = ()  # The marks with which a reply may go on.
    next_call: Callable[[Scanner], Waiting[bool]] | None = None  # Reads the start of another call of the section.

    @property
    def marks(self) -> tuple[str, ...]:
        return self.call + self.section

    def read(self, scanner: Scanner) -> Waiting[Closed]:
        """Reads whatever closing marks there are, and looks at what follows them."""
        options = [form for mark in self.marks for form in forms(mark) if form == mark or not self._opens(form)]
        marks: list[str] = []
        while len(marks) < 3 * len(self.marks):
            if not (
                mark := (yield from scanner.accept(*options)) or (yield from _closing_tag(scanner, _FOREIGN_CLOSERS))
            ):
                break
            marks.append(mark)
        follows = yield from scanner.look(self._follows(scanner))
        exact = tuple(marks) == self.marks or (follows == "call" and tuple(marks) == self.call)
        return Closed(tuple(marks), exact, follows)

    def _opens(self, form: str) -> bool:
        return any(boundary.startswith(form) for boundary in self.boundaries)

    def _follows(self, scanner: Scanner) -> Waiting[Literal["call", "boundary", "end", "text"]]:
        yield from scanner.space()
        if not (yield from scanner.peek()):
            return "end"
        if self.next_call and (yield from scanner.look(self.next_call(scanner))):
            return "call"
        return "boundary" if (yield from scanner.ahead(*self.boundaries)) else "text"
