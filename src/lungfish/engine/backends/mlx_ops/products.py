"""Norms, products and look-ups with a model's weights. A product leaves out the matrix's adapter."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from lungfish.engine.architecture.weights import Adapter, Linear, Norm
from lungfish.engine.backends.mlx_ops.merging import Room, can_join, joined_adapter, side_by_side


def normed(x: mx.array, norm: Norm) -> mx.array:
    return mx.fast.rms_norm(x, norm.weight, norm.epsilon)


def product(x: mx.array, linear: Linear) -> mx.array:
    """`x` has a row for each token. Given an axis of sequences too, CUDA would read the weights once for each."""
    if linear.quantisation is None:
        return x @ linear.weight.T if linear.bias is None else mx.addmm(linear.bias, x, linear.weight.T)
    assert linear.scales is not None
    result = mx.quantized_matmul(x, linear.weight, linear.scales, linear.minima, **asdict(linear.quantisation))
    return result if linear.bias is None else result + linear.bias


def gathered_product(x: mx.array, stack: Linear, experts: mx.array, inputs: mx.array | None) -> mx.array:
    """Multiplies `x[inputs]` by those experts. Without `inputs` there is one for each, and they must be sorted."""
    indices: dict[str, Any] = {"rhs_indices": experts, "sorted_indices": inputs is None}
    if inputs is not None:
        indices["lhs_indices"] = inputs
    if stack.quantisation is None:
        return mx.gather_mm(x, stack.weight.swapaxes(-1, -2), **indices)
    assert stack.scales is not None
    options = indices | asdict(stack.quantisation)
    return mx.gather_qmm(x, stack.weight, stack.scales, stack.minima, transpose=True, **options)


def gathered_adapted(
    result: mx.array, x: mx.array, adapter: Adapter | None, experts: mx.array, inputs: mx.array | None
) -> mx.array:
    """The `result` of a gathered product with those arguments, and what the experts' own adapter adds to it."""
    if adapter is None:
        return result
    low = gathered_product(x, adapter.down, experts, inputs)
    each = None if inputs is None else constant(np.arange(experts.size).reshape(experts.shape))
    return _added(result, gathered_product(low, adapter.up, experts, each).reshape(result.shape), adapter)


def constant(indices: NDArray[np.int64]) -> mx.array:
    """Indices that depend only on the shapes are made on the host, once for a compiled step."""
    return mx.array(indices.astype(np.uint32))


def looked_up(table: Linear, ids: mx.array) -> mx.array:
    if table.quantisation is None:
        return table.weight[ids]
    assert table.scales is not None
    minima = None if table.minima is None else table.minima[ids]
    return mx.dequantize(table.weight[ids], table.scales[ids], minima, **asdict(table.quantisation))


class Projections:
    """Linear layers with one input, and their adapters. They are one product if there is room to join them."""

    def __init__(self, linears: Sequence[Linear], dtype: mx.Dtype, room: Room) -> None:
        groups = [linears] if len(linears) > 1 and can_join(linears, room) else [[linear] for linear in linears]
        self._products = [_Product(group, dtype, room) for group in groups]

    def __call__(self, x: mx.array) -> list[mx.array]:
        return [result for each in self._products for result in each(x)]


class _Product:
    def __init__(self, linears: Sequence[Linear], dtype: mx.Dtype, room: Room) -> None:
        self._matrix = side_by_side(linears)
        self._cuts = [end for end in accumulate(linear.rows for linear in linears) if end < self._matrix.rows]
        self._joined = joined_adapter(linears, self._matrix.rows, dtype, room)
        self._apart = [None if self._joined else linear.adapter for linear in linears]

    def __call__(self, x: mx.array) -> list[mx.array]:
        whole = product(x, self._matrix)
        if self._joined:
            whole = mx.addmm(whole, product(x, self._joined.down), self._joined.up.weight.T)
        results = mx.split(whole, self._cuts, axis=-1) if self._cuts else [whole]
        return [
            _added(result, product(product(x, it.down), it.up), it) if it else result
            for result, it in zip(results, self._apart, strict=False)  # Any spare rows come last.
        ]


def _added(result: mx.array, change: mx.array, adapter: Adapter) -> mx.array:
    return result + (adapter.scale * change).astype(result.dtype)
