"""Where the kernels find a step's lengths and addresses. The host fills it before each run."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from lungfish.engine.architecture.feed_forward import Experts
from lungfish.engine.architecture.layers import Decoder, Slot
from lungfish.engine.backends.arena import Arena
from lungfish.engine.backends.cuda.launches import ENTRY_BYTES, Place, StepShape
from lungfish.engine.forward.batch import Row, positions_of


class StepTable:
    def __init__(self, decoder: Decoder, shape: StepShape, arena: Arena) -> None:
        self._each = each = shape.rows * ENTRY_BYTES
        pairs = sum(map(len, decoder.states(0, 0, decoder.norm.weight.dtype))) // 2
        experts = max((it.router.count for it in decoder.pieces if isinstance(it, Experts)), default=0)
        sizes = each, each if decoder.windowed else 0, pairs * each, 3 * 4 * shape.tokens, 4 * (1 + experts), 0
        # The counts are route.cu's, and start as zeros.
        places = (Place(arena.take(size)) for size in sizes)
        self.rows, self.window_rows, self._states, self.positions, self.counts, self._end = places

    def states_in(self, slot: Slot) -> Place:
        return self._states + slot.first // 2 * self._each

    def filled(self, rows: Sequence[Row], addresses: list[NDArray[np.uint64]], ahead: int = 0) -> bytes:
        """What to put at `rows`. Each row's `addresses` are those of its state, in pairs.

        The step starts that many tokens `ahead` of what the states have committed.
        """
        full, windows = [], []
        for row, first in zip(rows, accumulate((row.length for row in rows), initial=0), strict=False):
            buffers, past = row.state.buffers(), row.state.computed + ahead
            full.append((first, row.length, past, buffers.capacity))
            if buffers.window:
                windows.append((first, row.length, past - buffers.window.start, len(buffers.window)))
        table = bytearray(self._end.offset - self.rows.offset)
        for place, values in (
            (self.rows, np.array(full, np.int32)),
            (self.window_rows, np.array(windows, np.int32)),
            (self._states, np.stack(addresses, axis=1)),
            (self.positions, positions_of(rows) + ahead),
        ):
            start = place.offset - self.rows.offset
            table[start : start + values.nbytes] = values.tobytes()
        return bytes(table)
