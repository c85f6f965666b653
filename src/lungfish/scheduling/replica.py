"""A runner as the scheduler knows it: its sequences, their leases, and its account in the ledger."""

from bisect import bisect_right
from functools import partial

from lungfish.cache.index import end_of
from lungfish.memory.capacity import MODEST_REPLY, step_peak
from lungfish.memory.chunks import MAX_CHUNK, MIN_CHUNK, ChunkPredictor
from lungfish.memory.ledger import Ledger, Urgency, Usage
from lungfish.messages.entry import whole_blocks
from lungfish.messages.runner import Chunk, Command, DropShared, Halt, Hello, Plan, Reading, Start, Stepped, Sync
from lungfish.scheduling.disk import DiskTier
from lungfish.scheduling.prefix_cache import PrefixCache
from lungfish.scheduling.rates import Rates
from lungfish.scheduling.requests import Request, Requests, Wait
from lungfish.scheduling.sequence import Sequence
from lungfish.scheduling.world import World

# A runner moves entries only between steps, so the delay of a longer one is not the disk's.
_LONG_STEP_SECONDS = 5.0


class Replica:
    def __init__(
        self,
        world: World,
        index: int,
        hello: Hello,
        requests: Requests,
        ledger: Ledger,
        disk: DiskTier | None,
        rates: Rates,
        caching: bool,
    ) -> None:
        self.index = index
        self.hello = hello
        self.footprint = hello.footprint
        self.ledger = ledger
        self.sequences: dict[int, Sequence] = {}  # By attempt.
        self.cache = PrefixCache(world, index, hello, self.sequences, ledger, disk, rates, caching)
        self._world = world
        self._requests = requests
        self._rates = rates
        self._reading = hello.reading
        self._shared = hello.shared
        self._predictor = ChunkPredictor(hello.footprint)
        self._plan = Plan(leases=())
        self._chunk_room = 0  # What the planned chunk needs beyond the smallest.
        self._oldest_first = True  # The oldest prompt and the shortest take turns, so neither waits for the other.
        self._stepped_at = world.now
        rates.recall(world.recall_rate(hello.setup))

    # Its account

    @property
    def resident(self) -> int:
        return self._reading.resident

    @property
    def weights(self) -> int:
        """What it holds when idle, and cannot give up."""
        return self.footprint.weights + self._reading.unplanned

    @property
    def held(self) -> int:
        return self.footprint.shared(self._shared) + self._live + self.cache.bytes + self._step_room

    def usage(self) -> Usage:
        transient = self._step_room + self.cache.transit_bytes
        return Usage(self.weights + self.footprint.shared(self._shared), self._live, self.cache.bytes, transient)

    @property
    def _live(self) -> int:
        return sum(sequence.bytes for sequence in self.sequences.values())

    @property
    def _step_room(self) -> int:
        return self._step_peak() + self._chunk_room

    def drop_shared(self) -> bool:
        """Frees the grammars' tables and the tower, unless a sequence needs them. Tells whether that was any memory."""
        idle = self._shared.difference(*(each.request.job.shared(each.computed) for each in self.sequences.values()))
        if not self.footprint.shared(idle):
            return False
        self._shared -= idle
        self._send(DropShared(names=idle))
        return True

    def evictable(self, urgency: Urgency) -> int:
        return self.cache.evictable(urgency)

    def evict(self, size: int, urgency: Urgency) -> None:
        self.cache.evict(size, urgency)

    def read(self, reading: Reading) -> None:
        self._reading = reading
        self.ledger.read(reading)

    def sync(self) -> None:
        """Asks for `Freed`, if it has been told to give memory up."""
        if self.ledger.expect_freed(self.index):
            self._send(Sync())

    def _step_peak(self, chunk_peak: int = 0) -> int:
        return self._peak_of([sequence.reserved for sequence in self.sequences.values()], chunk_peak)

    def _peak_of(self, lengths: list[int], chunk_peak: int = 0) -> int:
        if not lengths:
            return 0
        return step_peak(self.footprint, len(lengths), max(lengths), chunk_peak)

    def _cost_to_start(self, request: Request, reserved: int) -> int:
        return self._cost(reserved) + self.footprint.to_start(request.job, request.matched, self._shared)

    def _cost(self, reserved: int, growing: Sequence | None = None) -> int:
        """The extra bytes to reserve that many tokens for a sequence, which is new unless it is `growing`."""
        others = [sequence.reserved for sequence in self.sequences.values() if sequence is not growing]
        state = self.footprint.state(reserved) - (self.footprint.state(growing.reserved) if growing else 0)
        return state + self._peak_of([*others, reserved]) - self._step_peak()

    # A sequence's life

    def start(self, request: Request, attempt: int) -> Wait | None:
        """Starts a request from as much cached state as can be had, or says what it waits for."""
        if isinstance(entries := self.cache.match(request.chain), Wait):
            return entries
        request.expect_cached(end_of(entries))
        if reserved := self._reservation(request):
            if isinstance(entries := self.cache.fetch(request, entries), Wait):
                return entries
            if end_of(entries) < request.matched:  # It may now have an image to compute.
                request.expect_cached(end_of(entries))
                reserved = self._reservation(request)
        if not reserved:
            # Entries on their way in hold more memory than they will once they have arrived.
            return Wait.CACHE if self.cache.loading else Wait.MEMORY
        if isinstance(hit := self.cache.claim(request, entries, self._cost_to_start(request, reserved)), Wait):
            return hit
        computed, keys = end_of(hit.entries), tuple(entry.key for entry in hit.entries)
        wanted, periodic = self.cache.checkpoints_for(request), self.cache.needs_checkpoints
        self.sequences[attempt] = Sequence(request, attempt, self.footprint, computed, reserved, wanted, periodic)
        job = request.job.after(computed)
        self._shared |= job.shared(computed)
        self._send(
            Start(attempt=attempt, job=job, reply=request.reply, restore=keys, take=hit.moved, reserved=reserved)
        )
        self._requests.started(request, computed, hit.from_disk)
        return None

    def _reservation(self, request: Request) -> int | None:
        """The prompt and a modest reply, if that fits with the caches emptied. Alone, a request may do with less."""
        modest = min(request.last_position, whole_blocks(request.known + MODEST_REPLY))
        room, cost = self.ledger.obtainable(Urgency.FORCED), partial(self._cost_to_start, request)
        if cost(modest) <= room:
            return modest
        if self.ledger.usage().live:
            return None
        shorter = range(request.known, modest)
        return max(shorter[: bisect_right(shorter, room, key=cost)], default=None)

    def stepped(self, step: Stepped) -> bool:
        """Tells whether the step calls for a decision. Most steps of decoding do not."""
        self._stepped_at = self._world.now
        if step.chunk:
            self._learn_from(step.chunk)
        due = step.chunk is not None
        for advance in step.advances:
            if sequence := self.sequences.get(advance.attempt):
                request = sequence.request
                due |= request.retries.alone  # Progress lets others run beside it again.
                self._requests.advance(request, sequence.computed, advance)
                if sequence.advance(advance.computed):
                    self.cache.follow(sequence)
                    due = True
                due |= request.ended or sequence.needs_growth
        return due

    def _learn_from(self, chunk: Chunk) -> None:
        self._predictor.observe(chunk)
        if self._rates.prefilled(chunk):
            self._world.remember_rate(self.hello.setup, self._rates.prefill)
        self._oldest_first = not self._oldest_first

    def tidy(self) -> None:
        """Halts the sequences whose requests have ended, and stops waiting for a disk that hangs."""
        computing = any(each.active and each.computed < each.leased for each in self.sequences.values())
        self.cache.expire(runner_is_slow=computing and self._world.now - self._stepped_at > _LONG_STEP_SECONDS)
        for sequence in self.sequences.values():
            if sequence.request.ended:
                self.halt(sequence)

    def halt(self, sequence: Sequence) -> None:
        if not sequence.halting:
            sequence.halt()
            self._send(Halt(attempt=sequence.attempt))

    def halted(self, attempt: int, computed: int) -> None:
        if sequence := self.sequences.pop(attempt, None):
            sequence.advance(computed)
            self.cache.release(sequence)
            self._requests.preempted(sequence.request)

    def lose(self, attempt: int, short_of_memory: bool) -> Request | None:
        """Forgets a sequence whose state is gone, and gives its request."""
        if not (sequence := self.sequences.pop(attempt, None)):
            return None
        if short_of_memory:
            # A plan that only decodes has the smallest chunk, which says nothing of what would fit.
            planned = [lease.chunk for lease in self._plan.leases if sequence.prefilling]
            sequence.request.shrink_chunks(max(planned, default=MAX_CHUNK))
        return sequence.request

    # Leases

    def grow(self, sequence: Sequence) -> bool:
        """Reserves one more block, at the cost of any cached entry."""
        if fits := self.ledger.make_room(self._cost(sequence.next_reservation, sequence), Urgency.FORCED):
            sequence.grow()
        return fits

    def give_up_chunk(self) -> bool:
        """Returns the next chunk's memory to the ledger, until `renew`. Tells whether there was any."""
        had, self._chunk_room = self._chunk_room, 0
        return had > 0

    def renew(self) -> None:
        """Plans how far each sequence may go and in what chunks, and reserves the memory for that."""
        self.give_up_chunk()  # Checkpoints come first.
        active = sorted(
            (each for each in self.sequences.values() if each.active), key=lambda each: each.request.arrival
        )
        prefilling = [each for each in active if each.prefilling]
        decoding = [each for each in active if not each.prefilling]
        if not self._oldest_first:
            prefilling.sort(key=lambda each: each.remaining)

        # A query for a pooling model waits for the chunk under way, as a stream does, and may come at any time.
        wanted = self._wanted_chunk(prefilling, beside_streams=bool(decoding or self.footprint.inputs))
        for sequence in active:
            sequence.reserve_checkpoints(wanted, self.ledger)
        chunk = self._fit_chunk(prefilling, wanted)

        if self.ledger.is_freed(runner=self.index):
            leases = tuple(sequence.lease(chunk) for sequence in (*prefilling, *decoding))
        else:
            # Another runner still holds this plan's memory. Meanwhile the last stands, with no larger chunk.
            leases = tuple(each.model_copy(update={"chunk": min(each.chunk, chunk)}) for each in self._plan.leases)
        slack = self.ledger.slack
        if leases != self._plan.leases or slack < self._plan.slack // 2:
            self._plan = Plan(leases=leases, slack=slack)
            self._send(self._plan)

    def _wanted_chunk(self, prefilling: list[Sequence], beside_streams: bool) -> int:
        """The prompts share one size, so it goes by the one whose chunks take longest."""
        if not prefilling:
            return MIN_CHUNK
        timely = self._rates.chunk(max(each.context for each in prefilling), beside_streams)
        return min(timely, *(each.request.chunk_limit for each in prefilling))

    def _fit_chunk(self, prefilling: list[Sequence], chunk: int) -> int:
        """Evicts before it shrinks the chunk. The smallest always fits: a sequence starts with the room for it."""
        remaining = sum(each.remaining for each in prefilling)
        while prefilling and chunk > MIN_CHUNK:
            context = max(min(each.horizon(chunk), each.request.known) for each in prefilling)
            peak = self._predictor.peak(min(chunk, remaining), context, len(prefilling))
            room = self._step_peak(peak) - self._step_peak()
            if self.ledger.make_room(room, Urgency.POLITE):
                self._chunk_room = room
                # The room covers only the tokens that are left, so the lease allows no more.
                return min(chunk, max(remaining, MIN_CHUNK))
            chunk //= 2
        return MIN_CHUNK

    def _send(self, command: Command) -> None:
        self.ledger.charge(self.index)
        self._world.to_runner(self.index, command)
