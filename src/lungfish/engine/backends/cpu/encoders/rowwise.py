"""Native norms, activations and RoPE."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from lungfish.engine import patches
from lungfish.engine.backends.cpu.matrices import Floats, address
from lungfish.engine.backends.cpu.native import COLUMN_STEP, Kernels, Rotation, Rowwise
from lungfish.engine.errors import UnsupportedError

Kernel = Callable[[Rowwise], object]
Function = Callable[..., mx.array]


def wrappers(kernels: Kernels) -> dict[str, Function]:
    """By the names of MLX's functions. Each hands what its kernel cannot take to the function that it wraps."""
    library = kernels.library
    return {
        "gelu": partial(_activation, library.lf_gelu),
        "gelu_approx": partial(_activation, library.lf_gelu_tanh),
        "layer_norm": partial(_layer_norm, library.lf_layer_norm),
        "rms_norm": partial(_rms_norm, library.lf_rms_norm),
    }


def kernel_for(activation: nn.Module, kernels: Kernels) -> Kernel:
    """By its result, since nn.GELU does not say which approximation it is."""
    x = mx.array(-2.5)  # About where they differ most.
    with patches.uncompiled():
        for known, kernel in ((nn.gelu, kernels.library.lf_gelu), (nn.gelu_approx, kernels.library.lf_gelu_tanh)):
            if type(activation) is nn.GELU and activation(x) == known(x):
                return kernel
    raise UnsupportedError("this activation has no kernel")


def run(kernel: Kernel, x: Any, output: Any, weight: Any = None, bias: Any = None, epsilon: float = 0) -> None:
    """On arrays without gaps, MLX's or NumPy's. The output may be the input."""
    parameters = (None if it is None else address(it) for it in (weight, bias))
    kernel(Rowwise(address(x), address(output), x.size // x.shape[-1], x.shape[-1], *parameters, epsilon))


def rotate(kernels: Kernels, arrays: list[Floats], angles: Floats) -> None:
    """RoPE, in place. Each array is (tokens, heads, size), and a head's two halves make its pairs."""
    cosines, sines = (turn(angles, dtype=np.float32, order="C") for turn in (np.cos, np.sin))
    for array in arrays:
        tokens, heads, size = array.shape
        if angles.shape != (tokens, size // 2):
            raise ValueError(f"These heads take {(tokens, size // 2)} angles, not {angles.shape}.")
        stride = array.strides[0] // array.itemsize
        kernels.library.lf_rotate(
            Rotation(array.ctypes.data, address(cosines), address(sines), tokens, stride, heads, size // 2)
        )


def _activation(kernel: Kernel, plain: Function, x: mx.array) -> mx.array:
    return _apply(kernel, x) if _fits(x) and x.shape[-1] % COLUMN_STEP == 0 else plain(x)


def _layer_norm(kernel: Kernel, plain: Function, x: mx.array, weight: Any, bias: Any, eps: float) -> mx.array:
    return _apply(kernel, x, weight, bias, eps) if _fits(x, weight, bias) else plain(x, weight, bias, eps)


def _rms_norm(kernel: Kernel, plain: Function, x: mx.array, weight: Any, eps: float) -> mx.array:
    return _apply(kernel, x, weight, None, eps) if _fits(x, weight) else plain(x, weight, eps)


def _fits(x: mx.array, *parameters: mx.array | None) -> bool:
    are_rows = all(it is None or (it.dtype, it.shape) == (mx.float32, x.shape[-1:]) for it in parameters)
    return are_rows and x.dtype == mx.float32 and x.ndim > 0 and x.size > 0


def _apply(
    kernel: Kernel, x: mx.array, weight: mx.array | None = None, bias: mx.array | None = None, epsilon: float = 0
) -> mx.array:
    source, weight, bias = (None if it is None else mx.contiguous(it) for it in (x, weight, bias))
    output = mx.empty(x.shape, mx.float32)
    mx.eval(source, weight, bias, output)
    run(kernel, source, output, weight, bias, epsilon)
    return output
