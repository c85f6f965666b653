"""The adapters of matrices with one input, as one that a back end's kernels can multiply by."""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx

from lungfish.engine.architecture.weights import Adapter, Linear
from lungfish.engine.errors import UnsupportedError

_RANK_STEP = 16  # Kernels take a matrix's columns in such steps.


class JoinedAdapters:
    """Each is made once, so that its weights keep their addresses. Together they take at most `room` bytes."""

    def __init__(self, dtype: mx.Dtype, room: int) -> None:
        self._dtype = dtype
        self._room = room
        self._made: dict[tuple[Linear, ...], Adapter] = {}

    def of(self, linears: tuple[Linear, ...]) -> Adapter | None:
        """For their results side by side. It has a scale of 1."""
        if linears not in self._made and any(linear.adapter for linear in linears):
            self._made[linears] = self._joined(linears)
        return self._made.get(linears)

    def _joined(self, linears: Sequence[Linear]) -> Adapter:
        firsts = accumulate((linear.rows for linear in linears), initial=0)
        placed = [(it.adapter, first) for it, first in zip(linears, firsts, strict=False) if it.adapter]
        stack, rank = linears[0].weight.shape[:-2], sum(adapter.down.rows for adapter, _ in placed)
        rank += -rank % _RANK_STEP
        down = mx.zeros((*stack, rank, linears[0].columns), self._dtype)
        up = mx.zeros((*stack, sum(linear.rows for linear in linears), rank), self._dtype)
        self._room -= down.nbytes + up.nbytes
        if self._room < 0:
            raise UnsupportedError("memory has no room for a copy of the adapter")
        taken = 0
        for adapter, first in placed:
            own = slice(taken, taken := taken + adapter.down.rows)
            down[..., own, :] = adapter.down.weight
            up[..., first : first + adapter.up.rows, own] = adapter.scale * adapter.up.weight
        mx.eval(down, up)
        return Adapter(Linear(down), Linear(up))
