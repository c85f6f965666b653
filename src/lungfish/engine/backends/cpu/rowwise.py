"""Native norms and activations in place of MLX's. Each hands what its kernel cannot take to the function it wraps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from lungfish.engine.backends.cpu.matrices import address
from lungfish.engine.backends.cpu.native import COLUMN_STEP, Kernels, Rowwise

Kernel = Callable[[Rowwise], object]
Function = Callable[..., mx.array]


def wrappers(kernels: Kernels) -> dict[str, Function]:
    """By the names of MLX's functions."""
    library = kernels.library
    return {
        "gelu": partial(_activation, library.lf_gelu),
        "gelu_approx": partial(_activation, library.lf_gelu_tanh),
        "layer_norm": partial(_layer_norm, library.lf_layer_norm),
        "rms_norm": partial(_rms_norm, library.lf_rms_norm),
    }


def _activation(kernel: Kernel, plain: Function, x: mx.array) -> mx.array:
    return _run(kernel, x) if _fits(x) and x.shape[-1] % COLUMN_STEP == 0 else plain(x)


def _layer_norm(kernel: Kernel, plain: Function, x: mx.array, weight: Any, bias: Any, eps: float) -> mx.array:
    return _run(kernel, x, weight, bias, eps) if _fits(x, weight, bias) else plain(x, weight, bias, eps)


def _rms_norm(kernel: Kernel, plain: Function, x: mx.array, weight: Any, eps: float) -> mx.array:
    return _run(kernel, x, weight, None, eps) if _fits(x, weight) else plain(x, weight, eps)


def _fits(x: mx.array, *parameters: mx.array | None) -> bool:
    are_rows = all(it is None or (it.dtype, it.shape) == (mx.float32, x.shape[-1:]) for it in parameters)
    return are_rows and x.dtype == mx.float32 and x.ndim > 0 and x.size > 0


def _run(
    kernel: Kernel, x: mx.array, weight: mx.array | None = None, bias: mx.array | None = None, epsilon: float = 0
) -> mx.array:
    inputs = [None if it is None else mx.contiguous(it) for it in (x, weight, bias)]
    output = mx.empty(x.shape, mx.float32)
    mx.eval(inputs, output)
    source, *parameters = (None if it is None else address(it) for it in inputs)
    kernel(Rowwise(source, address(output), x.size // x.shape[-1], x.shape[-1], *parameters, epsilon))
    return output
