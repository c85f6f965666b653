"""A runner as the scheduler knows it: its sequences, its RAM tier, and its account in the ledger."""

from collections import deque
from dataclasses import dataclass

from lungfish.cache.index import Tier
from lungfish.memory.capacity import step_peak
from lungfish.memory.chunks import ChunkPredictor
from lungfish.memory.ledger import Ledger, Urgency, Usage
from lungfish.messages.entry import Entry
from lungfish.messages.runner import Command, Drop, Halt, Hello, Plan
from lungfish.scheduling.disk import Shelf
from lungfish.scheduling.pace import MAX_CHUNK, Pace
from lungfish.scheduling.sequence import Sequence
from lungfish.scheduling.world import World


@dataclass
class Load:
    entry: Entry
    overtaken: bool = False  # By an order to free the same entry, which the runner may obey before or after it.


class Replica:
    def __init__(
        self, world: World, index: int, hello: Hello, ledger: Ledger, shelf: Shelf | None, pace: Pace, caching: bool
    ) -> None:
        self.world = world
        self.index = index
        self.hello = hello
        self.footprint = hello.footprint
        self.ledger = ledger
        self.shelf = shelf
        self.pace = pace
        self.caching = caching and hello.reuse != "never"
        self.reading = hello.reading
        self.predictor = ChunkPredictor(hello.footprint)
        self.sequences: dict[int, Sequence] = {}
        self.plan = Plan(number=0, leases=())
        self.chunk_room = 0  # What the planned chunk needs beyond the smallest.
        self.oldest_first = True  # Whose turn it is to prefill: the oldest prompt's, or the shortest's.

        self.ram = Tier(hello.footprint.entry)
        self.pinned: set[str] = set()  # What the first request in line is about to start from.
        self.unsaved: dict[str, Entry] = {}  # In the order of writing, so that a chain has no holes.
        self.saving: dict[str, Entry] = {}
        self.loading: dict[str, Load] = {}
        self.from_disk: set[str] = set()  # Loaded, and not yet counted as a hit.
        self.to_warm: deque[Entry] = deque()
        self.disk_heard = world.now  # Or when the wait for it began.
        self.load_began = world.now  # Reads overlap, so each is timed from the one before it.
        self.stepped_at = world.now

    def send(self, command: Command) -> None:
        self.world.to_runner(self.index, command)

    @property
    def resident(self) -> int:
        return self.reading.resident

    @property
    def weights(self) -> int:
        """All that it holds when idle."""
        return self.footprint.weights + self.reading.unplanned

    @property
    def anywhere(self) -> bool:
        return self.hello.reuse == "anywhere"

    @property
    def tiers(self) -> list[Tier]:
        return [self.ram, self.shelf.tier] if self.shelf else [self.ram]

    @property
    def computing(self) -> bool:
        return any(each.active and each.computed < each.leased for each in self.sequences.values())

    @property
    def planned_chunk(self) -> int:
        return max((lease.chunk for lease in self.plan.leases), default=MAX_CHUNK)

    def halt_ended(self) -> None:
        for sequence in self.sequences.values():
            if sequence.request.ended:
                self.halt(sequence)

    def halt(self, sequence: Sequence) -> None:
        if not sequence.halting:
            sequence.halting = True
            self.send(Halt(attempt=sequence.attempt))

    def step_peak(self, chunk: int = 0, context: int = 0, joining: int = 0) -> int:
        """The transient peak of a step, with one more sequence of `joining` tokens if that is not 0."""
        lengths = [sequence.reserved for sequence in self.sequences.values()] + [joining] * (joining > 0)
        if not lengths:
            return 0
        return step_peak(self.footprint, len(lengths), max(lengths), self.predictor.peak(chunk, context))

    @property
    def transient(self) -> int:
        return self.step_peak() + self.chunk_room

    def usage(self) -> Usage:
        live = sum(self.footprint.state(each.reserved) + sum(each.granted.values()) for each in self.sequences.values())
        arriving = sum(self.load_size(load.entry) for load in self.loading.values())
        leaving = sum(map(self.footprint.in_flight, self.saving.values()))
        return Usage(self.weights, live, self.ram.bytes, self.transient + arriving + leaving)

    def load_size(self, entry: Entry) -> int:
        return self.footprint.entry(entry) + self.footprint.in_flight(entry)

    def _spared(self, urgency: Urgency) -> set[str]:
        return set() if urgency is Urgency.FORCED else {*self.pinned, *self.unsaved, *self.saving}

    def evictable(self, urgency: Urgency) -> int:
        spared = (entry for key in self._spared(urgency) if (entry := self.ram.get(key)))
        return self.ram.bytes - sum(map(self.footprint.entry, spared))

    def evict(self, size: int, urgency: Urgency) -> None:
        spared = self._spared(urgency)
        victims = []
        for entry in self.ram:
            if size <= 0:
                break
            if entry.key not in spared:
                victims.append(entry)
                size -= self.footprint.entry(entry)
        self.drop(victims)

    def drop(self, entries: list[Entry]) -> None:
        for entry in entries:
            self.forget(entry.key)
        if entries:
            self.send(Drop(keys=tuple(entry.key for entry in entries)))

    def forget(self, key: str) -> None:
        """Takes an entry out of the index. The caller has the runner free it, or move it into a sequence."""
        self.ram.remove(key)
        self.from_disk.discard(key)
        if key in self.loading:
            self.loading[key].overtaken = True

    def holder(self, entry: Entry) -> Sequence | None:
        return next((sequence for sequence in self.sequences.values() if sequence.holds(entry)), None)
