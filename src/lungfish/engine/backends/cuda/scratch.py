"""The block of memory that a program's graphs work in, and the addresses of all else that their kernels read."""

from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from lungfish.engine.backends.cuda.driver import Driver, Graph
from lungfish.engine.backends.cuda.launches import Launch, Place, Product, ceil_div
from lungfish.engine.errors import UnsupportedError
from lungfish.engine.forward.batch import Row
from lungfish.engine.state import Buffers

WEIGHT_ALIGNMENT = 16  # The widest load.


class Scratch:
    def __init__(self, driver: Driver, size: int, work: Iterable[Launch | Product]) -> None:
        """Between them, `work` must point to every weight that will be used."""
        weights = {id(pointer): pointer for it in work for pointer in it.pointers if isinstance(pointer, mx.array)}
        self.array = blank(size)
        self.address, *addresses = driver.addresses([self.array, *weights.values()])
        if any(
            address % WEIGHT_ALIGNMENT and array.nbytes >= WEIGHT_ALIGNMENT
            for address, array in zip(addresses, weights.values(), strict=True)
        ):
            raise UnsupportedError("a weight is not aligned in memory")
        self._driver = driver
        self._weights = dict(zip(weights, addresses, strict=True))
        self._states: WeakKeyDictionary[Buffers, NDArray[np.uint64]] = WeakKeyDictionary()

    def record(self, work: Sequence[Launch | Product], size: int) -> Graph:
        """Of a step of few tokens, which has no `Product` and uses `size` bytes."""
        assert size <= self.array.nbytes
        return self._driver.record([(it, self.resolved(it, self.address)) for it in work if isinstance(it, Launch)])

    def resolved(self, work: Launch | Product, base: int) -> list[int]:
        return [
            0 if it is None else base + it.offset if isinstance(it, Place) else self._weights[id(it)]
            for it in work.pointers
        ]

    def states(self, rows: Sequence[Row]) -> list[NDArray[np.uint64]]:
        """The addresses of each row's arrays, in pairs."""
        return [self._state(row.state.buffers()) for row in rows]

    def _state(self, buffers: Buffers) -> NDArray[np.uint64]:
        if buffers not in self._states:
            addresses = self._driver.addresses([array for layer in buffers.layers for array in layer])
            self._states[buffers] = np.array(addresses, np.uint64).reshape(-1, 2)
        return self._states[buffers]


def blank(size: int) -> mx.array:
    return mx.zeros(ceil_div(size, mx.float32.size))
