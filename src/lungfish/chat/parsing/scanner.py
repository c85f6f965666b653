"""Text that arrives in pieces."""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Waiting: TypeAlias = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")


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
        self.unread = ""
        self.ended = False
        self.cut_off = False  # It ended, and not by the model's choice.
        self.record: list[str] | None = None  # While set, it collects all that is read.

    def advance(self, length: int) -> str:
        read, self.unread = self.unread[:length], self.unread[length:]
        if self.record is not None:
            self.record.append(read)
        return read

    def peek(self) -> Waiting[str]:
        """The next character, which is empty at the end."""
        while not self.unread and not self.ended:
            yield
        return self.unread[:1]

    def ahead(self, *options: str) -> Waiting[str | None]:
        """The option that comes next, if any."""
        while True:
            for option in options:
                if self.unread.startswith(option):
                    return option
            if self.ended or not any(option.startswith(self.unread) for option in options):
                return None
            yield

    def take(self, *options: str) -> Waiting[str | None]:
        if option := (yield from self.ahead(*options)):
            self.advance(len(option))
        return option

    def expect(self, *options: str) -> Waiting[str]:
        """Reads any space, and then one of the options."""
        yield from self.space()
        if (option := (yield from self.take(*options))) is None:
            raise MalformedError
        return option

    def stream(self, run: re.Pattern[str], sink: Sink) -> Waiting[None]:
        """Reads a run of characters of one class."""
        while (yield from self.peek()) and (found := run.match(self.unread)) and found[0]:
            sink(self.advance(found.end()))

    def collect(self, run: re.Pattern[str]) -> Waiting[str]:
        pieces: list[str] = []
        yield from self.stream(run, pieces.append)
        return "".join(pieces)

    def space(self) -> Waiting[str]:
        return self.collect(_SPACE)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Waiting[str | None]:
        """Hands over all before the first marker, reads that, and returns it. None if the text ends first."""
        while True:
            found = [(place, marker) for marker in markers if (place := self.unread.find(marker)) >= 0]
            if found:
                place, marker = min(found)
                if place:
                    sink(self.advance(place))
                return self.advance(len(marker))
            if certain := len(self.unread) if self.ended else undecided(self.unread, markers):
                sink(self.advance(certain))
            if self.ended:
                return None
            yield
