"""One account of a device's memory, for all the runners on it. Pure.

`usage` and `free` are what will be so once every command has been obeyed, which a runner does in order and only between
two steps. So memory that a runner is told to free may go to its own later commands at once. Anyone else, be it another
runner, a load from disk or a new model, must first ask `is_freed`.
"""

import sys
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from lungfish.messages.runner import Reading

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

    @property
    def held(self) -> int:
        """The part of its usage that only commands change."""

    def usage(self) -> Usage: ...

    def evictable(self, urgency: Urgency) -> int: ...

    def evict(self, size: int, urgency: Urgency) -> None: ...


class Ledger:
    def __init__(self, prompt_cache: int | None, reserve: int) -> None:
        self.ceiling = 0
        self.best = 0  # The highest limit so far, which is what a request can hope for.
        self._accounts: dict[int, Account] = {}  # By runner.
        # The most that each runner may hold until each `Freed` that it owes, and then from the last of them on.
        self._peaks: dict[int, deque[int]] = {}
        self._promised = 0
        self._reaches: deque[int] = deque(maxlen=_READINGS)  # What our runners hold, and what is spare.
        self._reach_before_promise = sys.maxsize
        self._prompt_cache = prompt_cache
        self._reserve = reserve

    def open(self, runner: int, account: Account, ceiling: int, freeing: bool) -> None:
        """A runner that is `freeing` what an earlier scheduler gave it may hold any amount, until it reports."""
        self.ceiling = max(self.ceiling, ceiling)
        self._accounts[runner], self._peaks[runner] = account, deque([ceiling if freeing else account.held])

    def close(self, runner: int) -> None:
        del self._accounts[runner], self._peaks[runner]

    def promise(self, weights: int) -> None:
        """Holds that much for the runners that are starting."""
        self._promised = weights

    def read(self, reading: Reading) -> None:
        """Takes in what the system can still give, once the accounts' `resident` figures are up to date."""
        reach = reading.spare + sum(account.resident for account in self._accounts.values())
        if reading.assured:
            reach = max(reach, reading.assured + sum(account.usage().weights for account in self._accounts.values()))
        self._reaches.append(reach)
        self.best = max(self.best, min(self.ceiling, self._reaches[-1]))
        if not self._promised:
            self._reach_before_promise = max(self._reaches)

    @property
    def limit(self) -> int:
        """The ceiling in force. A starting runner's weights show only as a fall in `spare`, which is no squeeze."""
        reach = max(self._reaches, default=0)
        unseen = min(self._promised, max(0, self._reach_before_promise - reach))
        return min(self.ceiling, reach + unseen)

    def usage(self) -> Usage:
        return sum((account.usage() for account in self._accounts.values()), Usage(weights=self._promised))

    @property
    def free(self) -> int:
        return self.limit - self.usage().total

    @property
    def slack(self) -> int:
        """What each runner may spend on speed: its share of half of what is free."""
        return max(0, self.free) // (2 * len(self._accounts))

    @property
    def promise_kept(self) -> bool:
        """Whether the cache has made all the room that it can for the runners that are starting."""
        return self.is_freed() and (self.free >= 0 or not self.usage().cache)

    @property
    def cache_limit(self) -> int:
        room = max(0, self.limit - self.usage().weights - self._reserve)
        return room if self._prompt_cache is None else min(room, self._prompt_cache)

    def obtainable(self, urgency: Urgency) -> int:
        return self.free + sum(account.evictable(urgency) for account in self._accounts.values())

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
            for account in sorted(self._accounts.values(), key=lambda account: -account.usage().cache):
                if (excess := self.usage().cache - target) > 0:
                    account.evict(excess, level)

    def is_freed(self, size: int = 0, runner: int | None = None) -> bool:
        """Whether what is planned, and `size` more, needs no memory that has yet to be reported free.

        For a command, `runner` names who gets it, since that runner will have freed its own by then.
        """
        others = (index for index in self._accounts if index != runner)
        unreported = sum(max(0, max(self._peaks[index]) - self._accounts[index].held) for index in others)
        return not unreported or size + unreported <= self.free

    def charge(self, runner: int) -> None:
        """A runner may hold what it has been told so far, until it reports that it holds less."""
        peaks = self._peaks[runner]
        peaks[-1] = max(peaks[-1], self._accounts[runner].held)

    def charge_loaded(self, runner: int, size: int) -> None:
        """An entry from disk overtakes the commands that wait, so it adds to every peak."""
        self._peaks[runner] = deque(peak + size for peak in self._peaks[runner])

    def expect_freed(self, runner: int) -> bool:
        """Tells whether a runner has been told to hold less. If so, the caller must ask it for `Freed`."""
        self.charge(runner)
        peaks, held = self._peaks[runner], self._accounts[runner].held
        if lower := held < peaks[-1]:
            peaks.append(held)
        return lower

    def freed(self, runner: int) -> None:
        self._peaks[runner].popleft()
