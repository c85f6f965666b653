"""One decode step, in two halves: launching it on the device, and landing its tokens on the host.

On a GPU the next step is launched before this one lands, fed with tokens that the host has not yet seen.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from lungfish.engine.loading import LoadedModel
from lungfish.engine.sampling import Scores, sample
from lungfish.engine.sequence import Sequence
from lungfish.engine.state import Snapshot
from lungfish.messages.base import pack
from lungfish.messages.runner import Advance


@dataclass
class Row:
    """One sequence's part in a step."""

    sequence: Sequence
    start: int  # `computed` before the step.
    draft: list[int]
    mark: Snapshot | None  # Where to go back to after a wrong draft, for state that cannot be trimmed.
    scores: list[Scores]
    failure: Exception | None = None  # Of its steerer. The others go on.


@dataclass(frozen=True)
class Flight:
    rows: list[Row]
    tokens: mx.array  # (sequences, width)

    @property
    def batch(self) -> list[Sequence]:
        return [row.sequence for row in self.rows]

    def land(self) -> list[Advance]:
        """Waits for the device. Rows of sequences that have halted since the launch are dropped."""
        advances = []
        for row, drawn in zip(self.rows, np.asarray(self.tokens).tolist(), strict=True):
            if not (row.sequence.halted or row.failure) and (advance := _land(row, drawn)):
                advances.append(advance)
        return advances


def launch(loaded: LoadedModel, batch: list[Sequence], width: int, after: Flight | None) -> Flight:
    """Starts a step of `width` tokens for each sequence, of which all but the first are drafted."""
    rows = [_row(sequence, width, loaded.layout.trims) for sequence in batch]
    inputs = after.tokens if after else mx.array([[row.sequence.tokens[-1], *row.draft] for row in rows], mx.uint32)
    with loaded.gauge.decode(loaded.model, loaded.footprint, len(batch), max(row.start for row in rows), width):
        logits = loaded.forward(inputs, [sequence.state.caches for sequence in batch])
    samplings = [sequence.job.sampling for sequence in batch for _ in range(width)]
    positions = [row.start + 1 + column for row in rows for column in range(width)]
    shaped = _shaped(rows, logits, inputs, counted=0 if after else 1)
    tokens = loaded.peers.leaders(sample(shaped, samplings, positions)).reshape(len(batch), width)
    extras = []
    for number, row in enumerate(rows):
        if (alternatives := row.sequence.job.sampling.logprobs) is not None:
            row.scores = [Scores.of(logits[number, at], tokens[number, at], alternatives) for at in range(width)]
            extras += [array for scores in row.scores for array in scores.arrays()]
        # The logits depend on all attention KV, but not on all other state.
        if row.sequence.state.other:
            extras += row.sequence.state.arrays()
    evaluate: Callable[..., None] = mx.async_eval if loaded.backend.pipelined else mx.eval
    evaluate(tokens, extras)
    for sequence in batch:
        sequence.advance(width)
    return Flight(rows, tokens)


def _row(sequence: Sequence, width: int, trims: bool) -> Row:
    sequence.reserve()
    mark = sequence.state.mark() if width > 1 and not trims else None
    return Row(sequence, sequence.state.computed, sequence.drafter.draft(width - 1), mark, [])


def _shaped(rows: list[Row], logits: mx.array, inputs: mx.array, counted: int) -> mx.array:
    """A flat row of logits for each token to draw, after biases, penalties and grammars.

    The first `counted` of each sequence's inputs are already in its tokens.
    """
    if not any(row.sequence.adjuster.active or not row.sequence.steerer.free_tokens() for row in rows):
        return logits.flatten(0, 1)
    logits = logits.astype(mx.float32)
    return mx.stack(
        [
            _constrained(row, row.sequence.adjuster(logits[number, at], inputs[number, counted : at + 1]))
            for number, row in enumerate(rows)
            for at in range(inputs.shape[1])
        ]
    )


def _constrained(row: Row, logits: mx.array) -> mx.array:
    try:
        return row.sequence.steerer.constrain(logits)
    except Exception as error:
        row.failure = error
        return logits


def _land(row: Row, drawn: list[int]) -> Advance | None:
    """Keeps the drawn tokens up to the first that differs from the draft, since later ones follow a wrong guess."""
    sequence, state = row.sequence, row.sequence.state
    position = len(sequence.tokens) - sequence.prompt_length
    kept: list[int] = []
    try:
        for sampled, guess in zip(drawn, [*row.draft, None], strict=True):
            kept.append(sequence.accept(sampled))
            if kept[-1] != guess or sequence.complete:
                break
    except Exception as error:
        row.failure = error
        return None
    computed = row.start + len(kept)
    if wrong := len(drawn) - len(kept):
        if row.mark:
            state.rewind(row.mark)
        else:
            state.trim(wrong)
        computed = state.computed
    logprobs = tuple(
        scores.read(None if token == sampled else token)
        for scores, token, sampled in zip(row.scores, kept, drawn, strict=False)
    )
    return Advance(attempt=sequence.attempt, computed=computed, position=position, tokens=pack(kept), logprobs=logprobs)
