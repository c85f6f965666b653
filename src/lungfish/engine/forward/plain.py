"""mlx-lm's model, called for each sequence. It serves any model, and is the reference for the faster ways."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any

import mlx.core as mx
from mlx import nn

from lungfish.engine import patches
from lungfish.engine.arrays import joined
from lungfish.engine.forward.batch import Batch, Forward, Output, Tap
from lungfish.messages.status import Steps


class PlainForward(Forward):
    steps: Steps = "one at a time"

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def compute(self, batch: Batch, tap: Tap | None) -> Output:
        logits, state = [], []
        for row, span in batch.spans():
            own = self._call(batch.inputs[span][None], row.state.caches(), tap, span.start)
            # Without logits, evaluating the state spares the vocabulary head.
            state += row.state.side_arrays() if row.wants_logits else row.state.arrays()
            if row.wants_logits:
                logits.append(own)
        return Output(joined(logits) if logits else None, None, state)

    def _call(self, inputs: mx.array, caches: list[Any], tap: Tap | None, first: int = 0) -> mx.array:
        """From inputs of shape (sequences, length), or their embeddings, to a row of logits for each token."""
        numbers = count()

        def hook(tap: Tap, _: list[Any], run: Callable[[], Any]) -> Any:
            result = run()
            stream, *rest = result if isinstance(result, tuple) else (result,)
            if not isinstance(stream, mx.array) or stream.shape[:-1] != inputs.shape[:2]:
                return result  # This is not a residual stream with a row for each token.
            stream = tap(next(numbers), first, stream.flatten(0, 1)).reshape(stream.shape)
            return (stream, *rest) if isinstance(result, tuple) else stream

        with patches.around_layers(self._model, partial(hook, tap)) if tap else nullcontext():
            if inputs.ndim == 2:
                logits: mx.array = self._model(inputs, cache=caches)
            else:
                logits = self._model(None, cache=caches, input_embeddings=inputs)
        return logits.flatten(0, 1)
