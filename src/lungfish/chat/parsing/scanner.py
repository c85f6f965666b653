"""A cursor in a text that is still being written."""

import functools
import io
import re
from collections.abc import Callable, Generator, Iterable
from typing import Self, TypeAlias, TypeVar

T = TypeVar("T")
Waiting: TypeAlias = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_REREADINGS, _REREAD_ANYWAY = 8, 1 << 16


def discard(_: object) -> None:
    pass


def undecided(text: str, markers: Iterable[str]) -> int:
    """Where the tail begins that more text might turn into one of the markers."""
    earliest = len(text)
    for marker in markers:
        start = max(len(text) - len(marker), -1)
        while 0 <= (start := text.find(marker[0], start + 1)) < earliest:
            if marker.startswith(text[start:]):
                earliest = start
    return earliest


def result(reading: Waiting[T]) -> T:
    """Of reading a text that is whole."""
    try:
        next(reading)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a reader waits for more of a whole text")


@functools.lru_cache(maxsize=1024)
def _finder(markers: tuple[str, ...]) -> tuple[re.Pattern[str], int]:
    """A pattern that prefers the longest marker, and that length."""
    ordered = sorted(markers, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)"), max(map(len, markers), default=0)


class Scanner:
    def __init__(self) -> None:
        self.position = 0
        self._ended = self._cut_off = False
        self._all = io.StringIO(newline="")
        self._window, self._window_start = "", 0  # The end of the text, from no later than `position`.
        self._furthest = self._reread = 0

    @classmethod
    def of(cls, text: str) -> Self:
        scanner = cls()
        scanner.feed(text, last=True, cut_off=False)
        return scanner

    def feed(self, text: str, last: bool, cut_off: bool) -> None:
        """`cut_off`: the text ends here, and not by the model's choice."""
        self._all.seek(0, io.SEEK_END)
        self._all.write(text)
        self._window, self._window_start = self._window[self._offset :] + text, self.position
        self._ended, self._cut_off = last, cut_off

    @property
    def _offset(self) -> int:
        return self.position - self._window_start

    @property
    def at_cut(self) -> bool:
        return self._cut_off and self._offset == len(self._window)

    @property
    def may_reread(self) -> bool:
        """False once so much has been read twice that time would grow faster than the text."""
        return self._reread <= _REREADINGS * self._furthest + _REREAD_ANYWAY

    def text(self, start: int, end: int | None = None) -> str:
        """What has been read, by default up to the cursor."""
        self._all.seek(start := max(start, 0))
        return self._all.read(max((self.position if end is None else end) - start, 0))

    def seek(self, position: int) -> None:
        """To a place that has been read."""
        self._furthest = max(self._furthest, self.position)
        self._reread += max(self.position - position, 0)
        if position < self._window_start:
            self._window, self._window_start = self.text(position, self._window_start) + self._window, position
        elif position > self._window_start + len(self._window):
            raise ValueError("that has not been read")
        self.position = position

    def look(self, reading: Waiting[T]) -> Waiting[T]:
        """What `reading` finds, without moving."""
        start = self.position
        found = yield from reading
        self.seek(start)
        return found

    def _advance(self, length: int) -> str:
        self.position += length
        return self._window[self._offset - length : self._offset]

    def peek(self) -> Waiting[str]:
        """The next character, which is empty at the end."""
        while self._offset == len(self._window) and not self._ended:
            yield
        return self._window[self._offset : self._offset + 1]

    def ahead(self, *options: str) -> Waiting[str | None]:
        """The longest option that comes next, if any."""
        longest = max(map(len, options), default=0)
        while True:
            rest = self._window[self._offset : self._offset + longest]
            if self._ended or len(rest) == longest or not any(it != rest and it.startswith(rest) for it in options):
                return max(filter(rest.startswith, options), key=len, default=None)
            yield

    def take(self, *options: str) -> Waiting[str | None]:
        if option := (yield from self.ahead(*options)):
            self._advance(len(option))
        return option

    def accept(self, *options: str) -> Waiting[str | None]:
        """Reads space and an option, or nothing at all."""
        start = self.position
        yield from self.space()
        if not (option := (yield from self.take(*options))):
            self.seek(start)
        return option

    def collect(self, run: re.Pattern[str], most: int = 1 << 60) -> Waiting[str]:
        """Reads a run of characters of one class."""
        start = self.position
        while (yield from self.peek()):
            found = run.match(self._window, self._offset, self._offset + most - (self.position - start))
            if not found or not self._advance(len(found[0])):
                break
        return self.text(start)

    def space(self) -> Waiting[str]:
        return self.collect(_SPACE)

    def until(self, markers: tuple[str, ...], sink: Sink = discard) -> Waiting[str | None]:
        """Hands over all before the first marker, reads that, and returns it. None if the text ends first."""
        pattern, longest = _finder(markers)
        while True:
            found, certain = pattern.search(self._window, self._offset), len(self._window)
            if not self._ended and (not found or found.start() + longest > certain):
                tail = max(self._offset, certain - longest)
                certain = tail + undecided(self._window[tail:], markers)
            if length := min(found.start() if found else certain, certain) - self._offset:
                sink(self._advance(length))
            if found and found.start() < certain:
                return self._advance(len(found[0]))
            if self._ended:
                return None
            yield
