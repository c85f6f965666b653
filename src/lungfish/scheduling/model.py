"""A model as the scheduler knows it: its runners, alive or on their way, and what they can do."""

from dataclasses import dataclass, field

from lungfish.memory.capacity import working_memory
from lungfish.messages.footprint import Capacity
from lungfish.messages.refusal import OverBudget
from lungfish.messages.runner import Hello
from lungfish.scheduling.pace import Pace
from lungfish.scheduling.replica import Replica
from lungfish.settings import ModelSpec


@dataclass(eq=False)
class Model:
    spec: ModelSpec
    weights: int  # Of one runner: guessed from the files, then measured.
    busy_until: float
    started: bool = False  # The ledgers hold its weights, whether or not its runners are up.
    launch_at: float | None = None  # When to ask for its runners.
    inherited: bool = False  # An earlier scheduler started it.
    wanted_behind: int | None = None  # The front waits for its capacity, since the request with this arrival.
    capacity: Capacity | None = None
    hello: Hello | None = None
    replicas: dict[int, Replica] = field(default_factory=dict)
    devices: dict[int, str] = field(default_factory=dict)  # Of each runner seen, alive or not.
    pace: Pace = field(default_factory=Pace)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def wanted(self) -> bool:
        return self.wanted_behind is not None

    @property
    def working(self) -> bool:
        return any(replica.sequences or replica.unsaved or replica.saving for replica in self.replicas.values())

    @property
    def max_running(self) -> int:
        """On one runner."""
        return self.capacity.max_running if self.capacity else 1

    def away_from(self, device: str) -> int:
        """How many of its runners on a device are being replaced."""
        return sum(where == device and index not in self.replicas for index, where in self.devices.items())

    def budget(self, device: str, limit: int) -> int:
        """What a limit leaves to one of its runners, once its others on that device have their weights."""
        return limit - self.weights * (list(self.devices.values()).count(device) - 1)

    def over_budget(self, tokens: int) -> OverBudget | None:
        """Why a sequence of that length cannot take a step right now, even alone and with the caches emptied."""
        if not (replica := max(self.replicas.values(), key=self._available, default=None)):
            return None
        estimated, available = working_memory(replica.footprint, tokens), self._available(replica)
        if estimated <= available:
            return None
        return OverBudget(estimated=estimated, available=max(0, available), limit=available + replica.weights)

    def could_hold(self, size: int) -> bool:
        """Whether that much would fit beside the weights, were no other program in the way."""
        return any(
            self.weights + size <= self.budget(replica.hello.device, replica.ledger.ceiling)
            for replica in self.replicas.values()
        )

    def _available(self, replica: Replica) -> int:
        alive = sum(each.weights for each in self.replicas.values() if each.ledger is replica.ledger)
        return replica.ledger.limit - alive - self.weights * self.away_from(replica.hello.device)
