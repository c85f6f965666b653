"""Holds a step to a few layers at a time.

MLX allocates an op's output when it queues the op, and frees its inputs only when a whole batch of ops is done. Left
alone it queues several layers ahead of the device, so the peak of a step depends on which of the two is faster.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from lungfish.engine import patches
from lungfish.engine.state.kinds import LayerState
from lungfish.engine.state.sequence import State
from lungfish.engine.state.snapshot import OpaqueError


def held_by_mlx() -> int:
    return mx.get_active_memory() + mx.get_cache_memory()


class RunAheadLimiter:
    def __init__(self, depth: int, to_shed: list[LayerState], private_caches: bool) -> None:
        self.layers = 0
        self.recurrent = 0  # What MLX's holdings grew by in recurrent layers. It is exact at a depth of 1.
        self._before_recurrent: int | None = None
        self._depth = depth
        self._unshed = {id(held.cache): held for held in to_shed}
        self._private_caches = private_caches
        self._last_caches: list[LayerState] = []
        self._queued: deque[list[mx.array]] = deque()

    def enter_layer(self, arguments: list[Any], run: Callable[[], Any]) -> Any:
        """Queues the layer before this one. Going by inputs leaves the last layer's output lazy, as prefill wants."""
        self.layers += 1
        arrays = [value for value in arguments if isinstance(value, mx.array)] + _shed(self._last_caches)
        if self._private_caches:
            self._last_caches = [self._unshed.pop(id(value)) for value in arguments if id(value) in self._unshed]
        mx.async_eval(arrays)  # type: ignore[no-untyped-call]
        self._queued.append(arrays)
        if len(self._queued) >= self._depth:
            mx.eval(self._queued.popleft())
            if self._depth == 1:
                mx.synchronize()  # Only now are the layer's buffers back in the pool.
        self._tally(recurrent_next=any(isinstance(value, ArraysCache) for value in arguments))
        return run()

    def _tally(self, recurrent_next: bool) -> None:
        if self._before_recurrent is not None:
            self.recurrent += held_by_mlx() - self._before_recurrent
        self._before_recurrent = held_by_mlx() if recurrent_next else None

    def finish(self) -> None:
        self._queued.clear()
        for held in [*self._last_caches, *self._unshed.values()]:
            mx.eval(_shed([held]))
        self._tally(recurrent_next=False)


@contextmanager
def limit_run_ahead(model: Any, depth: int, prefilling: Sequence[State] = ()) -> Iterator[RunAheadLimiter]:
    """At most `depth` of the model's layers hold their scratch at once, and none is left in `prefilling` afterwards."""
    # With fewer caches than layers, a later layer may read an earlier one's, and needs it whole.
    private = all(len(state.layers) == len(model.layers) for state in prefilling)
    limiter = RunAheadLimiter(
        depth, [layer for state in prefilling for layer in state.layers if layer.needs_snapshots], private
    )
    with patches.around_layers(model, limiter.enter_layer) if depth < len(model.layers) else nullcontext():
        yield limiter
    if prefilling:
        limiter.finish()
        mx.eval([state.arrays() for state in prefilling])


def _shed(layers: Iterable[LayerState]) -> list[mx.array]:
    """A chunk leaves its whole length in each window, and behind each convolution's view of its last few inputs."""
    arrays: list[mx.array] = []
    for layer in layers:
        with suppress(OpaqueError):
            arrays += layer.shed()
    return arrays
