"""Describes MLX's arrays and layers to the kernels, which read them where they lie."""

import ctypes
import math
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from lungfish.engine.architecture.weights import Linear
from lungfish.engine.backends.cpu.native import COLUMN_STEP, MAX_COLUMNS, Format, Matrix
from lungfish.engine.errors import UnsupportedError

Floats = NDArray[np.float32]

_GROUP_SIZES = (32, 64, 128)
_ZEROS = np.zeros(2**18, np.float32)  # Never written, so it takes no memory.
_FLOAT_FORMATS = {mx.float32: Format.FLOAT32, mx.bfloat16: Format.BFLOAT16, mx.float16: Format.FLOAT16}


def address(array: Any) -> int:
    """Where an array's data is, for as long as it lives. One with gaps raises TypeError.

    Unlike NumPy, this waits for an MLX array and passes on its error.
    """
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


def blank(*shape: int) -> mx.array:
    """Floats for a kernel to write. Any op of MLX's would wake its thread, which takes longer than a small copy."""
    size = math.prod(shape)
    return mx.array(_ZEROS[:size].reshape(shape)) if size <= len(_ZEROS) else mx.zeros(shape)


def format_of(linear: Linear) -> Format | None:
    """None if the kernels cannot read these weights."""
    if linear.columns % COLUMN_STEP or linear.columns > MAX_COLUMNS or linear.weight.size == 0:
        return None
    if not (form := linear.quantisation):
        return _FLOAT_FORMATS.get(linear.weight.dtype)
    if linear.scales is not None and linear.minima is not None and linear.scales.dtype != linear.minima.dtype:
        return None
    name = f"AFFINE{form.bits}" if form.mode == "affine" else form.mode.upper()
    return Format.__members__.get(name) if form.group_size in _GROUP_SIZES else None


def matrix_of(linear: Linear, expert: int = 0) -> Matrix:
    """A linear layer or an embedding, or one expert of a stack. The caller keeps `linear` alive."""
    if (form := format_of(linear)) is None:
        raise UnsupportedError(f"a layer of {linear.columns} columns in this form has no kernel")
    if linear.bias is not None and linear.bias.dtype != mx.float32:
        raise UnsupportedError("a layer's bias has not been widened to float32")
    scale_format = Format.FLOAT32 if linear.minima is None else _FLOAT_FORMATS[linear.minima.dtype]
    arrays = linear.weight, linear.scales, linear.minima, linear.bias
    starts = [None if array is None else address(array) + expert * array.nbytes // linear.stack for array in arrays]
    group_size = linear.quantisation.group_size if linear.quantisation else 0
    return Matrix(*starts, form, linear.rows, linear.columns, group_size, scale_format)
