"""One layer's state of several sequences in shared arrays, so that one op serves them all."""

from collections.abc import Sequence

import mlx.core as mx

from lungfish.engine.arrays import materialise
from lungfish.engine.state.kinds import LayerState


class Stack:
    """Its layers' arrays must have equal shapes, so it takes no more memory than they did apart.

    Between steps the layers hold nothing, since MLX copies an array before it writes to it if a view of it exists.
    A layer that is looked at gets a view of its row, and the arrays are stacked anew if any view has been replaced.
    """

    def __init__(self, layers: Sequence[LayerState]) -> None:
        self._layers = layers
        self._arrays: list[mx.array] = []
        self._views: list[mx.array] | None = []  # None while the layers hold nothing.

    def held(self) -> list[mx.array]:
        if self._views is not None:
            rows = [layer.held() for layer in self._layers]
            if [id(array) for row in rows for array in row] != list(map(id, self._views)):
                arrays = [mx.concatenate(list(parts)) for parts in zip(*rows, strict=True)]
                materialise(arrays)  # So only one layer is ever held twice.
                self._arrays = arrays
            self._views = None
            for layer in self._layers:
                layer.lend(self)
        return self._arrays

    def hold(self, arrays: list[mx.array]) -> None:
        self._arrays = arrays

    def hand_out(self) -> None:
        if self._views is None:
            self._views = []
            for number, layer in enumerate(self._layers):
                views = [array[number : number + 1] for array in self._arrays]
                layer.hold(views)
                self._views += views

    def separate(self) -> None:
        """Gives each layer arrays of its own. A view would keep all rows alive."""
        if not self._arrays:
            return
        self.hand_out()
        self._arrays, self._views = [], []
        for layer in self._layers:
            layer.end_loan()
            layer.hold([mx.contiguous(array) for array in layer.held()])
        materialise([array for layer in self._layers for array in layer.held()])
