"""One decode step, in three parts: the forward pass, the draw, and landing its tokens on the host.

On a GPU the next step's pass is launched before this one lands, fed with tokens that the host has not yet seen.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, repeat

import mlx.core as mx

from lungfish.engine.drawing import Draw, draw
from lungfish.engine.forward.batch import Batch, Checked
from lungfish.engine.loading import LoadedModel
from lungfish.engine.sampling import Scores
from lungfish.engine.sequence import Sequence
from lungfish.engine.speculation.proposer import Proposal
from lungfish.messages.runner import Advance
from lungfish.tokens import pack


@dataclass
class SequenceStep:
    """One sequence's part in a step."""

    sequence: Sequence
    start: int  # `computed` before the step.
    first: int  # Among the step's tokens.
    drafted: int
    draws: list[Draw] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)  # Its new tokens, once it has landed.
    accepted: int = 0
    as_drawn: bool = False
    failure: Exception | None = None  # Of its constrainer. The others go on.

    def accept(self, inputs: list[int], drawn: list[int]) -> None:
        """Keeps the drawn tokens up to the first that differs from the draft, since later ones follow a wrong guess."""
        try:
            for column, it in enumerate(self.draws[: self.drafted + 1]):
                if it.void:
                    self.failure = it.failure
                    return
                self.kept.append(self.sequence.accept(drawn[self.first + column]))
                right = column < self.drafted and self.kept[-1] == inputs[self.first + column + 1]
                self.accepted += right
                if not right or self.sequence.complete:
                    self.as_drawn = not right and self.kept == drawn[self.first : self.first + column + 1]
                    return
        except Exception as error:
            self.failure = error

    def advance(self, computed: int, drawn: list[int]) -> Advance:
        sequence = self.sequence
        pairs = zip(self.scores, self.kept, drawn[self.first :], strict=False)
        return Advance(
            attempt=sequence.attempt,
            computed=computed,
            position=len(sequence.tokens) - len(self.kept) - sequence.prompt_length,
            tokens=pack(self.kept),
            logprobs=tuple(scores.read(None if token == sampled else token) for scores, token, sampled in pairs),
            drafted=self.drafted,
            accepted=self.accepted,
        )


class Flight:
    tokens: mx.array  # From `draw` on.

    def __init__(self, loaded: LoadedModel, batch: list[Sequence], proposal: Proposal, keeps_hidden: bool) -> None:
        """Starts the forward pass. If it `keeps_hidden`, each sequence's drafter gets its hidden states."""
        self.batch = batch
        self.drafted = bool(choice := proposal.choice)
        self._widths = choice.widths if choice else [1] * len(batch)
        rows = zip(batch, accumulate(self._widths, initial=0), choice.lengths if choice else repeat(0), strict=False)
        self.parts = [SequenceStep(it, it.state.computed, first, length) for it, first, length in rows]
        self._loaded = loaded
        self._proposal = proposal
        self._evaluate: Callable[..., None] = mx.async_eval if loaded.backend.pipelined else mx.eval
        for sequence in batch:
            sequence.reserve()
        step = Batch(proposal.inputs, list(map(Sequence.row, batch, self._widths)), self.drafted)
        with loaded.gauge.decode(loaded.model, loaded.footprint, [it.state for it in batch], len(step.inputs)):
            output = loaded.forward(step)
        assert output.logits is not None
        self._logits: mx.array | None = output.logits
        self._hidden = output.hidden if keeps_hidden else None
        self._state, self._replay = output.state, output.replay
        if not self.drafted:  # There is nothing to take back, and the next step may be launched before this one lands.
            self._commit([1] * len(batch))

    def submit(self) -> None:
        """Gives the device all of the pass, to work on until `draw`."""
        self._evaluate(self._logits, self._state)

    def draw(self) -> None:
        """The tokens of `ruled` sequences must all have landed."""
        loaded, logits, self._logits = self._loaded, self._logits, None
        assert logits is not None
        inputs = self._inputs() if self.batch[-1].ruled else []
        for part, width in zip(self.parts, self._widths, strict=True):
            draft = inputs[part.first + 1 : part.first + 1 + part.drafted]
            part.draws = [Draw(part.sequence, part.start + 1 + column, draft[:column]) for column in range(width)]
        draws = [it for part in self.parts for it in part.draws]
        self.tokens = loaded.ranks.broadcast(draw(loaded.backend, logits, draws))
        for part in self.parts:
            if (alternatives := part.sequence.job.sampling.logprobs) is not None:
                places = range(part.first, part.first + part.drafted + 1)
                part.scores = [Scores.of(logits[at], self.tokens[at], alternatives) for at in places]
        self._fetch = loaded.backend.fetch(self.tokens)
        self._evaluate(self._fetch.pending, self._state, [it.arrays() for part in self.parts for it in part.scores])
        self._state = []

    @property
    def checked(self) -> Checked:
        return Checked(self._proposal.inputs, self.tokens, self._hidden)

    def land(self) -> list[Advance]:
        """Waits for the device. Parts of sequences that have halted since the launch are dropped."""
        drawn, inputs = self._fetch.read(), self._inputs()
        self._loaded.backend.raise_errors()
        live = [part for part in self.parts if not part.sequence.halted]
        for part in live:
            part.accept(inputs, drawn)
        if self.drafted:
            kept = [max(1, len(part.kept)) for part in self.parts]
            self._replay(kept)
            self._commit(kept)
        return [
            part.advance(part.sequence.state.computed if self.drafted else part.start + 1, drawn)
            for part in live
            if not part.failure
        ]

    def _inputs(self) -> list[int]:
        return self._proposal.fetch.read() if self._proposal.fetch else []

    def _commit(self, kept: list[int]) -> None:
        for part, tokens in zip(self.parts, kept, strict=True):
            state = part.sequence.state
            state.commit(tokens)
            if state.draft and self._hidden is not None and state.computed > part.start:
                state.draft.note_hidden(part.start, self._hidden, slice(part.first, part.first + tokens))
        self._hidden = None
