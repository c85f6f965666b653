"""State that cannot be cut back: recurrent layers, sliding windows, and cache classes that we do not know.

A snapshot takes a cache object's attributes as they are, so it needs no knowledge of the class.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import RotatingKVCache

from lungfish.engine.state.pages import TOKENS, Cache


class OpaqueError(Exception):
    """A cache holds something other than arrays and plain values."""


@dataclass(frozen=True)
class Snapshot:
    position: int
    outline: Any  # JSON: each cache's attributes, with an index into `arrays` in place of each array.
    arrays: list[mx.array]


def capture(caches: Sequence[Cache], position: int) -> Snapshot:
    """Costs nothing until its arrays are evaluated, and from then on keeps no larger buffer alive."""
    arrays: list[mx.array] = []
    return Snapshot(position, [_outline(_attributes(cache), arrays) for cache in caches], arrays)


def apply(snapshot: Snapshot, caches: Sequence[Cache]) -> None:
    for cache, outline in zip(caches, snapshot.outline, strict=True):
        vars(cache).update(_fill(outline, snapshot.arrays))


def arrays_in(value: object) -> Iterator[mx.array]:
    match value:
        case mx.array():
            yield value
        case list() | tuple():
            for item in value:
                yield from arrays_in(item)
        case dict():
            yield from arrays_in(list(value.values()))


def _attributes(cache: Cache) -> dict[str, Any]:
    if not hasattr(cache, "__dict__") or any(getattr(kind, "__slots__", ()) for kind in type(cache).__mro__):
        raise OpaqueError(f"{type(cache).__name__} hides its attributes")
    attributes = dict(vars(cache))
    if type(cache) is RotatingKVCache and cache.keys is not None:
        keys, values = _window(cache, cache.keys), _window(cache, cache.values)
        attributes |= {"keys": keys, "values": values, "_idx": keys.shape[TOKENS]}
    return attributes


def _window(cache: Cache, buffer: mx.array) -> mx.array:
    """The window in order, without the spare room of a young cache or the surplus that a prefill chunk leaves."""
    ordered = cache._temporal_order(buffer)
    window: mx.array = cache._trim(ordered.shape[TOKENS] - cache.max_size, ordered)
    return window


def _outline(value: object, arrays: list[mx.array]) -> Any:
    match value:
        case mx.array():
            arrays.append(mx.contiguous(value))
            return {"array": len(arrays) - 1}
        case None | bool() | int() | float() | str():
            return value
        case list() if type(value) is list:
            return [_outline(item, arrays) for item in value]
        case tuple() if type(value) is tuple:
            return {"tuple": [_outline(item, arrays) for item in value]}
        case dict() if type(value) is dict and all(isinstance(name, str) for name in value):
            return {"dict": {name: _outline(item, arrays) for name, item in value.items()}}
    raise OpaqueError(f"a cache holds a {type(value).__name__}")


def _fill(outline: Any, arrays: list[mx.array]) -> Any:
    match outline:
        case {"array": index}:
            # A new object on the same buffer: MLX copies it before a layer's first write.
            return mx.contiguous(arrays[index])
        case {"tuple": items}:
            return tuple(_fill(item, arrays) for item in items)
        case {"dict": items}:
            return {name: _fill(item, arrays) for name, item in items.items()}
        case list():
            return [_fill(item, arrays) for item in outline]
    return outline
