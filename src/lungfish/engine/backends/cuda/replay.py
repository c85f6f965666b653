"""What a drafted step leaves for its replay, and the two launches that replay every gated delta layer at once.

To those kernels, each sequence's part of each layer is a row of its own.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from lungfish.engine.architecture.layers import Decoder
from lungfish.engine.architecture.recurrence import GatedDelta
from lungfish.engine.backends.arena import Arena
from lungfish.engine.backends.cuda.compiler import Compiler
from lungfish.engine.backends.cuda.launches import ENTRY_BYTES, Launch, Place, Pointer, StepShape, ceil_div
from lungfish.engine.backends.cuda.projection import THREADS
from lungfish.engine.errors import UnsupportedError

DELTA_ROWS = 32  # Of a block, as in recur.cu.


def delta_sizes(delta: GatedDelta) -> dict[str, int]:
    """For delta.cuh."""
    return {"KEY_HEADS": delta.key_heads, "VALUE_HEADS": delta.value_heads, "SIZE": delta.key_size}


def mixed_bytes(delta: GatedDelta) -> int:
    """Of a token's row, after the convolution."""
    return 4 * (delta.qkv.rows + 4 * delta.value_heads)


def recur_launch(compiler: Compiler, delta: GatedDelta, pointers: list[Pointer], rows: int, drafted: bool) -> Launch:
    blocks = delta.key_size // DELTA_ROWS, delta.value_heads, rows
    return Launch(compiler.kernel("recur", **delta_sizes(delta)), pointers, [drafted], blocks, THREADS)


class ReplayLog:
    def __init__(self, decoder: Decoder, shape: StepShape, arena: Arena) -> None:
        mixers = {number: it.mixer for number, it in enumerate(decoder.layers) if isinstance(it.mixer, GatedDelta)}
        self._layers, self._shape = list(mixers), shape
        self._delta = delta = mixers[self._layers[0]]
        if any((delta_sizes(it), it.taps) != (delta_sizes(delta), delta.taps) for it in mixers.values()):
            raise UnsupportedError("gated delta layers of different sizes have no kernel")
        self._sizes = 2 * delta.qkv.rows * shape.tokens, mixed_bytes(delta) * shape.tokens  # In one layer.
        self._inputs, self._mixed = (Place(arena.take(len(mixers) * size)) for size in self._sizes)
        self._rows = len(mixers) * shape.rows
        self.table = Place(arena.take(2 * ENTRY_BYTES * self._rows))

    def places_in(self, layer: int) -> tuple[Place, Place]:
        """Of the convolution's inputs, and of its results."""
        number = self._layers.index(layer)
        return self._inputs + number * self._sizes[0], self._mixed + number * self._sizes[1]

    def launches(self, compiler: Compiler) -> list[Launch]:
        delta, table = self._delta, [self.table, self.table + ENTRY_BYTES * self._rows]
        shift = compiler.kernel("shift", **delta_sizes(delta), TAPS=delta.taps)
        return [
            Launch(shift, [self._inputs, *table], [], (ceil_div(delta.qkv.rows, THREADS), self._rows, 1), THREADS),
            recur_launch(compiler, delta, [self._mixed, *table, None], self._rows, drafted=False),
        ]

    def filled(self, lengths: Sequence[int], addresses: list[NDArray[np.uint64]]) -> NDArray[np.int32]:
        """What to put at `table`, once `[0, ..., 1]` has the number of each row's right tokens."""
        table = np.zeros((2, len(self._layers), len(lengths), ENTRY_BYTES // 4), np.int32)
        firsts = list(accumulate(lengths[:-1], initial=0))
        table[0, ..., 0] = np.add.outer(np.arange(len(self._layers)) * self._shape.tokens, firsts)
        table[1] = np.stack(addresses, axis=1)[self._layers].view(np.int32)
        return table
