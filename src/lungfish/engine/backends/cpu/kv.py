"""Lets the kernels append to mlx-lm's KV caches in place.

MLX treats arrays as values and shares their memory freely, so the kernels write only into buffers made for the one
cache, here or by its `State`, and only past its offset. Arrays from anywhere else are copied first.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import KVCache

from lungfish.engine.backends.cpu.matrices import address
from lungfish.engine.backends.cpu.native import State


@dataclass(frozen=True, slots=True)
class _Buffer:
    array: weakref.ref[mx.array]
    address: int

    def backs(self, array: mx.array) -> bool:
        # Assigning to a slice keeps the Python object, and may move the data.
        return self.array() is array and self.address == address(array)


class KVBuffers:
    def __init__(self, heads: int, head_size: int) -> None:
        self._heads, self._head_size = heads, head_size
        self._made: weakref.WeakKeyDictionary[Any, tuple[_Buffer, _Buffer, int]] = weakref.WeakKeyDictionary()

    def open(self, cache: Any, length: int) -> State:
        """Makes room for `length` more tokens, and says where they go."""
        needed = cache.offset + length
        if made := self._made.get(cache):
            keys, values, capacity = made
            if needed <= capacity and keys.backs(cache.keys) and values.backs(cache.values):
                return State(keys.address, values.address, cache.offset, capacity)
        if not isinstance(cache, KVCache):
            raise TypeError(f"The CPU kernels cannot append to a {type(cache).__name__}.")
        capacity = max(needed, 0 if cache.keys is None else cache.keys.shape[2])
        capacity += -capacity % KVCache.step
        if not self._is_own(cache, capacity):
            cache.keys, cache.values = (self._copy(old, cache.offset, capacity) for old in (cache.keys, cache.values))
        keys, values = (_Buffer(weakref.ref(array), address(array)) for array in (cache.keys, cache.values))
        self._made[cache] = keys, values, capacity
        return State(keys.address, values.address, cache.offset, capacity)

    def _is_own(self, cache: Any, capacity: int) -> bool:
        unshared = [page() for page in vars(cache).pop("unshared", ())]
        shape = (1, self._heads, capacity, self._head_size)
        return len(unshared) == 2 and all(
            page is own and page.shape == shape and page.dtype == mx.float32 and np.asarray(page).flags.c_contiguous
            for page, own in zip((cache.keys, cache.values), unshared, strict=True)
        )

    def _copy(self, old: mx.array | None, used: int, capacity: int) -> mx.array:
        new = mx.empty((1, self._heads, capacity, self._head_size), mx.float32)
        view = np.asarray(new)
        view[:, :, used:] = 0
        if used:
            view[:, :, :used] = np.asarray(old)[:, :, :used]
        return new
