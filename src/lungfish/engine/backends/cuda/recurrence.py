"""The launches of a recurrent layer, and those that replay all such layers at once after a drafted step."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from lungfish.engine.architecture.layers import Decoder, Slot
from lungfish.engine.architecture.recurrence import GatedDelta, Recurrence, StateSpace
from lungfish.engine.backends.arena import Arena
from lungfish.engine.backends.cuda.compiler import Compiler
from lungfish.engine.backends.cuda.launches import (
    ENTRY_BYTES,
    THREADS,
    WARP,
    Activations,
    Launch,
    Place,
    Pointer,
    StepShape,
    ceil_div,
)
from lungfish.engine.backends.cuda.listing import Listing
from lungfish.engine.errors import UnsupportedError

HEAD_SIZES = (32, 64, 128)
BLOCK_ROWS = 32  # As in recur.cu.
SPAN = 8  # Tokens that one warp convolves.
_LARGEST_STEP = 1e30  # A macro cannot be infinite.


class ReplayLog:
    """What a drafted step leaves for its replay. To the kernels, each sequence's part of each layer is then a row."""

    def __init__(self, decoder: Decoder, shape: StepShape, arena: Arena) -> None:
        mixers = [mixer for mixer in decoder.mixers if isinstance(mixer, Recurrence)]
        self._slots, self._shape = [decoder.slots[mixer] for mixer in mixers], shape
        self._mixer = mixer = mixers[0]
        if any((_macros(it), it.taps) != (_macros(mixer), mixer.taps) for it in mixers):
            raise UnsupportedError("recurrent layers of different sizes have no kernel")
        self._sizes = 2 * mixer.channels * shape.tokens, _mixed_bytes(mixer) * shape.tokens  # In one layer.
        self._inputs, self._mixed = (Place(arena.take(len(mixers) * size)) for size in self._sizes)
        self._rows = len(mixers) * shape.rows
        self.table = Place(arena.take(2 * ENTRY_BYTES * self._rows))

    def places_in(self, slot: Slot) -> tuple[Place, Place]:
        """Of the convolution's inputs, and of its results."""
        number = self._slots.index(slot)
        return self._inputs + number * self._sizes[0], self._mixed + number * self._sizes[1]

    def launches(self, compiler: Compiler) -> list[Launch]:
        mixer, table = self._mixer, [self.table, self.table + ENTRY_BYTES * self._rows]
        shift = compiler.kernel("shift", **_macros(mixer), TAPS=mixer.taps)
        return [
            Launch(shift, [self._inputs, *table], [], (ceil_div(mixer.channels, THREADS), self._rows, 1), THREADS),
            _recur_launch(compiler, mixer, [self._mixed, *table, None], self._rows, drafted=False),
        ]

    def filled(self, lengths: Sequence[int], addresses: list[NDArray[np.uint64]]) -> NDArray[np.int32]:
        """What to put at `table`, once `[0, ..., 1]` has the number of each row's right tokens."""
        table = np.zeros((2, len(self._slots), len(lengths), ENTRY_BYTES // 4), np.int32)
        firsts = list(accumulate(lengths[:-1], initial=0))
        table[0, ..., 0] = np.add.outer(np.arange(len(self._slots)) * self._shape.tokens, firsts)
        table[1] = np.stack(addresses, axis=1)[[slot.first // 2 for slot in self._slots]].view(np.int32)
        return table


def recur(step: Listing, projected: Activations, mixer: Recurrence, slot: Slot, log: ReplayLog | None) -> Activations:
    keys, values, shape = mixer.key_size, mixer.value_size, step.shape
    space = mixer if isinstance(mixer, StateSpace) else None
    fits = keys % values == 0 if space else keys == values
    if not (fits and keys in HEAD_SIZES and values in HEAD_SIZES and 1 < mixer.taps <= SPAN):
        raise UnsupportedError(f"a recurrent layer with heads of {keys} by {values} has no kernel")
    logged, mixed = log.places_in(slot) if log else (None, step.per_token(_mixed_bytes(mixer)))
    read, out = step.per_token(4 * mixer.output.columns), step.activations(mixer.output.columns)
    table = step.table.rows, step.table.states_in(slot)

    least, most = space.step_limits if space else (0, _LARGEST_STEP)
    macros = {"TAPS": mixer.taps, "SPAN": SPAN, "LEAST_STEP": least, "MOST_STEP": min(most, _LARGEST_STEP)}
    weights = mixer.convolution, space.convolution_bias if space else None, mixer.log_rates, mixer.step_bias
    pointers = [projected.place, *map(step.constant, weights), *table, logged, mixed]
    blocks = mixer.channels // values, ceil_div(shape.longest, SPAN), shape.rows
    convolve = step.compiler.kernel("convolve", **_macros(mixer), **macros)
    step.note(Launch(convolve, pointers, [projected.stride], blocks, WARP))

    step.note(_recur_launch(step.compiler, mixer, [mixed, *table, read], shape.rows, shape.drafted))

    gate = step.compiler.kernel("gate", **_macros(mixer), EPSILON=mixer.norm.epsilon)
    vectors = map(step.constant, (space.skip if space else None, mixer.norm.weight))
    blocks = shape.tokens, mixer.key_heads if space else mixer.value_heads, 1
    step.note(Launch(gate, [read, projected.place, mixed, *vectors, out.place], [projected.stride], blocks, WARP))
    return out


def _macros(mixer: Recurrence) -> dict[str, int]:
    """For recurrence.cuh."""
    names = "DELTA", "KEY_HEADS", "KEY_SIZE", "VALUE_HEADS", "VALUE_SIZE"
    values = isinstance(mixer, GatedDelta), mixer.key_heads, mixer.key_size, mixer.value_heads, mixer.value_size
    return dict(zip(names, values, strict=True))


def _mixed_bytes(mixer: Recurrence) -> int:
    """Of a token's row, after the convolution."""
    return 4 * (mixer.channels + 4 * mixer.value_heads)


def _recur_launch(compiler: Compiler, mixer: Recurrence, pointers: list[Pointer], rows: int, drafted: bool) -> Launch:
    blocks = mixer.value_size // BLOCK_ROWS, mixer.value_heads, rows
    return Launch(compiler.kernel("recur", **_macros(mixer)), pointers, [drafted], blocks, THREADS)
