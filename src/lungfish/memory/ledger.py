"""One account of a device's memory, for all the runners on it. Pure."""

import sys
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

# Runners read their memory at different moments, so a single low reading may be an artefact.
_READINGS = 3


@dataclass(frozen=True)
class Usage:
    weights: int = 0
    live: int = 0
    cache: int = 0
    transient: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.live + self.cache + self.transient

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.weights + other.weights,
            self.live + other.live,
            self.cache + other.cache,
            self.transient + other.transient,
        )


class Urgency(Enum):
    """What may be evicted to make room."""

    POLITE = auto()  # Only entries that are on disk or will never be, and that no request is about to use.
    FORCED = auto()  # Anything.


class Account(Protocol):
    @property
    def resident(self) -> int: ...

    def usage(self) -> Usage: ...

    def evictable(self, urgency: Urgency) -> int: ...

    def evict(self, size: int, urgency: Urgency) -> None: ...


class Ledger:
    def __init__(self, prompt_cache: int | None, reserve: int) -> None:
        self.accounts: list[Account] = []
        self.promised = 0  # The weights of runners that are starting.
        self.ceiling = 0
        self.best = 0  # The highest limit so far, which is what a request can hope for.
        self._reaches: deque[int] = deque(maxlen=_READINGS)  # What our runners hold, and what is spare.
        self._reach_before_promise = sys.maxsize
        self._prompt_cache = prompt_cache
        self._reserve = reserve

    def read(self, spare: int) -> None:
        """Takes in what the system can still give, once the accounts' `resident` figures are up to date."""
        self._reaches.append(spare + sum(account.resident for account in self.accounts))
        self.best = max(self.best, min(self.ceiling, self._reaches[-1]))
        if not self.promised:
            self._reach_before_promise = max(self._reaches)

    @property
    def limit(self) -> int:
        """The ceiling in force. A starting runner's weights show only as a fall in `spare`, which is no squeeze."""
        reach = max(self._reaches, default=0)
        unseen = min(self.promised, max(0, self._reach_before_promise - reach))
        return min(self.ceiling, reach + unseen)

    def usage(self) -> Usage:
        return sum((account.usage() for account in self.accounts), Usage(weights=self.promised))

    @property
    def free(self) -> int:
        return self.limit - self.usage().total

    @property
    def cache_limit(self) -> int:
        room = max(0, self.limit - self.usage().weights - self._reserve)
        return room if self._prompt_cache is None else min(room, self._prompt_cache)

    def obtainable(self, urgency: Urgency) -> int:
        return self.free + sum(account.evictable(urgency) for account in self.accounts)

    def make_room(self, size: int, urgency: Urgency) -> bool:
        """Evicts until `size` bytes are free. Where that cannot be done, it evicts nothing."""
        if size <= self.free:
            return True
        if size > self.obtainable(urgency):
            return False
        self.shed(size - self.free, urgency)
        return True

    def shed(self, size: int, urgency: Urgency) -> None:
        """Evicts `size` bytes, or as many as it may."""
        if size <= 0:
            return
        target = self.usage().cache - size
        for level in Urgency if urgency is Urgency.FORCED else [Urgency.POLITE]:
            for account in sorted(self.accounts, key=lambda account: -account.usage().cache):
                if (excess := self.usage().cache - target) > 0:
                    account.evict(excess, level)
