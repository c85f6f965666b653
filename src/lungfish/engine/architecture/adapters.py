"""The adapters of matrices with one input, joined into one that takes only two products."""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx

from lungfish.engine.architecture.weights import Adapter, Linear
from lungfish.engine.arrays import nbytes
from lungfish.engine.errors import UnsupportedError

_RANK_STEP = 16  # Kernels take a matrix's columns in such steps.


def joined_weights(linears: Sequence[Linear], rows: int, dtype: mx.Dtype, rank_step: int = 1) -> list[mx.array]:
    """`down` and `up`, for a result of that many rows which starts with theirs. They are lazy, and hold the scales."""
    firsts = accumulate((linear.rows for linear in linears), initial=0)
    placed = [(it.adapter, first) for it, first in zip(linears, firsts, strict=False) if it.adapter]
    if not placed:
        return []
    stack, rank = linears[0].weight.shape[:-2], sum(adapter.down.rows for adapter, _ in placed)
    rank += -rank % rank_step
    down, up = mx.zeros((*stack, rank, linears[0].columns), dtype), mx.zeros((*stack, rows, rank), dtype)
    taken = 0
    for adapter, first in placed:
        own = slice(taken, taken := taken + adapter.down.rows)
        down[..., own, :] = adapter.down.weight
        up[..., first : first + adapter.up.rows, own] = adapter.scale * adapter.up.weight
    return [down, up]


class JoinedAdapters:
    """Each is made once, so that its weights keep their addresses. Together they take at most `room` bytes."""

    def __init__(self, dtype: mx.Dtype, room: int) -> None:
        self._dtype = dtype
        self._room = room
        self._made: dict[tuple[Linear, ...], Adapter] = {}

    def of(self, linears: tuple[Linear, ...]) -> Adapter | None:
        """For their results side by side. It has a scale of 1."""
        rows = sum(linear.rows for linear in linears)
        if linears not in self._made and (weights := joined_weights(linears, rows, self._dtype, _RANK_STEP)):
            self._room -= nbytes(weights)
            if self._room < 0:
                raise UnsupportedError("memory has no room for a copy of the adapter")
            mx.eval(weights)
            self._made[linears] = Adapter(Linear(weights[0]), Linear(weights[1]))
        return self._made.get(linears)
