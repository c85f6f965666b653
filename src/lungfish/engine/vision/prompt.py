"""The images in one sequence's prompt: where its chunks must end, what goes into them, and at which positions."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from lungfish.engine.forward.batch import Batch, Row
from lungfish.engine.state import State
from lungfish.engine.vision.vision import Viewing, Vision
from lungfish.messages.job import Image


class _Run(NamedTuple):
    start: int
    end: int
    image: Image
    first_row: int  # Among its image's features.


class PromptImages:
    """A chunk is text alone, or a part of one run. `at` is always the sequence's `computed`."""

    def __init__(self, images: Sequence[Image], vision: Vision) -> None:
        self._vision = vision
        self._runs = [
            _Run(start, end, image, first_row)
            for image in images
            for (start, end), first_row in zip(
                image.runs, accumulate((end - start for start, end in image.runs), initial=0), strict=False
            )
        ]
        self._ends = [run.end for run in self._runs]
        # An image on a grid takes only as many positions as its longer side has tokens.
        saved = (max(run.image.grid) - (run.end - run.start) if run.image.grid else 0 for run in self._runs)
        self._shifts = list(accumulate(saved, initial=0))
        self._viewing: Viewing | None = None
        self._features: mx.array | None = None

    def shift(self, at: int) -> int:
        """What to add to the index of a token of text, for its position."""
        return self._shifts[bisect_right(self._ends, at)]

    def left(self, at: int) -> int:
        """The tokens to the end of the run that it is inside, if any."""
        return run.end - at if (run := self._next_run(at)) and run.start <= at else 0

    def inside(self, at: int) -> bool:
        return self.left(at) > 0

    def whole(self, at: int) -> bool:
        """Whether the next chunk must take all that is left of a run."""
        return (run := self._next_run(at)) is not None and run.start <= at and run.image.whole

    def room(self, at: int, limit: int) -> int:
        """The most tokens that the next chunk may have, if it must end within `limit`."""
        if run := self._next_run(at):
            limit = at if self.whole(at) and limit < run.end else min(limit, run.end if run.start <= at else run.start)
        return max(0, limit - at)

    def waiting(self, at: int) -> bool:
        """Whether the next chunk needs features that `view` has yet to finish."""
        return self._features is None and self.inside(at)

    def view(self, at: int) -> None:
        """Does the next part of the tower's work."""
        self._viewing = self._viewing or self._vision.view(self._runs[bisect_right(self._ends, at)].image)
        self._features = next(self._viewing)
        if self._features is not None:
            self._viewing = None

    def batch(self, state: State, length: int) -> Batch:
        """The next chunk, from inside a run."""
        at, number = state.computed, bisect_right(self._ends, state.computed)
        run, grid = self._runs[number], None
        if run.image.grid:
            rows, columns = np.divmod(np.arange(length) + at - run.start, run.image.grid[1])
            base = run.start + self._shifts[number]
            grid = (base + np.stack([np.zeros_like(rows), rows, columns], axis=1)).astype(np.int32)
        first = run.first_row + at - run.start
        assert self._features is not None
        features = self._features[first : first + length]
        if at + length == run.image.end:
            self.free()
        return Batch(features, [Row(state, length, wants_logits=False, grid=grid, mutual=run.image.whole)])

    def free(self) -> None:
        self._viewing = self._features = None

    def _next_run(self, at: int) -> _Run | None:
        number = bisect_right(self._ends, at)
        return self._runs[number] if number < len(self._runs) else None
