"""Holds MLX to a few layers at a time.

MLX allocates an op's output when it queues the op, and frees its inputs only when a whole batch of ops is done. Left
alone it queues several layers ahead of the device, so the peak of a step depends on which of the two is faster.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import mlx.core as mx


class Pace:
    def __init__(self, depth: int) -> None:
        self.layers = 0
        self._depth = depth
        self._queued: deque[list[mx.array]] = deque()

    def enter_layer(self, inputs: list[mx.array]) -> None:
        """Queues the layer before this one. Going by inputs leaves the last layer's output lazy, as prefill wants."""
        self.layers += 1
        mx.async_eval(inputs)
        self._queued.append(inputs)
        if len(self._queued) >= self._depth:
            mx.eval(self._queued.popleft())
            if self._depth == 1:
                mx.synchronize()  # Only now are the layer's buffers back in the pool.


_current: list[Pace] = []


@contextmanager
def paced(model: Any, depth: int) -> Iterator[Pace]:
    """At most `depth` of the model's layers hold their scratch at once."""
    pace = Pace(depth)
    layers = [(layer, type(layer)) for layer in model.layers] if depth < len(model.layers) else []
    _current.append(pace)
    for layer, kind in layers:
        object.__setattr__(layer, "__class__", _paced_kind(kind))
    try:
        yield pace
    finally:
        _current.pop()
        for layer, kind in layers:
            object.__setattr__(layer, "__class__", kind)


@cache
def _paced_kind(kind: type[Any]) -> type[Any]:
    """A subclass, since models read their layers' attributes and Python looks for `__call__` on the class."""

    def call(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        _current[-1].enter_layer([value for value in (*arguments, *keywords.values()) if isinstance(value, mx.array)])
        return kind.__call__(layer, *arguments, **keywords)

    return type(kind.__name__, (kind,), {"__call__": call})
