"""Keeps ranks on the same step. They get the same commands in the same order, but not at the same time."""

from collections import deque

from lungfish.engine.commands import Engine
from lungfish.engine.distributed import RankGroup
from lungfish.messages.bulk import Packed
from lungfish.messages.runner import Command


class Lockstep:
    """A rank with nothing to do waits on its own queue, and enters a collective only when all will."""

    def __init__(self, engine: Engine, ranks: RankGroup) -> None:
        self._engine = engine
        self._ranks = ranks
        self._waiting: deque[tuple[Command, list[Packed]]] = deque()  # Each with the entries that came after it.

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or self._engine.loop.busy

    @property
    def step_tokens(self) -> int:
        # A step may obey the plan that starts a chunk.
        leases = [lease for command, _ in self._waiting for lease in getattr(command, "leases", ())]
        return max([self._engine.loop.step_tokens, *(lease.chunk for lease in leases)])

    def obey(self, command: Command) -> None:
        self._waiting.append((command, []))

    def admit(self, packed: Packed) -> None:
        """It takes its turn, since a command that waits may drop an older copy of the same entry."""
        if self._waiting:
            self._waiting[-1][1].append(packed)
        else:
            self._engine.admit(packed)

    def step(self) -> None:
        for _ in range(self._ranks.all_min(len(self._waiting))):
            command, entries = self._waiting.popleft()
            self._engine.obey(command)
            while entries:
                self._engine.admit(entries.pop(0))
        self._engine.loop.step()
