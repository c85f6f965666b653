"""Chooses how to run a model. A faster way is used only once it has been seen to agree with the plain call."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import structlog
from mlx import nn

from lungfish.engine.backends import Forward
from lungfish.engine.batching import Batcher
from lungfish.engine.state import Layout

log = structlog.get_logger()

# The error of a row of logits, against their spread. Half precision stays far below it, and a mistake far above.
_TOLERANCE = 0.1
# No step has eight rows, from which CUDA compiles a quantised kernel for over a minute.
_PROMPT_LENGTHS = (2, 7)
_NARROW = (1, 1, 1)
_WIDE = (3, 1)


class Forwarder:
    """A `Forward` that takes the best way for each shape: the device's own, the generic batch, or one at a time.

    A check that passes leaves a file in `passed`, and is not run again: on CUDA the plain call compiles for minutes.
    """

    def __init__(self, model: nn.Module, layout: Layout, fast: Forward | None, passed: Path | None = None) -> None:
        self._model = model
        self._layout = layout
        self._passed = passed
        self._batcher = Batcher(model)
        self._fast: Forward | None = None
        self.batches_one = self._batches_many = False
        reference = cache(lambda widths: self._trial(self._one_at_a_time, widths))
        if fast:
            if not (flaw := self._flaw("fast", fast, _WIDE + _NARROW, reference)):
                self._fast = fast
                return
            log.warning("the device's fast path does not suit this model, so the generic one is used", reason=flaw)
        if flaw := self._flaw("batched", self._batched, _NARROW, reference):
            log.warning("this model cannot be batched, so its sequences take their steps one at a time", reason=flaw)
            return
        self.batches_one = True
        self._batches_many = not self._flaw("wide", self._batched, _WIDE, reference)

    @property
    def path(self) -> str:
        return "fast" if self._fast else "batched" if self.batches_one else "one at a time"

    def __call__(self, tokens: mx.array, caches: Sequence[list[Any]]) -> mx.array:
        if self._fast:
            return self._fast(tokens, caches)
        batches = self.batches_one if tokens.shape[1] == 1 else self._batches_many
        return self._batched(tokens, caches) if batches else self._one_at_a_time(tokens, caches)

    def separate(self) -> None:
        """Call it when the batch changes, so that no sequence holds on to another's memory."""
        self._batcher.separate()

    def _batched(self, tokens: mx.array, caches: Sequence[list[Any]]) -> mx.array:
        return self._batcher(tokens, caches) if len(caches) > 1 else self._one_at_a_time(tokens, caches)

    def _one_at_a_time(self, tokens: mx.array, caches: Sequence[list[Any]]) -> mx.array:
        if len(caches) == 1:
            logits: mx.array = self._model(tokens, cache=caches[0])
            return logits
        return mx.concatenate([self._model(tokens[row : row + 1], cache=own) for row, own in enumerate(caches)])

    def _flaw(
        self, name: str, forward: Forward, widths: tuple[int, ...], reference: Callable[[tuple[int, ...]], Any]
    ) -> str | None:
        record = self._passed and self._passed / name
        if record and record.exists():
            return None
        expected = reference(widths)
        try:
            errors = np.linalg.norm(self._trial(forward, widths) - expected, axis=-1)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        finally:
            self.separate()
        spread = np.linalg.norm(expected - expected.mean(axis=-1, keepdims=True), axis=-1)
        spread += 1e-3 * np.linalg.norm(expected, axis=-1) + 1e-9  # Logits that are all alike differ only by rounding.
        # The median, because rounding may send the odd token to another expert.
        worst = np.median(errors / spread, axis=-1).max()
        if not worst < _TOLERANCE:
            return f"its logits are off by {worst:.0%}"
        if record:
            with suppress(OSError):
                record.parent.mkdir(parents=True, exist_ok=True)
                record.touch()
        return None

    def _trial(self, forward: Forward, widths: tuple[int, ...]) -> Any:
        """The logits of steps of these widths, for sequences of unequal lengths."""
        random = np.random.default_rng(0)

        def tokens(rows: int, width: int) -> mx.array:
            return mx.array(random.integers(33, 127, (rows, width), dtype=np.uint32))

        states = [self._layout.new_state() for _ in _PROMPT_LENGTHS]
        for state, length in zip(states, _PROMPT_LENGTHS, strict=True):
            forward(tokens(1, length), [state.caches])
        caches = [state.caches for state in states]
        steps = [np.array(forward(tokens(len(states), width), caches).astype(mx.float32)) for width in widths]
        return np.concatenate(steps, axis=1)
