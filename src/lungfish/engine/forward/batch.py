"""What goes into a forward pass, and what comes out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Protocol, Self

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from lungfish.engine.arrays import joined
from lungfish.engine.state import State
from lungfish.messages.job import Sampling
from lungfish.messages.status import Steps

# Called after each layer with its number, the index of the first token, and its output. Gives the next layer's input.
Tap = Callable[[int, int, mx.array], mx.array]
# Given how many of each row's tokens were right, leaves recurrent state as it was after those. It reads no weights.
Replay = Callable[[Sequence[int]], None]


@dataclass(frozen=True, slots=True)
class Row:
    """One sequence's next tokens."""

    state: State
    length: int
    wants_logits: bool = True  # For each of them.
    shift: int = 0  # From a token's index to its position, which images before it may have moved.
    grid: NDArray[np.int32] | None = None  # For an image's tokens instead: their positions in time, rows and columns.
    mutual: bool = False  # Whether its tokens also see the later ones, in layers with a window.


@dataclass(frozen=True)
class Batch:
    inputs: mx.array  # One row after another: ids, or embeddings of shape (tokens, width).
    rows: Sequence[Row]
    drafted: bool = False  # Whether a row's last tokens may be taken back. Such a batch has at most MIN_CHUNK tokens.
    last_only: bool = False  # Whether a row that wants logits gets only those of its last token.
    state_only: bool = False  # Whether neither logits nor hidden states will be used.
    hidden: mx.array | None = None  # For an MTP head: the state of the token before each id.

    def __post_init__(self) -> None:
        lengths = [row.length for row in self.rows]
        if min(lengths) < 1 or sum(lengths) != len(self.inputs):
            raise ValueError(f"{len(self.inputs)} inputs do not make rows of {lengths} tokens.")
        if len(self.rows) > 1 and any(row.mutual for row in self.rows):
            raise ValueError("A row whose tokens see each other needs a batch of its own.")

    @classmethod
    def of(cls, tokens: Sequence[tuple[State, Sequence[int]]], wants_logits: bool = True) -> Self:
        ids = mx.array([token for _, own in tokens for token in own], mx.uint32)
        return cls(ids, [Row(state, len(own), wants_logits) for state, own in tokens])

    def spans(self) -> Iterator[tuple[Row, slice]]:
        """Each row, with its place among the batch's tokens."""
        for row, end in zip(self.rows, accumulate(row.length for row in self.rows), strict=True):
            yield row, slice(end - row.length, end)

    def asked(self, tokens: mx.array) -> mx.array | None:
        """Of an array with a row for each token, the rows of those that get logits."""
        spans = [slice(at.stop - 1, at.stop) if self.last_only else at for row, at in self.spans() if row.wants_logits]
        if sum(at.stop - at.start for at in spans) == len(tokens):
            return tokens
        return mx.contiguous(joined([tokens[at] for at in spans])) if spans else None


@dataclass(frozen=True)
class Output:
    """Its arrays may be lazy."""

    logits: mx.array | None  # For the tokens of the rows that want them.
    hidden: mx.array | None  # For every token, after the final norm. Not all of mlx-lm's models give them out.
    state: list[mx.array]  # Evaluate these too, on every step: an array left lazy keeps its whole history alive.
    replay: Replay = lambda kept: None  # After a drafted step, call it before the next step and before any commit.


@dataclass(frozen=True)
class Checked:
    """A step of the model that the device may not have finished. Each array has a row for each of its tokens."""

    inputs: mx.array
    drawn: mx.array
    hidden: mx.array | None


class Drafting(Protocol):
    def __call__(
        self, checked: Checked, rows: Sequence[Row], samplings: Sequence[Sampling], positions: Sequence[int], depth: int
    ) -> mx.array:
        """The inputs of the model's next step: each row's last right token, and `depth` drafts. Evaluate them at once.

        `rows` are the drafter's, for the tokens that were drawn, and their KV must have room for `depth` more. It
        commits none of them. A row's position is that of its first draft, if only its first token is right.
        """


class Forward(ABC):
    steps: Steps
    ragged = False  # Whether rows of unequal lengths share a pass over the weights.
    in_place = False  # Whether it writes to `State.buffers`, unseen by MLX.
    replays = False  # Whether `Output.replay` serves the model's recurrent layers.
    moved_per_sequence = 0  # The bytes that it may hold twice between two steps, as it rearranges their state.
    draft_scores_per_pair = 0  # The bytes that only a few tokens hold for each query and key, which no chunk shows.
    most_absorbed: int | None = None  # The longest chunk for which latent attention does not expand its context.

    def __call__(self, batch: Batch, tap: Tap | None = None) -> Output:
        """Begins a step in each row's state, which the caller commits."""
        for row in batch.rows:
            row.state.begin(row.length, batch.drafted, self.replays)
        return self.compute(batch, tap)

    @abstractmethod
    def compute(self, batch: Batch, tap: Tap | None) -> Output: ...

    def expect(self, ids: mx.array) -> None:  # noqa: B027
        """These may be the next step's inputs, so what launching it takes can start now."""

    @cached_property
    def drafting(self) -> Drafting | None:
        """As a drafter, its way to draft before the host knows which tokens of a step were right."""
        return None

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
