"""What goes into a forward pass, and what comes out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from lungfish.engine.state import State
from lungfish.messages.status import Steps

# Called after each layer with its number, the index of the first token, and its output. Gives the next layer's input.
Tap = Callable[[int, int, mx.array], mx.array]


@dataclass(frozen=True, slots=True)
class Row:
    """One sequence's next tokens."""

    state: State
    length: int
    wants_logits: bool = True  # For each of them.
    drafted: bool = False  # Whether only the first few may be committed.
    shift: int = 0  # From a token's index to its position, which images before it may have moved.
    grid: NDArray[np.int32] | None = None  # For an image's tokens instead: their positions in time, rows and columns.
    mutual: bool = False  # Whether its tokens also see the later ones, in layers with a window.


@dataclass(frozen=True)
class Batch:
    inputs: mx.array  # One row after another: ids, or embeddings of shape (tokens, width).
    rows: Sequence[Row]

    def __post_init__(self) -> None:
        lengths = [row.length for row in self.rows]
        if min(lengths) < 1 or sum(lengths) != len(self.inputs):
            raise ValueError(f"{len(self.inputs)} inputs do not make rows of {lengths} tokens.")

    @classmethod
    def of(cls, tokens: Sequence[tuple[State, Sequence[int]]], wants_logits: bool = True) -> Self:
        ids = mx.array([token for _, own in tokens for token in own], mx.uint32)
        return cls(ids, [Row(state, len(own), wants_logits) for state, own in tokens])

    def spans(self) -> Iterator[tuple[Row, slice]]:
        """Each row, with its place among the batch's tokens."""
        for row, end in zip(self.rows, accumulate(row.length for row in self.rows), strict=True):
            yield row, slice(end - row.length, end)


@dataclass(frozen=True)
class Output:
    """Its arrays may be lazy."""

    logits: mx.array | None  # For the tokens of the rows that want them.
    hidden: mx.array | None  # For every token, after the final norm. mlx-lm's models do not give them out.
    state: list[mx.array]  # Evaluate these too, on every step: an array left lazy keeps its whole history alive.


class Forward(ABC):
    steps: Steps
    ragged = False  # Whether rows of unequal lengths share a pass over the weights.
    in_place = False  # Whether it writes to `State.buffers`, unseen by MLX.
    moved_per_sequence = 0  # The bytes that it may hold twice between two steps, as it rearranges their state.

    def __call__(self, batch: Batch, tap: Tap | None = None) -> Output:
        """Begins a step in each row's state, which the caller commits."""
        for row in batch.rows:
            row.state.begin(row.length, row.drafted)
        return self.compute(batch, tap)

    @abstractmethod
    def compute(self, batch: Batch, tap: Tap | None) -> Output: ...

    def separate(self) -> None:  # noqa: B027
        """Call it when the batch changes, so that no sequence holds on to another's memory."""


def positions_of(rows: Sequence[Row]) -> NDArray[np.int32]:
    """Each token's three positions for RoPE. Kernels take them separately from the token's place in the KV."""
    positions = np.empty((sum(row.length for row in rows), 3), np.int32)
    for row, end in zip(rows, accumulate(row.length for row in rows), strict=True):
        start = row.state.computed + row.shift
        positions[end - row.length : end] = (
            np.arange(start, start + row.length)[:, None] if row.grid is None else row.grid
        )
    return positions
