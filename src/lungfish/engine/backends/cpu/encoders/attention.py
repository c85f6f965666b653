"""In place of MLX's attention, which on a CPU stores every score: 16 GiB for a large picture."""

from collections.abc import Callable
from typing import Any, TypeGuard

import mlx.core as mx
import numpy as np

from lungfish.engine.arrays import joined, to_host
from lungfish.engine.backends.cpu.matrices import Floats, address
from lungfish.engine.backends.cpu.native import LARGEST_HEAD, EncoderAttention, Heads, Kernels, Strided

SLICE_BYTES = 16 * 2**20  # Of scores. MLX may hold them before the mask, after it and after the softmax.

Attend = Callable[..., mx.array]


def attend(
    kernels: Kernels | None,
    plain: Attend,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    mask: mx.array | str | None = None,
    **options: Any,
) -> mx.array:
    if not (kernels and _fits(q, k, v) and is_additive(mask) and all(it is None for it in options.values())):
        return _in_slices(plain, q, k, v, mask, scale=scale, **options)
    sequences, heads, queries, size = q.shape
    output = mx.empty((sequences, queries, heads, size), mx.float32)
    mx.eval(q, k, v, output)
    run(kernels, to_host(q), to_host(k), to_host(v), scale, mask, to_host(output))
    return output.swapaxes(1, 2)


def is_additive(mask: object) -> TypeGuard[mx.array | None]:
    return mask is None or (isinstance(mask, mx.array) and mx.issubdtype(mask.dtype, mx.floating))


def takes_heads_of(size: int) -> bool:
    return size % 8 == 0 and size <= LARGEST_HEAD


def run(kernels: Kernels, q: Floats, k: Floats, v: Floats, scale: float, mask: mx.array | None, output: Floats) -> None:
    """Inputs are (sequences, heads, tokens, size). The output has tokens before heads, as the next layer reads it."""
    sequences, heads, queries, size = q.shape
    _, kv_heads, keys, _ = k.shape
    inputs = [q, k, v]
    if mask is not None:
        inputs.append(np.broadcast_to(to_host(mask.astype(mx.float32)), (sequences, heads, queries, keys)))
    views = [_with_whole_rows(view) for view in inputs]
    job = EncoderAttention(
        *(Strided(view.ctypes.data, *(stride // view.itemsize for stride in view.strides[:3])) for view in views),
        heads=Heads(heads, kv_heads, size, scale),
        sequences=sequences,
        query_count=queries,
        key_count=keys,
    )
    kernels.library.lf_encoder_attend(job, address(output))


def _fits(q: mx.array, k: mx.array, v: mx.array) -> bool:
    if any(it.dtype != mx.float32 or it.ndim != 4 or it.size == 0 for it in (q, k, v)):
        return False
    sequences, heads, _, size = q.shape
    return k.shape == v.shape == (sequences, *k.shape[1:3], size) and heads % k.shape[1] == 0 and takes_heads_of(size)


def _with_whole_rows(view: Floats) -> Floats:
    """In place, unless the last axis has gaps. Even then, what the other axes repeat is copied once."""
    if view.strides[-1] == view.itemsize:
        return view
    distinct = view[tuple(slice(None if stride else 1) for stride in view.strides[:-1])]
    return np.broadcast_to(np.ascontiguousarray(distinct), view.shape)


def _in_slices(
    plain: Attend, q: mx.array, k: mx.array, v: mx.array, mask: mx.array | str | None, **options: Any
) -> mx.array:
    sequences, heads, queries, _ = q.shape
    keys = k.shape[2]
    rows = max(1, SLICE_BYTES // (4 * heads * keys))
    together = max(1, rows // queries)

    def mask_for(batch: slice, part: slice) -> mx.array | None:
        if mask is None:
            return None
        if isinstance(mask, str):  # Causal, with the last query at the last key.
            return mx.arange(keys - queries, keys)[part, None] >= mx.arange(keys)
        whole = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
        return whole[batch if whole.shape[0] > 1 else slice(None), :, part if whole.shape[2] > 1 else slice(None)]

    def attended(batch: slice, part: slice) -> mx.array:
        output = plain(q[batch, :, part], k[batch], v[batch], mask=mask_for(batch, part), **options)
        mx.eval(output)  # Or MLX would allocate the next slice's scores before it frees these.
        return output

    parts = _slices(queries, rows)
    return joined([mx.concatenate([attended(it, part) for part in parts], 2) for it in _slices(sequences, together)])


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]
