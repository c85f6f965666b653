"""Describes MLX's arrays and layers to the kernels, which read them where they lie."""

import ctypes
from typing import Any

import mlx.core as mx
from mlx import nn

from lungfish.engine.backends.cpu.native import COLUMN_STEP, MAX_COLUMNS, Format, Matrix

_FLOAT_FORMATS = {mx.float32: Format.FLOAT32, mx.bfloat16: Format.BFLOAT16, mx.float16: Format.FLOAT16}


def address(array: Any) -> int:
    """Evaluates an array and says where its data is, for as long as it lives. One with gaps raises TypeError."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


def optional_address(array: mx.array | None) -> int | None:
    return None if array is None else address(array)


def format_of(layer: nn.Module) -> Format | None:
    """None if the kernels cannot read this layer's weights."""
    if _columns(layer) % COLUMN_STEP or _columns(layer) > MAX_COLUMNS or layer.weight.size == 0:
        return None
    if "scales" not in layer:
        return _FLOAT_FORMATS.get(layer.weight.dtype)
    name = f"AFFINE{layer.bits}" if layer.mode == "affine" else layer.mode.upper()
    return Format.__members__.get(name) if layer.group_size.bit_count() == 1 else None


def matrix_of(layer: nn.Module, expert: int = 0) -> Matrix:
    """A linear layer or an embedding, or one expert of a stack. Its scales and bias must be float32 by now."""

    def start(name: str) -> int | None:
        if (array := layer.get(name)) is None:
            return None
        return address(array) + (expert and expert * int(array.nbytes // len(array)))

    shape = layer.weight.shape[-2], _columns(layer), getattr(layer, "group_size", 0)
    return Matrix(start("weight"), start("scales"), start("biases"), start("bias"), format_of(layer), *shape)


def _columns(layer: nn.Module) -> int:
    return int(layer.scales.shape[-1] * layer.group_size if "scales" in layer else layer.weight.shape[-1])
