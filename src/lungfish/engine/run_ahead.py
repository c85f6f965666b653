"""Limits how many of a step's layers MLX queues ahead of the device.

MLX allocates an op's output when it queues the op, and frees its inputs only when a whole batch of ops is done. Left
alone it queues several layers ahead of the device, so the peak of a step depends on which of the two is faster.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import mlx.core as mx

from lungfish.engine import patches
from lungfish.engine.state import State
from lungfish.engine.state.kinds import LayerState


def held_by_mlx() -> int:
    return mx.get_active_memory() + mx.get_cache_memory()


class RunAheadLimiter:
    def __init__(self, depth: int, states: list[LayerState], private_caches: bool) -> None:
        """Each of `states` is compacted after its layer if caches are private, and otherwise after the last layer."""
        self.layers = 0  # How many it has seen.
        self.recurrent = 0  # What MLX's memory grew by in recurrent layers. It is exact at a depth of 1.
        self._depth = depth
        self._private_caches = private_caches
        self._waiting = {id(state.cache): state for state in states}
        self._just_used: list[LayerState] = []
        self._recurrent_caches = {id(state.cache) for state in states if state.recurrent}
        self._before_recurrent: int | None = None
        self._queued: deque[list[mx.array]] = deque()

    def enter_layer(self, arguments: list[Any], run: Callable[[], Any]) -> Any:
        """Queues a layer's inputs, and so the layer before it. The last layer's output stays lazy, as prefill wants."""
        self.layers += 1
        arrays = [value for value in arguments if isinstance(value, mx.array)]
        arrays += [array for state in self._just_used for array in state.compact()]
        if self._private_caches:
            self._just_used = [self._waiting.pop(id(value)) for value in arguments if id(value) in self._waiting]
        mx.async_eval(arrays)  # type: ignore[no-untyped-call]
        self._queued.append(arrays)
        if len(self._queued) >= self._depth:
            mx.eval(self._queued.popleft())
            if self._depth == 1:
                mx.synchronize()  # Only now are the layer's buffers back in the pool.
        self._tally(recurrent_next=any(id(value) in self._recurrent_caches for value in arguments))
        return run()

    def finish(self) -> None:
        self._queued.clear()
        for state in [*self._just_used, *self._waiting.values()]:
            mx.eval(state.compact())
        self._tally(recurrent_next=False)

    def _tally(self, recurrent_next: bool) -> None:
        if self._before_recurrent is not None:
            self.recurrent += held_by_mlx() - self._before_recurrent
        self._before_recurrent = held_by_mlx() if recurrent_next else None


@contextmanager
def limit_run_ahead(model: Any, depth: int, prefilling: Sequence[State] = ()) -> Iterator[RunAheadLimiter]:
    """At most `depth` of the model's layers hold their scratch at once, and none is left in `prefilling` afterwards."""
    # With fewer caches than layers, a later layer may read an earlier one's, and needs it whole.
    private = all(len(state.layers) == len(model.layers) for state in prefilling)
    to_compact = [layer for state in prefilling for layer in state.layers if layer.needs_snapshots]
    limiter = RunAheadLimiter(depth, to_compact, private)
    with patches.around_layers(model, limiter.enter_layer) if depth < len(model.layers) else nullcontext():
        yield limiter
    if prefilling:
        limiter.finish()
        mx.eval([state.arrays() for state in prefilling])
