"""Native attention and linear attention for the generic path, in place of two of mlx-lm's functions.

Each takes the common cases, and hands the rest to the function that it replaces.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from numpy.typing import NDArray

from lungfish.engine import patches
from lungfish.engine.arrays import to_host
from lungfish.engine.backends.cpu.matrices import address
from lungfish.engine.backends.cpu.native import (
    COLUMN_STEP,
    LARGEST_HEAD,
    AttentionState,
    Format,
    Heads,
    Kernels,
    Recurrence,
    RecurrentState,
)


def install(model: nn.Module, kernels: Kernels) -> None:
    patches.route_attention(model, NativeAttention(kernels, patches.PLAIN_ATTENTION))
    patches.replace_delta_rule(NativeDeltaRule(kernels, patches.PLAIN_DELTA_RULE))


@dataclass(frozen=True)
class NativeAttention:
    """Stores no scores, and unpacks quantised keys and values a block at a time."""

    kernels: Kernels
    plain: Callable[..., mx.array]

    def __call__(
        self, queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any, sinks: Any = None
    ) -> mx.array:
        is_causal = (mask == "causal") if isinstance(mask, str) else (mask is None and queries.shape[-2] == 1)
        output = self._attend(queries, keys, values, cache, scale) if is_causal and sinks is None else None
        return self.plain(queries, keys, values, cache, scale, mask, sinks) if output is None else output

    def _attend(self, queries: mx.array, keys: Any, values: Any, cache: Any, scale: float) -> mx.array | None:
        quantised = hasattr(cache, "bits")
        arrays = [keys[0], values[0], *keys[1:], *values[1:]] if quantised else [keys, values]  # In the struct's order.
        floats = [queries, *(arrays[2:] if quantised else arrays)]
        if any(array.dtype != mx.float32 or array.ndim != 4 for array in floats):
            return None
        sequences, query_heads, length, size = queries.shape
        rows, kv_heads, context, width = arrays[0].shape
        bits = cache.bits if quantised else 32
        if not (
            arrays[0].shape == arrays[1].shape
            and (rows, width * 32) == (sequences, size * bits)
            and all(part.shape == (rows, kv_heads, context, size // cache.group_size) for part in arrays[2:])
            and query_heads % kv_heads == size % 8 == 0
            and 0 < length <= context
            and size <= LARGEST_HEAD
        ):
            return None

        by_token = mx.contiguous(queries.swapaxes(1, 2))
        output = mx.empty(by_token.shape, mx.float32)
        mx.eval(by_token, output, arrays)
        views, capacity = _with_one_capacity([to_host(array) for array in arrays])
        states = (AttentionState * sequences)()
        for row in range(sequences):
            starts = [view[row].ctypes.data for view in views]
            states[row] = AttentionState(*starts[:2], context - length, capacity, row * length, length, *starts[2:])
        form = (Format[f"AFFINE{bits}"], cache.group_size) if quantised else (Format.FLOAT32, 0)
        heads = Heads(query_heads, kv_heads, size, scale, *form)
        self.kernels.library.lf_attend(heads, states, sequences, address(by_token), address(output))
        return output.swapaxes(1, 2)


def _with_one_capacity(views: list[NDArray[Any]]) -> tuple[list[NDArray[Any]], int]:
    """A view of the start of a cache's buffers is read in place. Any other layout is copied."""
    _, heads, context, width = views[0].shape
    capacity = views[0].strides[1] // (4 * width) if heads > 1 else context

    def is_in_place(view: NDArray[Any]) -> bool:
        evenly_spaced = heads == 1 or view.strides[1] == 4 * capacity * view.shape[-1]
        return bool(evenly_spaced and view[0, 0].flags.c_contiguous)

    if capacity >= context and all(map(is_in_place, views)):
        return views, capacity
    return [np.ascontiguousarray(view) for view in views], context


@dataclass(frozen=True)
class NativeDeltaRule:
    """Runs a whole chunk in one call, where mlx-lm makes a new state for each token."""

    kernels: Kernels
    plain: Callable[..., tuple[mx.array, mx.array]]

    def __call__(
        self, q: mx.array, k: mx.array, v: mx.array, g: mx.array, beta: mx.array, state: Any = None, mask: Any = None
    ) -> tuple[mx.array, mx.array]:
        sequences, length, key_heads, key_size = k.shape
        value_heads, value_size = v.shape[2:]
        if not (
            mask is None
            and state is not None
            and state.shape == (sequences, value_heads, value_size, key_size)
            and q.shape == k.shape
            and g.shape == beta.shape == v.shape[:3] == (sequences, length, value_heads)
            and key_size % COLUMN_STEP == value_size % COLUMN_STEP == value_heads % key_heads == 0
            and key_size <= LARGEST_HEAD
            and q.dtype == state.dtype == mx.float32
        ):
            return self.plain(q, k, v, g, beta, state, mask)
        *inputs, before = (mx.contiguous(array.astype(mx.float32)) for array in (q, k, v, g, beta, state))
        output, after = mx.empty(v.shape, mx.float32), mx.empty(state.shape, mx.float32)
        mx.eval(inputs, before, output, after)
        job = Recurrence(*map(address, inputs), key_heads, value_heads, key_size, value_size, corrects=True)
        each = before.nbytes // sequences
        rows = (
            RecurrentState(address(before) + row * each, address(after) + row * each, row * length, length)
            for row in range(sequences)
        )
        self.kernels.library.lf_recur(job, (RecurrentState * sequences)(*rows), sequences, address(output))
        return output, after
