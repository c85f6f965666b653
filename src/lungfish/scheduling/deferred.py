"""The checkpoints of each conversation's last turn, which stay off the disk while a next turn may replace them."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from math import inf

from lungfish.messages.entry import Entry
from lungfish.messages.footprint import Footprint

# The more there is to spare, the longer a turn waits for the next.
_SECONDS_PER_BYTE = 1e-6
_SHORTEST_WAIT = 5.0
_LONGEST_WAIT = 25.0


@dataclass(frozen=True)
class _Waiting:
    entry: Entry
    turn: str  # The key of its turn's first checkpoint. A template may rewrite the reply, but not what came before.
    due: float


class Deferred:
    def __init__(self, footprint: Footprint) -> None:
        self._footprint = footprint
        self._waiting: dict[str, _Waiting] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Entry]:
        return (waiting.entry for waiting in self._waiting.values())

    def replace(self, earlier: Collection[str], turn: str, entries: list[Entry], now: float) -> None:
        """A turn's checkpoints take the place of those of the turns that it continues, which have `earlier` keys."""
        self.take([key for key, each in self._waiting.items() if key in earlier or each.turn in earlier])
        wait = sum(map(self._footprint.entry, entries)) * _SECONDS_PER_BYTE
        due = now + min(max(wait, _SHORTEST_WAIT), _LONGEST_WAIT)
        self._waiting |= {entry.key: _Waiting(entry, turn, due) for entry in entries}

    def take(self, keys: Iterable[str]) -> list[Entry]:
        return [waiting.entry for key in keys if (waiting := self._waiting.pop(key, None))]

    def take_due(self, now: float = inf) -> list[Entry]:
        return self.take([key for key, waiting in self._waiting.items() if waiting.due <= now])
