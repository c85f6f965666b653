"""RoPE on MLX's own op, for an image whose tokens have a position on each of three axes."""

from collections.abc import Callable

import mlx.core as mx

from lungfish.engine.architecture.attention import axes_of


def on_grid(
    rope: Callable[[mx.array, mx.array], mx.array], x: mx.array, grid: mx.array, size: int, sections: tuple[int, int]
) -> mx.array:
    """x is (1, heads, tokens, features), of which `size` turn. `rope` takes an offset for each of a batch."""
    axes = mx.array(2 * axes_of(size // 2, sections) + [0] * (x.shape[-1] - size))
    time, row, column = (rope(x.swapaxes(0, 2), mx.contiguous(grid[:, axis])) for axis in range(3))
    return mx.where(axes == 1, row, mx.where(axes == 2, column, time)).swapaxes(0, 2)
