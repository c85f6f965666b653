"""One attempt at a request, on one runner."""

from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate

from lungfish.cache.chain import Chain
from lungfish.memory.ledger import Ledger, Urgency
from lungfish.messages.entry import BLOCK, Entry, whole_blocks
from lungfish.messages.footprint import Footprint
from lungfish.messages.runner import Lease
from lungfish.scheduling.checkpoints import INTERVAL
from lungfish.scheduling.requests import Request
from lungfish.tokens import TOKEN_BYTES

_RENEW_WITHIN = 64  # Tokens. A lease is renewed this long before it runs out, so decoding never waits.
_CHUNKS_AHEAD = 2


@dataclass(eq=False)
class Sequence:
    """The first `computed` of its request's known tokens have state."""

    request: Request
    attempt: int
    footprint: Footprint
    computed: int
    reserved: int  # The ledger holds the state of this many tokens.
    _wanted: set[int]  # Positions worth a checkpoint.
    _periodic: bool  # Its state cannot be cut back, so every INTERVAL is one too, and each needs a snapshot.
    _checkpoints: dict[int, int] = field(default_factory=dict)  # Those to come, and the bytes reserved for each.
    leased: int = field(init=False)  # The furthest that any plan has let it go.
    halting: bool = False

    def __post_init__(self) -> None:
        self.leased = self.computed
        self._extras = self.footprint.extras(self.request.job, self.computed)

    @property
    def chain(self) -> Chain:
        return self.request.chain

    @property
    def remaining(self) -> int:
        return self.request.known - self.computed

    @property
    def context(self) -> int:
        """The tokens that its next one attends to. Each of a pooling job's inputs starts from none."""
        inputs = self.request.job.inputs
        starts = accumulate(inputs.lengths, initial=0) if inputs else (0,)
        return self.computed - max(start for start in starts if start <= self.computed)

    @property
    def prefilling(self) -> bool:
        return self.remaining > 1 or self.request.job.inputs is not None

    @property
    def scoring(self) -> bool:
        return self.prefilling and self.request.scoring

    @property
    def active(self) -> bool:
        return not self.halting and not self.request.paused

    @property
    def bytes(self) -> int:
        seeing = self.footprint.seeing(self.request.job.images, self.computed)
        return self.footprint.state(self.reserved) + self._extras + seeing + sum(self._checkpoints.values())

    @property
    def next_reservation(self) -> int:
        return min(self.request.last_position, whole_blocks(self.reserved + 1))

    @property
    def needs_growth(self) -> bool:
        return self.active and self.reserved - self.computed < _RENEW_WITHIN and self.reserved < self.next_reservation

    def grow(self) -> None:
        self.reserved = self.next_reservation

    def halt(self) -> None:
        self.halting = True

    def advance(self, computed: int) -> bool:
        """Tells whether it has passed a block boundary or a checkpoint."""
        before, self.computed = self.computed, computed
        return before // BLOCK != computed // BLOCK or any(position <= computed for position in self._checkpoints)

    def horizon(self, chunk: int) -> int:
        """How far its next lease goes."""
        ahead = self._next_stop(self.computed + _CHUNKS_AHEAD * chunk)
        return ahead if ahead < self.request.known else self.reserved

    def lease(self, chunk: int) -> Lease:
        until = self.horizon(chunk)
        self.leased = max(self.leased, until)
        snapshots = tuple(sorted(self._checkpoints)) if self._periodic else ()
        return Lease(attempt=self.attempt, until=until, reserved=self.reserved, chunk=chunk, snapshots=snapshots)

    def want_checkpoint(self, position: int) -> None:
        """It comes too late where a lease already reaches that far."""
        self._wanted.add(position)

    def reserve_checkpoints(self, chunk: int, ledger: Ledger) -> None:
        """For those within its next lease. Where there is no room for one, the sequence goes on without it."""
        for position in self._unleased_checkpoints(self.horizon(chunk)):
            size = self.footprint.entry(
                Entry(kind="checkpoint", key="", parent="", start=position - position % BLOCK, end=position)
            )
            if position not in self._checkpoints and ledger.make_room(size, Urgency.POLITE):
                self._checkpoints[position] = size

    def last_checkpoint(self, limit: int) -> int:
        """The furthest that it is going to take within `limit`, or 0."""
        return max((at for at in (*self._checkpoints, *self._unleased_checkpoints(limit)) if at <= limit), default=0)

    def pop_checkpoint(self) -> int | None:
        """The first checkpoint that it has passed, whose bytes it no longer holds."""
        if position := min((at for at in self._checkpoints if at <= self.computed), default=None):
            del self._checkpoints[position]
        return position

    def _unleased_checkpoints(self, end: int) -> list[int]:
        periodic = range((self.leased // INTERVAL + 1) * INTERVAL, end + 1, INTERVAL) if self._periodic else ()
        positions = {*periodic, *(position for position in self._wanted if self.leased < position <= end)}
        return sorted(position for position in positions if self._next_stop(position) == position)

    def _next_stop(self, position: int) -> int:
        """The first place from there on where a chunk can end."""
        return next((it.end for it in self.request.job.images if it.whole and it.start < position < it.end), position)

    @property
    def blocks(self) -> list[Entry]:
        return self.chain.blocks[: self.computed // BLOCK]

    def holds(self, entry: Entry) -> bool:
        return (
            entry.end <= self.computed
            and entry.kind == "block"
            and self.chain.blocks[entry.start // BLOCK].key == entry.key
        )

    def shared_with(self, other: Chain) -> int:
        """How many leading tokens two chains have in common."""
        own = self.chain
        depths = range(min(len(own.blocks), len(other.blocks)))
        start = BLOCK * bisect_left(depths, True, key=lambda depth: own.blocks[depth].key != other.blocks[depth].key)

        def differ(last: int) -> bool:
            span = slice(start * TOKEN_BYTES, (last + 1) * TOKEN_BYTES)
            return own.tokens[span] != other.tokens[span]

        return start + bisect_left(range(start, min(len(own), len(other), start + BLOCK)), True, key=differ)
