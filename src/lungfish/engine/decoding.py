"""One decode step, in two halves: launching it on the device, and landing its tokens on the host.

On a GPU the next step is launched before this one lands, fed with tokens that the host has not yet seen.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from lungfish.engine.arrays import to_host
from lungfish.engine.backends import Backend
from lungfish.engine.forward.batch import Batch
from lungfish.engine.loading import LoadedModel
from lungfish.engine.sampling import Scores
from lungfish.engine.sequence import Sequence
from lungfish.messages.runner import Advance
from lungfish.tokens import pack


@dataclass
class SequenceStep:
    """One sequence's part in a step."""

    sequence: Sequence
    start: int  # `computed` before the step.
    draft: list[int]
    scores: list[Scores]
    failure: Exception | None = None  # Of its constrainer. The others go on.


@dataclass(frozen=True)
class Flight:
    parts: list[SequenceStep]
    tokens: mx.array  # (sequences, width)

    @property
    def batch(self) -> list[Sequence]:
        return [part.sequence for part in self.parts]

    def land(self, backend: Backend) -> list[Advance]:
        """Waits for the device. Parts of sequences that have halted since the launch are dropped."""
        tokens = to_host(self.tokens).tolist()
        backend.raise_errors()
        advances = []
        for part, drawn in zip(self.parts, tokens, strict=True):
            if not (part.sequence.halted or part.failure) and (advance := _land(part, drawn)):
                advances.append(advance)
        return advances


def launch(loaded: LoadedModel, batch: list[Sequence], width: int, after: Flight | None) -> Flight:
    """Starts a step of `width` tokens for each sequence, of which all but the first are drafted."""
    parts = [SequenceStep(it, it.state.computed, it.drafter.draft(width - 1), []) for it in batch]
    for sequence in batch:
        sequence.reserve()
    inputs = after.tokens if after else mx.array([[it.sequence.tokens[-1], *it.draft] for it in parts], mx.uint32)
    rows = [sequence.row(width, drafted=width > 1) for sequence in batch]
    with loaded.gauge.decode(loaded.model, loaded.footprint, len(batch), max(part.start for part in parts), width):
        output = loaded.forward(Batch(inputs.flatten(), rows))
    assert output.logits is not None
    samplings = [sequence.job.sampling for sequence in batch for _ in range(width)]
    positions = [part.start + 1 + column for part in parts for column in range(width)]
    adjusted = _adjusted(parts, output.logits, inputs, counted=0 if after else 1)
    drawn = loaded.ranks.broadcast(loaded.backend.sample(adjusted, samplings, positions))
    for number, part in enumerate(parts):
        if (alternatives := part.sequence.job.sampling.logprobs) is not None:
            places = range(number * width, (number + 1) * width)
            part.scores = [Scores.of(output.logits[at], drawn[at], alternatives) for at in places]
    tokens = drawn.reshape(len(batch), width)
    evaluate: Callable[..., None] = mx.async_eval if loaded.backend.pipelined else mx.eval
    evaluate(tokens, output.state, [scores.arrays() for part in parts for scores in part.scores])
    if width == 1:  # There is no draft to take back, and the next step may be launched before this one lands.
        for sequence in batch:
            sequence.commit(1)
    return Flight(parts, tokens)


def _adjusted(parts: list[SequenceStep], logits: mx.array, inputs: mx.array, counted: int) -> mx.array:
    """The logits after biases, penalties and grammars.

    The first `counted` of each sequence's inputs are in its tokens, and so already count towards its penalties.
    """
    if all(part.sequence.constrainer.free_tokens() and not part.sequence.job.sampling.adjusts for part in parts):
        return logits
    logits = logits.astype(mx.float32).reshape(*inputs.shape, -1)
    return mx.stack(
        [
            _constrained(part, part.sequence.adjuster(logits[number, at], inputs[number, counted : at + 1]))
            for number, part in enumerate(parts)
            for at in range(inputs.shape[1])
        ]
    )


def _constrained(part: SequenceStep, logits: mx.array) -> mx.array:
    try:
        return part.sequence.constrainer.constrain(logits)
    except Exception as error:
        part.failure = error
        return logits


def _land(part: SequenceStep, drawn: list[int]) -> Advance | None:
    """Keeps the drawn tokens up to the first that differs from the draft, since later ones follow a wrong guess."""
    sequence = part.sequence
    position = len(sequence.tokens) - sequence.prompt_length
    kept: list[int] = []
    try:
        for sampled, guess in zip(drawn, [*part.draft, None], strict=True):
            kept.append(sequence.accept(sampled))
            if kept[-1] != guess or sequence.complete:
                break
    except Exception as error:
        part.failure = error
        return None
    computed = part.start + 1
    if part.draft:
        sequence.commit(len(kept))
        computed = sequence.state.computed
    logprobs = tuple(
        scores.read(None if token == sampled else token)
        for scores, token, sampled in zip(part.scores, kept, drawn, strict=False)
    )
    return Advance(attempt=sequence.attempt, computed=computed, position=position, tokens=pack(kept), logprobs=logprobs)
