"""Moves small arrays out of MLX's sight: into a graph's scratch, to the host, and from it."""

import weakref

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from lungfish.engine.arrays import Fetch
from lungfish.engine.backends.cuda.driver import Driver
from lungfish.engine.backends.cuda.launches import THREADS, Launch, ceil_div, signed

_SLOTS = 8  # More than are ever waited for at once.
_SLOT_TOKENS = 1024


def send(driver: Driver, array: mx.array, address: int) -> mx.array:
    """It is there once the result has been evaluated."""
    words = array.nbytes // 4
    numbers, blocks = [words, *_halves(address)], (ceil_div(words, THREADS), 1, 1)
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


class Masker:
    """An array that the host has made would stall the GPU with page faults. So it reads the bits where they are."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._kernels = {it: driver.compiler.kernel("mask", WIDE=it == mx.float32) for it in (mx.bfloat16, mx.float32)}
        self._memory: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._reader: list[mx.array] = []  # The result of the launch that was last given that memory.

    def __call__(self, logits: mx.array, bits: NDArray[np.uint8]) -> mx.array:
        mx.eval(self._reader)
        if bits.size > self._memory.size:
            self._memory = self._driver.pinned(2 * bits.size)
        self._memory[: bits.size] = bits.ravel()
        logits = mx.contiguous(logits if logits.dtype in self._kernels else logits.astype(mx.float32))
        (rows, vocabulary), words = logits.shape, bits.shape[1] // 4
        numbers, blocks = [vocabulary, words, *_halves(self._memory.ctypes.data)], (ceil_div(words, THREADS), rows, 1)
        launch = Launch(self._kernels[logits.dtype], [logits, None], numbers, blocks, THREADS)
        self._reader = [self._driver.as_op(launch, logits.shape, logits.dtype)]
        return self._reader[0]


def _halves(address: int) -> tuple[int, int]:
    return signed(address % 2**32), address >> 32
