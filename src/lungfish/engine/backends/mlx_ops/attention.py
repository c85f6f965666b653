"""An attention layer: pure functions before and after, and between them the part that changes shape at every step."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from lungfish.engine.architecture.attention import Attention
from lungfish.engine.arrays import joined
from lungfish.engine.backends.mlx_ops.products import Projections, normed, product
from lungfish.engine.forward.rotation import on_grid
from lungfish.engine.state.kinds import LayerState
from lungfish.engine.state.stack import Stack


class Span:
    """Where one step writes and reads in the KV of sequences that are stacked, or of one. All layers share it."""

    def __init__(self, starts: Sequence[int], length: int) -> None:
        self.count = len(starts)
        self.end = max(starts) + length
        self.mask: mx.array | str | None = "causal" if length > 1 else None
        self._start = starts[0]
        self._places: mx.array | None = None
        if len(set(starts)) > 1:
            places = np.add.outer(starts, np.arange(length))[:, None, :, None]
            visible: NDArray[Any] = np.arange(self.end) <= places
            self._places, self.mask = mx.array(places.astype(np.uint32)), mx.array(visible)

    def written(self, buffer: mx.array, new: mx.array) -> mx.array:
        if self._places is not None:
            return mx.put_along_axis(buffer, self._places, new, axis=2)
        buffer[:, :, self._start : self.end] = new
        return buffer


class AttentionOps:
    def __init__(self, attention: Attention, dtype: mx.Dtype, room: int) -> None:
        self._attention = attention
        self._inputs = Projections(attention.inputs, room)
        assert attention.rotary
        self._rotary = rotary = attention.rotary
        self._periods = mx.reciprocal(rotary.frequencies)
        self._gains = mx.where(mx.arange(attention.head_size) < rotary.size, rotary.gain, 1).astype(dtype)
        mx.eval(self._periods, self._gains)

    def heads(self, x: mx.array, starts: mx.array) -> list[mx.array]:
        """Queries, keys and values of shape (sequences, heads, length, size), and then any gate.

        `starts` has each sequence's position. For a chunk of an image it is the row's `grid` instead.
        """
        attention = self._attention
        counts = attention.heads, attention.kv_heads, attention.kv_heads
        sequences = len(starts) if starts.ndim == 1 else 1
        step = sequences, len(x) // sequences
        queries, keys, values = (it.reshape(*step, n, -1) for it, n in zip(self._inputs(x), counts, strict=True))
        gate = []
        if attention.gated:
            queries, *gate = mx.split(queries, 2, axis=-1)
        if attention.query_norm:
            queries = normed(queries, attention.query_norm)
        if attention.key_norm:
            keys = normed(keys, attention.key_norm)
        return [*(self._rotated(it.swapaxes(1, 2), starts) for it in (queries, keys)), values.swapaxes(1, 2), *gate]

    def attend(self, heads: list[mx.array], spans: list[Span], holders: Sequence[LayerState | Stack]) -> mx.array:
        """Appends to the KV of each span, which takes the next few of the sequences."""
        cuts = list(accumulate(span.count for span in spans[:-1]))
        parts = zip(*(mx.split(it, cuts) for it in heads), strict=True) if cuts else [heads]
        results = []
        for span, holder, (queries, *new) in zip(spans, holders, parts, strict=True):
            buffers = list(map(span.written, holder.held(), new))
            holder.hold(buffers)
            keys, values = (buffer[:, :, : span.end] for buffer in buffers)
            scale = self._attention.scale
            results.append(mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=span.mask))
        return joined(results)

    def output(self, attended: mx.array, gate: mx.array | None = None) -> mx.array:
        attended = attended.swapaxes(1, 2)
        if gate is not None:
            attended = attended * mx.sigmoid(gate)
        return product(attended.reshape(-1, self._attention.output.columns), self._attention.output)

    def _rotated(self, x: mx.array, starts: mx.array) -> mx.array:
        rotary = self._rotary
        if rotary.gain != 1:
            x = x * self._gains
        return (
            self._rope(x, starts) if starts.ndim == 1 else on_grid(self._rope, x, starts, rotary.size, rotary.sections)
        )

    def _rope(self, x: mx.array, offset: mx.array) -> mx.array:
        size = self._rotary.size
        return mx.fast.rope(x, size, traditional=False, base=None, scale=1, offset=offset, freqs=self._periods)
