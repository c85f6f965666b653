"""Attention KV, which has one row for each token and so can be cut anywhere.

A layer's pages are its arrays in a flat list: keys and values, or the three parts of each when they are quantised.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mlx.core as mx

from lungfish.memory import malloc

Cache = Any  # One of mlx-lm's cache objects. They share no base class.
Pages = list[mx.array]
Make = Callable[[tuple[int, ...], mx.Dtype], mx.array]

TOKENS = 2  # The axis, in (batch, heads, tokens, features).


def pages_of(cache: Cache) -> Pages:
    if cache.keys is None:
        return []
    return [cache.keys, cache.values] if isinstance(cache.keys, mx.array) else [*cache.keys, *cache.values]


def install(cache: Cache, pages: Pages) -> None:
    half = len(pages) // 2
    cache.keys, cache.values = pages if half == 1 else (tuple(pages[:half]), tuple(pages[half:]))


def length(pages: Pages) -> int:
    return pages[0].shape[TOKENS] if pages else 0


def nbytes(arrays: Iterable[mx.array]) -> int:
    return sum(array.nbytes for array in arrays)


def view(pages: Pages, start: int, end: int) -> Pages:
    return pages if (start, end) == (0, length(pages)) else [page[:, :, start:end] for page in pages]


def cut(pages: Pages, start: int, end: int) -> Pages:
    """Once evaluated, the result no longer keeps the larger buffers alive."""
    return [mx.contiguous(page) for page in view(pages, start, end)]


def blank(like: Pages, tokens: int, make: Make = mx.zeros) -> Pages:
    return [make((*page.shape[:TOKENS], tokens, page.shape[-1]), page.dtype) for page in like]


def join(parts: Sequence[Pages]) -> Pages:
    """Gives new array objects even for one part, since a cache writes into those that it is given."""
    if len(parts) == 1:
        return [mx.contiguous(page) for page in parts[0]]
    return [mx.concatenate(list(pieces), axis=TOKENS) for pieces in zip(*parts, strict=True)]


def settle(arrays: list[mx.array]) -> None:
    """Evaluates, and waits until the inputs are freed, which on a GPU comes a little later."""
    expect(2 * nbytes(arrays))  # Their blank parts are made first, and then copied in.
    mx.eval(arrays)
    mx.synchronize()


def on_cpu() -> bool:
    return bool(mx.default_device() == mx.cpu)


def expect(size: int) -> None:
    """Raises MemoryError ahead of a refused allocation. On a GPU MLX raises by itself, but on CPU it crashes."""
    if on_cpu():
        malloc.require(size)
