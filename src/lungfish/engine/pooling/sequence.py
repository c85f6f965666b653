"""One attempt at a pooling job, as a runner holds it."""

from collections import deque
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from lungfish.engine.pooling.network import Input
from lungfish.engine.pooling.reduction import Reduction
from lungfish.messages.runner import Advance, Lease, Start
from lungfish.models.recipe import Recipe


class Sequence:
    """Its inputs are computed in order, so `computed` counts the leading tokens of its prompt."""

    def __init__(self, start: Start, recipe: Recipe, vocabulary: int) -> None:
        inputs, tokens = start.job.inputs, np.frombuffer(start.job.prompt, np.uint32)
        if not inputs:
            raise ValueError(f"{start.job.model} is not a chat model.")
        # MLX does not check an index, and would read outside the embeddings.
        if (largest := tokens.max()) >= vocabulary:
            raise ValueError(f"An input holds token {largest}, and the model has only {vocabulary} tokens.")
        self.attempt = start.attempt
        self.job = start.job
        self.lease = Lease(attempt=start.attempt, until=0, chunk=0)
        self.halted = False
        self._dimensions = inputs.dimensions
        places = zip(accumulate(inputs.lengths), inputs.lengths, inputs.second_segments, strict=True)
        self._pending = deque(
            Input(tokens[end - size : end], second, Reduction(recipe)) for end, size, second in places
        )
        self._finished = 0  # Tokens.
        self._results = bytearray()

    @property
    def computed(self) -> int:
        return self._finished + (self._pending[0].computed if self._pending else 0)

    @property
    def complete(self) -> bool:
        return not self._pending

    @property
    def ready(self) -> bool:
        return not (self.halted or self.complete) and self.computed < self.lease.until

    def leased(self) -> Iterator[Input]:
        """The inputs whose next token is within its lease. They may end past it, since none leaves any state."""
        position = self.computed
        for pending in self._pending if self.ready else ():
            if position >= self.lease.until:
                return
            yield pending
            position += pending.remaining

    def renew(self, lease: Lease) -> None:
        self.lease = lease

    def halt(self) -> None:
        self.halted = True

    def commit(self) -> Advance:
        """Ends a step. The last advance carries the results. Raises ValueError if one is not a number."""
        while self._pending and not self._pending[0].remaining:
            finished = self._pending.popleft()
            if not np.isfinite(result := finished.reduction.result(self._dimensions)).all():
                raise ValueError(f"{self.job.model} gave a result that is not a number. Its weights may be damaged.")
            self._results += result.astype("<f4").tobytes()
            self._finished += len(finished.tokens)
        results = bytes(self._results) if self.complete else b""
        return Advance(attempt=self.attempt, computed=self.computed, results=results)
