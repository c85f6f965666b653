"""A step: rows of a few tokens each go through the layers together, and a chunk of a prompt goes alone."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import mlx.core as mx
import numpy as np
from mlx import nn

from lungfish.engine import patches
from lungfish.engine.architecture.attention import Attention
from lungfish.engine.architecture.recurrence import GatedDelta
from lungfish.engine.arrays import joined
from lungfish.engine.backends.mlx_ops.attention import LONGEST_DRAFT, Span, most_packed
from lungfish.engine.backends.mlx_ops.coverage import require_ops
from lungfish.engine.backends.mlx_ops.grouping import MOST_STACKED, Stacks, runs_of
from lungfish.engine.backends.mlx_ops.layers import LayerOps, Run, Step
from lungfish.engine.backends.mlx_ops.merging import Room
from lungfish.engine.backends.mlx_ops.pacing import Pacer
from lungfish.engine.backends.mlx_ops.products import looked_up, normed, product
from lungfish.engine.errors import UnsupportedError
from lungfish.engine.forward.batch import Batch, Forward, Output, Replay, Row, Tap
from lungfish.engine.forward.tuned import described, misfit_of
from lungfish.engine.state import Buffers, Layout

_KEPT_SHAPES = 32
_SCORE_COPIES = 2  # Masking them and their softmax each write to a new array, unless they can reuse the last.


class MlxForward(Forward):
    steps = "fast"
    replays = True

    def __init__(self, model: nn.Module, layout: Layout, room: int) -> None:
        """It holds at most `room` bytes of weights twice while it joins them. Raises UnsupportedError before that."""
        self._decoder = decoder = described(model, layout)
        require_ops(decoder)
        self._dtype = normed(looked_up(decoder.embedding, mx.array([0])), decoder.norm).dtype
        states = layout.new_state().layers
        if misfit := misfit_of(decoder, Buffers([state.like for state in states], 0, range(0)), self._dtype):
            raise UnsupportedError(misfit)
        self.moved_per_sequence = MOST_STACKED * max(state.size().per_token for state in states)
        if decoder.quantised_kv and most_packed():
            heads = max(it.heads for it in decoder.mixers if isinstance(it, Attention))
            self.draft_scores_per_pair = _SCORE_COPIES * heads * self._dtype.size
        shared = Room(room)
        layers = [LayerOps(layer, decoder.slots, self._dtype, shared) for layer in decoder.layers]
        self._uncompiled = [layer.runner(compiled=False) for layer in layers]
        self._compiled: Callable[[tuple[int, ...]], list[Run]] = lru_cache(_KEPT_SHAPES)(
            lambda shape: [layer.runner(compiled=True) for layer in layers]
        )
        self._taps = max((it.taps for it in decoder.mixers if isinstance(it, GatedDelta)), default=1)
        self._stacks = Stacks()
        self._pacer = Pacer(len(layers))

    def compute(self, batch: Batch, tap: Tap | None) -> Output:
        stream, length = self._embedded(batch.inputs), batch.rows[0].length
        if batch.hidden is not None:
            stream = self._fused(stream, self._embedded(batch.hidden))
        together = length <= LONGEST_DRAFT and all(row.length == length and row.wants_logits for row in batch.rows)
        groups = [(batch.rows, slice(0, len(stream)))] if together else [([row], at) for row, at in batch.spans()]
        results, replays = [], []
        for rows, span in groups:
            own = stream if together else stream[span]
            result, replay = self._hidden(own, rows, tap, span.start, decoding=together, drafted=batch.drafted)
            results.append(result)
            replays.append(replay)

        def replay_all(kept: Sequence[int]) -> None:
            for replay, own in zip(replays, [kept] if together else [[count] for count in kept], strict=True):
                replay(own)

        asked = batch.asked(hidden := joined(results))
        # Evaluating only the state spares the end of the last layer.
        state = [array for row in batch.rows if not row.wants_logits for array in row.state.arrays()]
        return Output(None if asked is None else product(asked, self._decoder.head), hidden, state, replay_all)

    def separate(self) -> None:
        self._pacer.forget()
        self._stacks.separate()

    def _embedded(self, inputs: mx.array) -> mx.array:
        if inputs.ndim == 1:
            return looked_up(self._decoder.embedding, inputs)
        if inputs.shape[1:] != (self._decoder.width,):
            raise ValueError(f"Embeddings need {self._decoder.width} features, not {inputs.shape[1:]}.")
        return inputs.astype(self._dtype)

    def _fused(self, embedded: mx.array, hidden: mx.array) -> mx.array:
        fusion = self._decoder.fusion
        assert fusion
        halves = [normed(embedded, fusion.embedding_norm), normed(hidden, fusion.hidden_norm)]
        return product(mx.concatenate(halves, axis=1), fusion.projection).astype(self._dtype)

    def _hidden(
        self, stream: mx.array, rows: Sequence[Row], tap: Tap | None, first: int, decoding: bool, drafted: bool
    ) -> tuple[mx.array, Replay]:
        """The rows have one length. They take the layers in order of capacity, which puts those that stack together."""
        order = sorted(range(len(rows)), key=lambda number: rows[number].state.capacity)
        states, length = [rows[number].state for number in order], rows[0].length
        runs = runs_of(states)
        spans = [Span([state.computed for state in run], length) for run in runs]
        positions = [rows[number].state.computed + rows[number].shift for number in order]
        starts = mx.array(positions if rows[0].grid is None else rows[0].grid, mx.int32)
        step = Step(starts, spans, [] if drafted else None)
        places = None
        if order != sorted(order):
            places = np.arange(len(stream), dtype=np.uint32).reshape(-1, length)[order].ravel()

        def arranged(tokens: mx.array) -> mx.array:
            return tokens if places is None else tokens[mx.array(places)]

        def restored(tokens: mx.array) -> mx.array:
            return tokens if places is None else tokens[mx.array(places.argsort().astype(np.uint32))]

        stream = arranged(stream)
        layers = self._compiled((len(rows), length)) if decoding else self._uncompiled
        for number, (layer, holders) in enumerate(zip(layers, self._stacks.holders(runs), strict=True)):
            caches = [states[0].layers[number].cache] if len(rows) == 1 else []
            stream = patches.as_layer([stream, *caches], partial(layer, stream, step, holders))
            if tap:
                stream = arranged(tap(number, first, restored(stream)).astype(self._dtype))
            elif decoding:
                self._pacer.after_layer(number, stream)
        return normed(restored(stream), self._decoder.norm), partial(self._replay, step, order, length)

    def _replay(self, step: Step, order: list[int], length: int, kept: Sequence[int]) -> None:
        """The step has left the state of all its tokens, so only a wrong draft needs this."""
        if step.replays and min(kept) < length:
            counts = np.array(kept)[order, None]
            right, last = np.arange(length) < counts, (counts + np.arange(self._taps - 1)).astype(np.uint32)
            arguments = mx.array(right), mx.array(last[..., None])  # type: ignore[arg-type]
            mx.async_eval([replay(*arguments) for replay in step.replays])  # type: ignore[no-untyped-call]
