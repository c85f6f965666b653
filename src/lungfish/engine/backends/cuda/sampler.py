"""Draws a step's tokens in one launch."""

from collections.abc import Sequence
from functools import lru_cache

import mlx.core as mx

from lungfish.engine.arrays import joined
from lungfish.engine.backends.cuda.compiler import Compiler, Kernel
from lungfish.engine.backends.cuda.driver import Driver
from lungfish.engine.backends.cuda.launches import Launch, signed
from lungfish.engine.sampling import HASH_TO_FRACTION, REACH, key_at, rules_of
from lungfish.messages.job import Sampling

ROWS, THREADS = 32, 1024  # Of a launch, and of a row.

_settings = lru_cache(maxsize=8)(lambda rules: mx.array(rules, mx.float32))


def draw_kernel(compiler: Compiler, dtype: mx.Dtype, listed_keys: bool = False) -> Kernel:
    each_row = {"EACH_ROW(F)": " ".join(f"F({row})" for row in range(0 if listed_keys else ROWS))}
    constants = {"REACH": REACH, "HASH_TO_FRACTION": HASH_TO_FRACTION}
    return compiler.kernel("draw", **each_row, **constants, WIDE=dtype == mx.float32, LISTED_KEYS=listed_keys)


class Sampler:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._kernels = {dtype: draw_kernel(driver.compiler, dtype) for dtype in (mx.bfloat16, mx.float32)}

    def __call__(self, logits: mx.array, samplings: Sequence[Sampling], positions: Sequence[int]) -> mx.array:
        logits = mx.contiguous(logits if logits.dtype in self._kernels else logits.astype(mx.float32))
        pointers = [logits, _settings(tuple(map(rules_of, samplings))), None, None, None]
        # The keys change at every step. They go as parameters, since an array made on the host costs a page fault.
        keys = [key_at(it.seed, position) for it, position in zip(samplings, positions, strict=True)]
        if len(keys) != len(logits):
            raise ValueError(f"{len(logits)} rows of logits need as many settings, not {len(keys)}.")
        tokens = []
        for first in range(0, len(keys), ROWS):
            own = keys[first : first + ROWS]
            halves = [signed(half) for key in own for half in key] + [0, 0] * (ROWS - len(own))
            numbers = [logits.shape[1], first, *halves]
            launch = Launch(self._kernels[logits.dtype], pointers, numbers, (len(own), 1, 1), THREADS)
            tokens.append(self._driver.as_op(launch, (len(own),), mx.uint32))
        return joined(tokens)
