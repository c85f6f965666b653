"""Moves small arrays out of MLX's sight: into a graph's scratch, and to the host."""

import weakref

import mlx.core as mx

from lungfish.engine.arrays import Fetch
from lungfish.engine.backends.cuda.driver import Driver
from lungfish.engine.backends.cuda.launches import Launch, ceil_div, signed
from lungfish.engine.backends.cuda.projection import THREADS

_SLOTS = 8  # More than are ever waited for at once.
_SLOT_TOKENS = 1024


def send(driver: Driver, array: mx.array, address: int) -> mx.array:
    """It is there once the result has been evaluated."""
    words, (high, low) = array.nbytes // 4, divmod(address, 2**32)
    numbers, blocks = [words, signed(low), high], (ceil_div(words, THREADS), 1, 1)
    return driver.as_op(Launch(driver.compiler.kernel("send"), [array, None], numbers, blocks, THREADS))


class Fetcher:
    """MLX's own copy to the host would wait for every graph that was queued since. So the GPU writes tokens there."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        driver.compiler.kernel("send")
        memory = driver.pinned(4 * _SLOTS * _SLOT_TOKENS)
        self._free = list(memory.view("uint32").reshape(_SLOTS, _SLOT_TOKENS))

    def __call__(self, tokens: mx.array) -> Fetch:
        if len(tokens) > _SLOT_TOKENS or not self._free:
            return Fetch(tokens)
        slot = self._free.pop()
        fetch = Fetch(send(self._driver, tokens, slot.ctypes.data), slot[: len(tokens)])
        weakref.finalize(fetch, self._free.append, slot)
        return fetch
