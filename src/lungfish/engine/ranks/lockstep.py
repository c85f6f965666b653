"""Keeps ranks on the same step. They get the same commands in the same order, but not at the same time."""

from collections import deque
from collections.abc import Callable

from lungfish.engine.commands import Engine
from lungfish.engine.distributed import RankGroup
from lungfish.messages.runner import Command


class Lockstep:
    """A rank with nothing to do waits on its own queue, and enters a collective only when all will."""

    def __init__(self, engine: Engine, ranks: RankGroup) -> None:
        self._engine = engine
        self._ranks = ranks
        self._waiting: deque[tuple[Command, Callable[[], None] | None]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or self._engine.loop.busy

    @property
    def step_tokens(self) -> int:
        # A step may obey the plan that starts a chunk.
        leases = [lease for command, _ in self._waiting for lease in getattr(command, "leases", ())]
        return max([self._engine.loop.step_tokens, *(lease.chunk for lease in leases)])

    def obey(self, command: Command, then: Callable[[], None] | None = None) -> None:
        self._waiting.append((command, then))

    def step(self) -> None:
        for _ in range(self._ranks.all_min(len(self._waiting))):
            self._engine.obey(*self._waiting.popleft())
        self._engine.loop.step()
