"""Ops for mlx-lm's model on CUDA, in place of those that MLX refuses, loops over or compiles for minutes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx import nn

from lungfish.engine import patches

_SLICE = 2**25  # Weights that are unpacked at once.
_GATHER_QMM: Callable[..., mx.array] = mx.gather_qmm


def install(model: nn.Module) -> None:
    patches.route_attention(model, attend)
    patches.replace_delta_rule(delta_rule)


def attend(
    queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any, sinks: Any = None
) -> mx.array:
    """mlx-lm's attention over quantised KV hands MLX a slice of the cache, which its CUDA kernels refuse.

    This dequantises one layer at a time. That takes less memory than the scores would, and compiles nothing.
    """
    if hasattr(cache, "bits") and sinks is None:
        form = {"group_size": cache.group_size, "bits": cache.bits}
        keys, values = (_unpacked(parts, slice(None), queries.dtype, form) for parts in (keys, values))
        cache = None
    return patches.PLAIN_ATTENTION(queries, keys, values, cache, scale, mask, sinks)


def delta_rule(
    q: mx.array, k: mx.array, v: mx.array, g: mx.array, beta: mx.array, state: Any = None, mask: Any = None
) -> tuple[mx.array, mx.array]:
    output, after = mx.fast.gated_delta_update(q, k, v, g, beta, state, mask)
    return output, after


@contextmanager
def without_compiling() -> Iterator[None]:
    """Meanwhile a quantised product unpacks its weights, a slice at a time. MLX would compile for over a minute."""
    with patches.uncompiled(), patches.quantised_products(_multiply, _multiply_gathered):
        yield


def _multiply(
    x: mx.array, w: mx.array, scales: mx.array, biases: mx.array | None = None, transpose: bool = True, **form: Any
) -> mx.array:
    if not transpose or w.ndim > 2:
        whole = _unpacked((w, scales, biases), slice(None), x.dtype, form)
        return x @ (whole.swapaxes(-1, -2) if transpose else whole)
    results = []
    for rows in _slices(len(w), x.shape[-1]):
        results.append(x @ _unpacked((w, scales, biases), rows, x.dtype, form).T)
        mx.eval(results[-1])
    return mx.concatenate(results, axis=-1)


def _multiply_gathered(
    x: mx.array,
    w: mx.array,
    scales: mx.array,
    biases: mx.array | None = None,
    *,
    rhs_indices: mx.array,
    transpose: bool,
    sorted_indices: bool,
    lhs_indices: mx.array | None = None,
    global_scale: mx.array | None = None,
    **form: Any,
) -> mx.array:
    """As mlx-lm's experts call it, or those on MLX's own ops."""
    if global_scale is not None:  # Only MLX's own product applies one for each expert.
        options = {"rhs_indices": rhs_indices, "sorted_indices": sorted_indices, "global_scale": global_scale}
        return _GATHER_QMM(x, w, scales, biases, lhs_indices, transpose=transpose, **options, **form)
    result = None
    for experts in _slices(len(w), w.shape[1] * x.shape[-1]):
        weights = _unpacked((w, scales, biases), experts, x.dtype, form).swapaxes(-1, -2)
        own = mx.clip(rhs_indices, experts.start, experts.stop - 1) - experts.start
        part = mx.gather_mm(x, weights, lhs_indices, own, sorted_indices=sorted_indices)
        result = part if result is None else mx.where((rhs_indices >= experts.start)[..., None, None], part, result)
        mx.eval(result)
    assert result is not None
    return result


def _slices(count: int, each: int) -> Iterator[slice]:
    step = max(1, _SLICE // each)
    return (slice(start, min(count, start + step)) for start in range(0, count, step))


def _unpacked(parts: tuple[Any, ...], place: slice, dtype: mx.Dtype, form: dict[str, Any]) -> mx.array:
    words, scales, biases = parts
    return mx.dequantize(words[place], scales[place], None if biases is None else biases[place], **form).astype(dtype)
