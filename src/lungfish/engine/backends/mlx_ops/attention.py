"""An attention layer: pure functions before and after, and between them the part that changes shape at every step."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import quantized_scaled_dot_product_attention
from numpy.typing import NDArray

from lungfish.engine.architecture.attention import Attention
from lungfish.engine.architecture.weights import Quantisation
from lungfish.engine.arrays import joined, on_cuda
from lungfish.engine.backends.mlx_ops.merging import Room
from lungfish.engine.backends.mlx_ops.products import Projections, normed
from lungfish.engine.forward.rotation import on_grid
from lungfish.engine.state.kinds import LayerState
from lungfish.engine.state.stack import Stack

LONGEST_DRAFT = 16


def most_packed() -> int:
    """The longest row that reads quantised KV as it is, and so holds its scores.

    For a longer one a layer's KV is unpacked, which lets a fused kernel attend. CUDA's quantised products refuse a
    slice of a buffer, so there it always is.
    """
    return 0 if on_cuda() else LONGEST_DRAFT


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
    def __init__(self, attention: Attention, form: Quantisation | None, dtype: mx.Dtype, room: Room) -> None:
        """`form` is that of its KV."""
        self._attention = attention
        self._packing: dict[str, Any] = {"group_size": form.group_size, "bits": form.bits} if form else {}
        self._most_packed = most_packed()
        self._inputs = Projections(attention.inputs, dtype, room)
        self._output = Projections([attention.output], dtype, room)
        assert attention.rotary
        self._rotary = rotary = attention.rotary
        self._periods = mx.reciprocal(rotary.frequencies)
        self._gains = mx.where(mx.arange(attention.head_size) < rotary.size, rotary.gain, 1).astype(dtype)
        mx.eval(self._periods, self._gains)

    def heads(self, x: mx.array, starts: mx.array) -> tuple[list[mx.array], list[mx.array]]:
        """Queries and then KV as it is kept, of shape (sequences, heads, length, size). Beside them, any gate.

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
        queries, keys = (self._rotated(it.swapaxes(1, 2), starts) for it in (queries, keys))
        kv = [keys, values.swapaxes(1, 2)]
        if self._packing:
            kv = [part for it in kv for part in mx.quantize(it, **self._packing)]
        return [queries, *kv], gate

    def attend(self, heads: list[mx.array], spans: list[Span], holders: Sequence[LayerState | Stack]) -> mx.array:
        """Appends to the KV of each span, which takes the next few of the sequences."""
        cuts = list(accumulate(span.count for span in spans[:-1]))
        parts = zip(*(mx.split(it, cuts) for it in heads), strict=True) if cuts else [heads]
        results = []
        for span, holder, (queries, *new) in zip(spans, holders, parts, strict=True):
            buffers = list(map(span.written, holder.held(), new))
            holder.hold(buffers)
            results.append(self._attended(queries, [buffer[:, :, : span.end] for buffer in buffers], span.mask))
        return joined(results)

    def output(self, attended: mx.array, gate: mx.array | None = None) -> mx.array:
        attended = attended.swapaxes(1, 2)
        if gate is not None:
            attended = attended * mx.sigmoid(gate)
        return self._output(attended.reshape(-1, self._attention.output.columns))[0]

    def _attended(self, queries: mx.array, kv: list[mx.array], mask: mx.array | str | None) -> mx.array:
        scale, packing = self._attention.scale, self._packing
        if packing:
            packed = kv[:3], kv[3:]
            if queries.shape[2] <= self._most_packed:
                result: mx.array = quantized_scaled_dot_product_attention(queries, *packed, scale, mask, **packing)
                return result
            kv = [mx.dequantize(codes, scales, minima, **packing) for codes, scales, minima in packed]
        keys, values = kv
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)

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
