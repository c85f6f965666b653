"""Moves any model to float32 arithmetic. The large matrices keep their form, and the kernels multiply by them.

MLX has no way to put a CPU kernel into its graph from Python, so such layers evaluate their input and compute at once.
"""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from lungfish.engine import patches
from lungfish.engine.architecture.weights import Linear
from lungfish.engine.arrays import float_rows, to_host
from lungfish.engine.backends.cpu.matrices import address, format_of, matrix_of
from lungfish.engine.backends.cpu.native import INTEGER_FORMATS, Format, Kernels, Matrix

# A longer chunk is a prompt, whose logits are mostly never read.
_LONGEST_DRAFT = 32
_READ_AS_STORED = ("weight", "scales", "biases")  # The last are a quantised layer's minima.


class NativeLayer:
    """Mixed in before one of MLX's layer classes."""

    kernels: Kernels

    def run_kernel(self, matrix: Matrix, inputs: int, count: int, output: int) -> None:
        self.kernels.library.lf_matmul(matrix, inputs, count, output)

    def multiply(self, x: mx.array) -> mx.array:
        matrix = matrix_of(Linear.of(self))
        x = _operand(x, matrix.columns)
        output = mx.empty((*x.shape[:-1], matrix.rows), mx.float32)
        if x.size:
            mx.eval(x, output)
            self.run_kernel(matrix, address(x), x.size // matrix.columns, address(output))
        return output

    def logits(self: Any, x: mx.array) -> mx.array:
        if x.ndim < 3 or x.shape[-2] <= _LONGEST_DRAFT:
            return NativeLayer.multiply(self, x)
        # Left to MLX, which does nothing unless somebody asks for the result.
        logits: mx.array = x @ float_rows(self, slice(None)).T
        return logits + self.bias if "bias" in self else logits


class NativeLinear(NativeLayer):
    __call__ = NativeLayer.multiply


class NativeHead(NativeLayer):
    __call__ = NativeLayer.logits


class NativeEmbedding(NativeLayer):
    __call__ = float_rows
    as_linear = NativeLayer.logits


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


class NativeHeads(NativeLayer):
    """Latent attention's matrix for each head."""

    def __call__(self, x: mx.array, transpose: bool = True) -> mx.array:
        linear = Linear.of(self)
        if transpose and x.shape[-3:-2] == (linear.stack,):  # Each head has inputs of its own.
            x = _operand(mx.moveaxis(x, -3, 0), linear.columns)
            output = mx.empty((*x.shape[:-1], linear.rows), mx.float32)
            mx.eval(x, output)
            count = x.size // (linear.stack * linear.columns)
            for head in range(linear.stack):
                inputs, results = (address(it) + head * it.nbytes // linear.stack for it in (x, output))
                self.run_kernel(matrix_of(linear, head), inputs, count, results)
            return mx.moveaxis(output, 0, -3)
        # This expands a whole context, so unpacking costs little beside the product.
        rows = np.arange(linear.stack * linear.rows, dtype=np.uint32)
        weight = mx.empty((linear.stack, linear.rows, linear.columns), mx.float32)
        self.kernels.library.lf_unpack_rows(matrix_of(linear), address(rows), len(rows), address(weight))
        return x @ (weight.swapaxes(-1, -2) if transpose else weight)


def _operand(x: mx.array, columns: int) -> mx.array:
    if x.shape[-1] != columns:
        raise ValueError(f"This layer takes {columns} features, not {x.shape[-1]}.")
    return mx.contiguous(x.astype(mx.float32))


# By exact class, since a subclass may compute something else.
_MIXINS: dict[type, type[NativeLayer]] = {
    nn.Linear: NativeLinear,
    nn.QuantizedLinear: NativeLinear,
    nn.Embedding: NativeEmbedding,
    nn.QuantizedEmbedding: NativeEmbedding,
    SwitchLinear: NativeExperts,
    QuantizedSwitchLinear: NativeExperts,
    MultiLinear: NativeHeads,
    QuantizedMultiLinear: NativeHeads,
}


def growth(model: nn.Module, native: bool = True) -> int:
    """The bytes that casting to float32 adds to the weights. With `native`, what the kernels can read is not cast."""
    return sum(layer[name].nbytes for layer in model.modules() for name in _to_widen(layer, native))


def widen(model: nn.Module, native: bool) -> None:
    for layer in model.modules():
        for name in list(_to_widen(layer, native)):
            layer[name] = layer[name].astype(mx.float32)
            mx.eval(layer[name])  # One at a time, which frees the narrow one before the next.


def tune(model: nn.Module, kernels: Kernels) -> None:
    widen(model, native=True)
    for path, layer in model.named_modules():
        if type(layer) in _MIXINS:
            layer.update({name: mx.contiguous(array) for name, array in layer.items() if isinstance(array, mx.array)})
            mx.eval(layer.parameters())
        if mixin := _mixin_for(layer):
            is_head = mixin is NativeLinear and "lm_head" in path.split(".")
            patches.mix_in(layer, NativeHead if is_head else mixin)
            layer.kernels = kernels
    mx.clear_cache()


def rounds_inputs(model: nn.Module) -> bool:
    """Whether any layer of a tuned model multiplies in integers."""
    return any(isinstance(it, NativeLayer) and format_of(Linear.of(it)) in INTEGER_FORMATS for it in model.modules())


def has_narrow_experts(model: nn.Module) -> bool:
    """MLX cannot run these on a CPU."""
    return any(type(layer) is SwitchLinear and layer.weight.dtype != mx.float32 for layer in model.modules())


def _mixin_for(layer: nn.Module) -> type[NativeLayer] | None:
    # Float32 layers reach the kernels through BLAS, and stay in MLX's graph.
    if type(layer) not in _MIXINS or format_of(Linear.of(layer)) in (None, Format.FLOAT32):
        return None
    return _MIXINS[type(layer)]


def _to_widen(layer: nn.Module, native: bool) -> Iterator[str]:
    kept = _READ_AS_STORED if native and (isinstance(layer, NativeLayer) or _mixin_for(layer)) else ()
    for name, value in layer.items():
        if name not in kept and isinstance(value, mx.array) and value.dtype in (mx.bfloat16, mx.float16):
            yield name
