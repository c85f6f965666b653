"""When a child counts as hung, and what follows its death. Pure: time comes in as ticks."""

from dataclasses import dataclass

SILENT_TICKS = 3
BUSY_SECONDS = 120.0  # How long a child may be silent while it is visibly running.
STEADY_SECONDS = 30.0  # Staying up this long counts as useful work, even with nothing to do.
FRUITLESS_DEATHS = 8
FIRST_DELAY = 0.1
LONGEST_DELAY = 30.0


@dataclass
class Pulse:
    """Counts the watcher's own ticks, so a sleeping laptop or a starved supervisor blames no child."""

    interval: float
    silent: int = 0
    idle: int = 0

    def heard(self) -> None:
        self.silent = self.idle = 0

    def tick(self, busy: bool) -> None:
        """`busy`: it runs or wants to, as when native code holds the interpreter or the machine is overloaded."""
        self.silent += 1
        self.idle = 0 if busy else self.idle + 1

    @property
    def hung(self) -> bool:
        return self.idle > SILENT_TICKS or self.silent > max(SILENT_TICKS, BUSY_SECONDS / self.interval)


@dataclass
class Restarts:
    """Only deaths with no useful work between them back off."""

    total: int = 0
    fruitless: int = 0

    def worked(self) -> None:
        self.fruitless = 0

    def died(self) -> float:
        """The seconds to wait before the restart."""
        self.total += 1
        self.fruitless += 1
        doublings = min(self.fruitless - 2, 16)
        return 0.0 if doublings < 0 else min(FIRST_DELAY * 2.0**doublings, LONGEST_DELAY)

    @property
    def looping(self) -> bool:
        return self.fruitless >= FRUITLESS_DEATHS
