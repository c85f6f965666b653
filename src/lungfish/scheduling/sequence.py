"""One attempt at a request, on one runner."""

from bisect import bisect_left
from dataclasses import dataclass, field

from lungfish.cache.chain import Chain
from lungfish.messages.entry import BLOCK, Entry
from lungfish.scheduling.checkpoints import INTERVAL
from lungfish.scheduling.request import Request
from lungfish.tokens import TOKEN_BYTES


@dataclass(eq=False)
class Sequence:
    """The first `computed` of its request's known tokens have state."""

    request: Request
    attempt: int
    computed: int
    reserved: int  # The ledger holds the state of this many tokens.
    marks: set[int]  # Positions worth a checkpoint.
    interval: bool  # Whether every INTERVAL is one too.
    cached: int = field(init=False)
    leased: int = field(init=False)  # The furthest that any plan has let it go.
    granted: dict[int, int] = field(default_factory=dict)  # Checkpoints to come, and the bytes held for each.
    saved: int = 0  # This many leading blocks are on disk.
    halting: bool = False

    def __post_init__(self) -> None:
        self.leased = self.computed
        self.cached = min(self.computed, self.request.prompt_length)

    @property
    def chain(self) -> Chain:
        return self.request.chain

    @property
    def prefilling(self) -> bool:
        return self.request.known - self.computed > 1

    @property
    def active(self) -> bool:
        return not self.halting and not self.request.paused

    @property
    def blocks(self) -> list[Entry]:
        return self.chain.blocks[: self.computed // BLOCK]

    def holds(self, entry: Entry) -> bool:
        return (
            entry.end <= self.computed
            and entry.kind == "block"
            and self.chain.blocks[entry.start // BLOCK].key == entry.key
        )

    def marks_within(self, start: int, end: int) -> list[int]:
        """Positions worth a checkpoint, after `start` and up to `end`."""
        regular = range(start - start % INTERVAL + INTERVAL, end + 1, INTERVAL) if self.interval else ()
        return sorted({*regular, *(mark for mark in self.marks if start < mark <= end)})

    def shared_with(self, other: Chain) -> int:
        """How many leading tokens two chains have in common."""
        own = self.chain
        depths = range(min(len(own.blocks), len(other.blocks)))
        start = BLOCK * bisect_left(depths, True, key=lambda depth: own.blocks[depth].key != other.blocks[depth].key)

        def differ(last: int) -> bool:
            span = slice(start * TOKEN_BYTES, (last + 1) * TOKEN_BYTES)
            return own.tokens[span] != other.tokens[span]

        return start + bisect_left(range(start, min(len(own), len(other), start + BLOCK)), True, key=differ)
