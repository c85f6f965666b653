"""mlx-lm's model, called for each sequence. It serves any model, and is the reference for the faster ways."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import count
from typing import Any

import mlx.core as mx
from mlx import nn

from lungfish.engine import patches
from lungfish.engine.architecture.qwen3_5 import sections_of
from lungfish.engine.arrays import joined
from lungfish.engine.forward.batch import Batch, Forward, Output, Row, Tap
from lungfish.engine.forward.replay import Recording, mixers_of
from lungfish.engine.forward.rotation import on_grid
from lungfish.messages.status import Steps


class PlainForward(Forward):
    steps: Steps = "one at a time"

    def __init__(self, model: nn.Module, replays: bool = False) -> None:
        self.replays = replays
        self.most_absorbed = patches.absorb_short_steps(model)
        self._model = model
        self._mixers = mixers_of(model) if replays else []
        self._final_norm = getattr(getattr(model, "model", None), "norm", None)

    def compute(self, batch: Batch, tap: Tap | None) -> Output:
        inputs, logits, hidden, state, recordings = self._inputs(batch), [], [], [], []
        for row, span in batch.spans():
            recordings.append(self._recording(batch, [row]))
            with with_images(self._model, [row]), recordings[-1].running():
                own, normed = self._call(inputs[span][None], row.state.caches(), tap, span.start)
            hidden += normed
            # Without logits, evaluating the state spares the vocabulary head.
            state += row.state.side_arrays() if row.wants_logits else row.state.arrays()
            if row.wants_logits:
                logits.append(own[-1:] if batch.last_only else own)

        def replay(kept: Sequence[int]) -> None:
            for recording, tokens in zip(recordings, kept, strict=True):
                recording.replay([tokens])

        return Output(joined(logits) if logits else None, joined(hidden) if hidden else None, state, replay)

    def _inputs(self, batch: Batch) -> mx.array:
        return batch.inputs if batch.hidden is None else self._model.fused(batch.inputs, batch.hidden)

    def _recording(self, batch: Batch, rows: Sequence[Row]) -> Recording:
        return Recording(self._mixers if batch.drafted else [], rows)

    def _call(
        self, inputs: mx.array, caches: list[Any], tap: Tap | None, first: int = 0
    ) -> tuple[mx.array, list[mx.array]]:
        """From inputs of shape (sequences, length), or their embeddings, to a row of logits for each token.

        Beside them it gives what the final norm did, if the model has one under the usual name.
        """
        numbers, hidden = count(), []

        def note(norm: Callable[..., mx.array], *arguments: Any) -> mx.array:
            result = norm(*arguments)
            hidden.append(result.flatten(0, -2))
            return result

        def hook(tap: Tap, _: list[Any], run: Callable[[], Any]) -> Any:
            result = run()
            stream, *rest = result if isinstance(result, tuple) else (result,)
            if not isinstance(stream, mx.array) or stream.shape[:-1] != inputs.shape[:2]:
                return result  # This is not a residual stream with a row for each token.
            stream = tap(next(numbers), first, stream.flatten(0, 1)).reshape(stream.shape)
            return (stream, *rest) if isinstance(result, tuple) else stream

        with (
            patches.around_layers(self._model, partial(hook, tap)) if tap else nullcontext(),
            patches.around_calls([(self._final_norm, note)] if isinstance(self._final_norm, nn.Module) else []),
        ):
            if inputs.ndim == 2:
                logits: mx.array = self._model(inputs, cache=caches)
            else:
                logits = self._model(no_ids(inputs), cache=caches, input_embeddings=inputs)
        return logits.flatten(0, 1), hidden


def no_ids(embeddings: mx.array) -> mx.array:
    """Gemma 4 also looks up an input for each layer, which for an image is that of token 0."""
    return mx.zeros(embeddings.shape[:2], mx.uint32)


def with_images(model: nn.Module, rows: Sequence[Row]) -> AbstractContextManager[object]:
    """Surrounds one call of the model for these rows. mlx-lm takes neither positions nor a mask."""
    if rows[0].mutual:
        return patches.seeing_ahead(model)
    if rows[0].grid is not None:
        grid, sections = mx.array(rows[0].grid), sections_of(model)
        return patches.around_rope(model, lambda rope, x, offset: on_grid(rope, x, grid, rope.dims, sections))
    if any(row.shift for row in rows):
        shifts = mx.array([row.shift for row in rows])
        return patches.around_rope(model, lambda rope, x, offset: rope(x, offset + shifts))
    return nullcontext()
