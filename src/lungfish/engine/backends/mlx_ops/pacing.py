"""Submits a decode step in parts, and keeps the host less than a whole step ahead of the device.

The device starts on the first part while the host describes the rest. It holds every buffer that a part reads until
that part is done, and MLX copies a buffer that is held before it writes to it. So a host that got a whole step ahead
would have all KV copied at every token.
"""

from collections import deque

import mlx.core as mx

_PARTS = 4


class Pacer:
    def __init__(self, layers: int) -> None:
        self._layers = layers
        self._ends = {-(-layers * part // _PARTS) for part in range(1, _PARTS + 1)}
        self._queued: deque[mx.array] = deque()

    def after_layer(self, number: int, stream: mx.array) -> None:
        if number + 1 not in self._ends:
            return
        # It waits for one part more than it must, since a part's buffers are let go a little after its result is in.
        if len(self._queued) >= max(1, len(self._ends) - 1):
            mx.eval(self._queued.popleft())
        if number + 1 < self._layers:  # The last part goes with the logits.
            mx.async_eval(stream)  # type: ignore[no-untyped-call]
        self._queued.append(stream)

    def forget(self) -> None:
        self._queued.clear()
