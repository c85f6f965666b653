"""What the loop needs of a pooling model's network, be it an encoder or a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from mlx import nn
from numpy.typing import NDArray

from lungfish.engine.pooling.reduction import Floats, Reduction
from lungfish.engine.state import State
from lungfish.messages.footprint import Footprint
from lungfish.messages.status import Steps


@dataclass(eq=False)
class Input:
    """One text's tokens, from the start of its job until its result is known."""

    tokens: NDArray[np.uint32]
    second_segment: int
    reduction: Reduction
    computed: int = 0
    state: State | None = None  # A decoder's, between two chunks.

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    def advance(self, tokens: int, rows: Floats, state: State | None = None) -> None:
        self.reduction.add(rows)
        self.computed += tokens
        self.state = state if self.remaining else None
        if state and not self.remaining:
            state.free()


class Piece(NamedTuple):
    """An input's next tokens."""

    input: Input
    length: int


class Shape(NamedTuple):
    """Of a batch."""

    rows: int = 0
    tokens: int = 0
    longest: int = 0  # Of its inputs, in full.

    def plus(self, piece: Piece) -> "Shape":
        return Shape(self.rows + 1, self.tokens + piece.length, max(self.longest, len(piece.input.tokens)))


class Network(ABC):
    model: nn.Module
    setup: str
    steps: Steps
    vocabulary: int
    footprint: Footprint
    divisible: bool  # Whether an input can be computed in chunks.

    @abstractmethod
    def peak(self, shape: Shape) -> int:
        """The bytes that a batch holds while it runs."""

    def wasteful(self, shape: Shape) -> bool:
        """Whether its inputs would be quicker in two batches."""
        return False

    @abstractmethod
    def run(self, pieces: Sequence[Piece]) -> None:
        """Advances each piece's input."""
