"""Describes MLX's arrays and layers to the kernels, which read them where they lie."""

import ctypes
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from lungfish.engine.architecture.weights import Linear
from lungfish.engine.backends.cpu.native import COLUMN_STEP, MAX_COLUMNS, Format, Matrix
from lungfish.engine.errors import UnsupportedError

Floats = NDArray[np.float32]

_FLOAT_FORMATS = {mx.float32: Format.FLOAT32, mx.bfloat16: Format.BFLOAT16, mx.float16: Format.FLOAT16}


def address(array: Any) -> int:
    """Where an array's data is, for as long as it lives. One with gaps raises TypeError.

    Unlike NumPy, this waits for an MLX array and passes on its error.
    """
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


def format_of(linear: Linear) -> Format | None:
    """None if the kernels cannot read these weights."""
    if linear.columns % COLUMN_STEP or linear.columns > MAX_COLUMNS or linear.weight.size == 0:
        return None
    if not (form := linear.quantisation):
        return _FLOAT_FORMATS.get(linear.weight.dtype)
    name = f"AFFINE{form.bits}" if form.mode == "affine" else form.mode.upper()
    return Format.__members__.get(name) if form.group_size.bit_count() == 1 else None


def matrix_of(linear: Linear, expert: int = 0) -> Matrix:
    """A linear layer or an embedding, or one expert of a stack. The caller keeps `linear` alive."""
    if (form := format_of(linear)) is None:
        raise UnsupportedError(f"a layer of {linear.columns} columns in this form has no kernel")
    floats = (linear.bias, linear.minima, None if form == Format.MXFP4 else linear.scales)
    if any(array is not None and array.dtype != mx.float32 for array in floats):
        raise UnsupportedError("a layer's scales or bias have not been widened to float32")
    arrays = linear.weight, linear.scales, linear.minima, linear.bias
    starts = [None if array is None else address(array) + expert * array.nbytes // linear.stack for array in arrays]
    return Matrix(
        *starts, form, linear.rows, linear.columns, linear.quantisation.group_size if linear.quantisation else 0
    )
