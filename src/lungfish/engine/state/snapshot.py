"""A copy of the state that cannot be cut back, in the form that the prompt cache stores.

It takes a cache object's attributes as they are, so it needs no knowledge of the class.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx


class OpaqueError(Exception):
    """A cache holds something other than arrays and plain values."""


@dataclass(frozen=True)
class Snapshot:
    position: int
    outline: Any  # JSON: each cache's attributes, with an index into `arrays` in place of each array.
    arrays: list[mx.array]


def arrays_in(value: object) -> Iterator[mx.array]:
    match value:
        case mx.array():
            yield value
        case list() | tuple():
            for item in value:
                yield from arrays_in(item)
        case dict():
            yield from arrays_in(list(value.values()))


def outline_of(value: object, arrays: list[mx.array]) -> Any:
    """Adds the value's arrays to `arrays`. Once evaluated, they keep no larger buffer alive."""
    match value:
        case mx.array():
            arrays.append(mx.contiguous(value))
            return {"array": len(arrays) - 1}
        case None | bool() | int() | float() | str():
            return value
        case list() if type(value) is list:
            return [outline_of(item, arrays) for item in value]
        case tuple() if type(value) is tuple:
            return {"tuple": [outline_of(item, arrays) for item in value]}
        case dict() if type(value) is dict and all(isinstance(name, str) for name in value):
            return {"dict": {name: outline_of(item, arrays) for name, item in value.items()}}
    raise OpaqueError(f"a cache holds a {type(value).__name__}")


def from_outline(outline: Any, arrays: list[mx.array]) -> Any:
    match outline:
        case {"array": index}:
            # A new object on the same buffer: whoever writes to it first makes a copy.
            return mx.contiguous(arrays[index])
        case {"tuple": items}:
            return tuple(from_outline(item, arrays) for item in items)
        case {"dict": items}:
            return {name: from_outline(item, arrays) for name, item in items.items()}
        case list():
            return [from_outline(item, arrays) for item in outline]
    return outline
