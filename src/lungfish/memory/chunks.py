"""How much a chunk of prefill will need, learnt from the chunks before it."""

from math import ceil

from lungfish.messages.footprint import Footprint
from lungfish.messages.runner import Chunk

MIN_CHUNK = 32  # Also the most tokens in a step that checks drafts, which takes such a chunk's place in the ledger.
MAX_CHUNK = 2048
MOST_DEPTH = 7  # Of a drafter's passes in one round.
SAFETY = 1.05  # On every measured peak, at warm-up and after.

_NEWEST_WEIGHT = 0.25


class ChunkPredictor:
    """Predicts the largest of the static estimate, the last measurement and their moving average.

    A measurement is kept as a multiple of its own static estimate, so it carries over to other sizes and contexts.
    """

    def __init__(self, footprint: Footprint) -> None:
        self._footprint = footprint
        self._last = 0.0
        self._average = 0.0

    def observe(self, chunk: Chunk) -> None:
        static = self._footprint.prefill(chunk.tokens, chunk.context, chunk.prompts)
        # A short tail is mostly fixed costs, which would be mistaken for a cost of each token.
        if chunk.tokens < MIN_CHUNK or not static or not chunk.peak:
            return
        self._last = chunk.peak / static
        average = self._average or self._last
        self._average = average + _NEWEST_WEIGHT * (self._last - average)

    def peak(self, tokens: int, context: int, prompts: int = 1) -> int:
        learnt = SAFETY * max(self._last, self._average)
        return ceil(self._footprint.prefill(tokens, context, prompts) * max(1.0, learnt))
