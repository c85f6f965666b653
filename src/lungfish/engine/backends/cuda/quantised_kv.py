"""Attention over quantised KV. mlx-lm's own hands MLX a slice of the cache, which its CUDA kernels refuse."""

from typing import Any

import mlx.core as mx
from mlx_lm.models import base

Quantised = tuple[mx.array, mx.array, mx.array]


def install() -> None:
    base.quantized_scaled_dot_product_attention = attend


def attend(
    queries: mx.array, keys: Quantised, values: Quantised, scale: float, mask: Any, group_size: int, bits: int
) -> mx.array:
    """Widens one layer at a time. That takes less memory than the scores would, and compiles nothing."""
    wide_keys, wide_values = (mx.dequantize(*parts, group_size=group_size, bits=bits) for parts in (keys, values))
    return mx.fast.scaled_dot_product_attention(queries, wide_keys, wide_values, scale=scale, mask=mask)
