"""Layers that multiply through the kernels, in float32, and leave their weights in the checkpoint's form.

MLX has no way to put a CPU kernel into its graph from Python, so these evaluate their input and compute at once.
"""

from typing import Any

import mlx.core as mx
import numpy as np

from lungfish.engine.architecture.layers import Linear
from lungfish.engine.arrays import to_host
from lungfish.engine.backends.cpu.matrices import address, matrix_of
from lungfish.engine.backends.cpu.native import Kernels

# A longer chunk is a prompt, whose logits are mostly never read.
_LONGEST_DRAFT = 32


class NativeLayer:
    """Mixed in before one of MLX's layer classes."""

    kernels: Kernels

    def _multiply(self, x: mx.array) -> mx.array:
        matrix = matrix_of(Linear.of(self))
        x = _operand(x, matrix.columns)
        output = mx.empty((*x.shape[:-1], matrix.rows), mx.float32)
        if x.size:
            mx.eval(x, output)
            self.kernels.library.lf_matmul(matrix, address(x), x.size // matrix.columns, address(output))
        return output

    def _logits(self: Any, x: mx.array) -> mx.array:
        if x.ndim < 3 or x.shape[-2] <= _LONGEST_DRAFT:
            return NativeLayer._multiply(self, x)
        # Left to MLX, which does nothing unless somebody asks for the result.
        weight = self.weight
        if "scales" in self:
            weight = mx.dequantize(weight, self.scales, self.get("biases"), self.group_size, self.bits, self.mode)
        logits: mx.array = x @ weight.astype(mx.float32).T
        return logits + self.bias if "bias" in self else logits


class NativeLinear(NativeLayer):
    def __call__(self, x: mx.array) -> mx.array:
        return self._multiply(x)


class NativeHead(NativeLayer):
    def __call__(self, x: mx.array) -> mx.array:
        return self._logits(x)


class NativeEmbedding(NativeLayer):
    def __call__(self, tokens: mx.array) -> mx.array:
        rows: mx.array = super().__call__(tokens)  # type: ignore[misc]
        return rows.astype(mx.float32)

    def as_linear(self, x: mx.array) -> mx.array:
        return self._logits(x)


class NativeExperts(NativeLayer):
    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        """x is (..., M, columns), and its leading axes broadcast against `indices`."""
        linear = Linear.of(self)
        x = _operand(x, linear.columns)
        shape = np.broadcast_shapes(x.shape[:-2], indices.shape)
        experts = np.broadcast_to(to_host(indices), shape).ravel()
        inputs = np.broadcast_to(to_host(x), (*shape, *x.shape[-2:])).reshape(len(experts), *x.shape[-2:])
        output = np.empty((len(experts), x.shape[-2], linear.rows), np.float32)
        for expert in np.unique(experts).tolist():
            if not 0 <= expert < linear.stack:
                raise IndexError(f"There is no expert {expert}.")
            chosen = np.flatnonzero(experts == expert)
            given, result = inputs[chosen], np.empty((len(chosen), *output.shape[1:]), np.float32)
            count = given.size // linear.columns
            self.kernels.library.lf_matmul(matrix_of(linear, expert), address(given), count, address(result))
            output[chosen] = result
        return mx.array(output.reshape(*shape, *output.shape[1:]))


def _operand(x: mx.array, columns: int) -> mx.array:
    if x.shape[-1] != columns:
        raise ValueError(f"This layer takes {columns} features, not {x.shape[-1]}.")
    return mx.contiguous(x.astype(mx.float32))
