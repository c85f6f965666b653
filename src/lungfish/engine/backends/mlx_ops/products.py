"""Norms, products and look-ups with a model's weights."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import accumulate
from typing import Any

import mlx.core as mx

from lungfish.engine.architecture.weights import Linear, Norm
from lungfish.engine.backends.mlx_ops.merging import can_join, side_by_side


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


def looked_up(table: Linear, ids: mx.array) -> mx.array:
    if table.quantisation is None:
        return table.weight[ids]
    assert table.scales is not None
    minima = None if table.minima is None else table.minima[ids]
    return mx.dequantize(table.weight[ids], table.scales[ids], minima, **asdict(table.quantisation))


class Projections:
    """Linear layers with one input. They are one product if they can be joined within `room` bytes."""

    def __init__(self, linears: Sequence[Linear], room: int) -> None:
        self._linears = linears
        self._joined = side_by_side(linears) if can_join(linears, room) else None
        rows = self._joined.rows if self._joined else 0
        self._cuts = [end for end in accumulate(linear.rows for linear in linears) if end < rows]

    def __call__(self, x: mx.array) -> list[mx.array]:
        if self._joined and self._cuts:
            return list(mx.split(product(x, self._joined), self._cuts, axis=-1))[: len(self._linears)]
        return [product(x, linear) for linear in self._linears]
