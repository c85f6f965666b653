"""When a child counts as hung, and what follows its death. Pure: time comes in as ticks."""

from dataclasses import dataclass

SILENT_TICKS = 3
BUSY_SECONDS = 120.0  # How long a child may be silent while it is visibly running.
STEADY_SECONDS = 30.0  # Staying up this long counts as useful work, even with nothing to do.
CRASH_LOOP_DEATHS = 8
FIRST_DELAY = 0.1
LONGEST_DELAY = 30.0


@dataclass
class HangDetector:
    """Counts the watcher's own ticks, so a sleeping laptop or a starved supervisor gets no child killed."""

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
    in_a_row: int = 0  # Since the last useful work.

    def worked(self) -> None:
        self.in_a_row = 0

    def died(self) -> float:
        """The seconds to wait before the restart."""
        self.total += 1
        self.in_a_row += 1
        if self.in_a_row == 1:
            return 0.0
        doublings = min(self.in_a_row - 2, 16)  # Bounded, since the power would overflow.
        return min(FIRST_DELAY * 2.0**doublings, LONGEST_DELAY)

    @property
    def looping(self) -> bool:
        return self.in_a_row >= CRASH_LOOP_DEATHS
