"""A step's launches as they are being listed, and the scratch that they take."""

import mlx.core as mx

from lungfish.engine.architecture.layers import Decoder
from lungfish.engine.backends.arena import Arena
from lungfish.engine.backends.cuda.compiler import Compiler
from lungfish.engine.backends.cuda.launches import (
    Activations,
    Constants,
    Launch,
    Place,
    Product,
    StepShape,
    ceil_div,
    padded_tokens,
)
from lungfish.engine.backends.cuda.table import StepTable

ALIGNMENT = 256


class Listing:
    """The scratch starts with the residual stream, which the layers' inputs and the table follow."""

    def __init__(
        self, decoder: Decoder, shape: StepShape, compiler: Compiler, constants: Constants, arena: Arena | None = None
    ) -> None:
        """Steps that run in one graph share an `arena`."""
        self.shape = shape
        self.compiler = compiler
        self.work: list[Launch | Product] = []
        self.arena = arena or Arena(ALIGNMENT)
        self.stream = self.activations(decoder.width)
        self.layer_inputs = self.activations(decoder.layer_inputs.table.columns if decoder.layer_inputs else 0)
        self.table = StepTable(decoder, shape, self.arena)
        self._constants = constants

    def note(self, work: Launch | Product) -> None:
        self.work.append(work)

    def constant(self, array: mx.array | None, dtype: mx.Dtype = mx.float32) -> mx.array | None:
        return None if array is None else self._constants.of(array, dtype)

    def per_token(self, size: int) -> Place:
        """Room for that many bytes for each token."""
        return Place(self.arena.take(size * padded_tokens(self.shape.tokens)))

    def activations(self, width: int, choices: int = 1) -> Activations:
        stride = 8 * ceil_div(width, 8)
        return Activations(self.per_token(2 * stride * choices), width, stride, choices)
