"""Attention KV, which has one row for each token and so can be cut anywhere."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

Cache = Any  # One of mlx-lm's cache objects. They share no base class.
KV = list[mx.array]  # Of one layer: keys and values, or the three parts of each when they are quantised.
Make = Callable[[tuple[int, ...], mx.Dtype], mx.array]

TOKENS = 2  # The axis, in (batch, heads, tokens, features).


def of(cache: Cache) -> KV:
    if cache.keys is None:
        return []
    return [cache.keys, cache.values] if isinstance(cache.keys, mx.array) else [*cache.keys, *cache.values]


def install(cache: Cache, kv: KV) -> None:
    half = len(kv) // 2
    cache.keys, cache.values = kv if half == 1 else (tuple(kv[:half]), tuple(kv[half:]))


def length(kv: KV) -> int:
    return kv[0].shape[TOKENS] if kv else 0


def view(kv: KV, start: int, end: int) -> KV:
    return kv if (start, end) == (0, length(kv)) else [array[:, :, start:end] for array in kv]


def cut(kv: KV, start: int, end: int) -> KV:
    """Once evaluated, the result no longer keeps the larger buffers alive."""
    return [mx.contiguous(array) for array in view(kv, start, end)]


def blank(like: KV, tokens: int, make: Make = mx.zeros) -> KV:
    return [make((*array.shape[:TOKENS], tokens, array.shape[-1]), array.dtype) for array in like]


def join(parts: Sequence[KV]) -> KV:
    """Gives new array objects even for one part, since a cache writes into those that it is given."""
    if len(parts) == 1:
        return [mx.contiguous(array) for array in parts[0]]
    return [mx.concatenate(list(pieces), axis=TOKENS) for pieces in zip(*parts, strict=True)]
