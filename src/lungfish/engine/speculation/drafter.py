"""Runs an MTP head or a smaller model on the sequences' tokens.

A head takes each token with the model's hidden state of the one before. So what it keeps for a token depends on no
later one, and can be cached with that token.
"""

from collections.abc import Sequence as Items
from dataclasses import replace

import mlx.core as mx

from lungfish.engine.architecture.qwen3_5_mtp import MtpHead
from lungfish.engine.arrays import joined, to_host
from lungfish.engine.drawing import Draw, draw
from lungfish.engine.forward.batch import Batch, Checked, Output, Row
from lungfish.engine.loading import LoadedModel
from lungfish.engine.sequence import Sequence
from lungfish.engine.state import DraftState
from lungfish.memory.chunks import MIN_CHUNK
from lungfish.messages.entry import whole_blocks

# A smaller model that has fallen further behind skips the oldest tokens.
_MOST_OF_PROMPT, _MOST_OF_REPLY = 1024, 256
_MOST_TO_SETTLE = 16  # One that is further behind has been turned off, and must not cost time.


class Drafter:
    def __init__(self, loaded: LoadedModel, vocabulary: int, ragged: bool) -> None:
        """The last two are the model's. Its table of tokens may be padded to another size than the drafter's."""
        self._loaded = loaded
        self._vocabulary = vocabulary
        self._limit = loaded.layout.positions or loaded.context_limit
        self._last_batch: list[Sequence] = []
        self._drafting = loaded.forward.drafting if ragged and loaded.vocabulary <= vocabulary else None
        self.takes_hidden = isinstance(loaded.model, MtpHead)

    @property
    def drafts_ahead(self) -> bool:
        return bool(self._drafting)

    def room(self, sequence: Sequence) -> int:
        """How many tokens it could draft."""
        draft = _draft(sequence)
        if self.takes_hidden and draft.first_hidden is None and draft.position < len(sequence.tokens):
            return 0
        most = min(self._limit, whole_blocks(sequence.reserved))
        return max(0, most - draft.own.computed - (len(sequence.tokens) - draft.position))

    def follow_chunk(self, sequence: Sequence, start: int, hidden: mx.array | None, span: slice) -> None:
        """Takes a chunk of the prompt that the model has just computed. An image's is of no use to it."""
        draft, end = _draft(sequence), sequence.state.computed
        if hidden is not None:
            draft.note_hidden(start, hidden, span)
        if sequence.images.inside(start):
            draft.skip_to(end)
        self._skip_old(sequence, start)
        self._take(sequence, end, max(MIN_CHUNK, end - start))
        if hidden is not None:
            draft.keep_last_hidden(end)

    def settle(self, sequence: Sequence, end: int) -> None:
        """Takes or skips the tokens up to `end`, which are about to be cached. It could not add them afterwards."""
        draft, end = _draft(sequence), min(end, sequence.state.computed, len(sequence.tokens))
        if draft.position < end:
            self._skip_old(sequence, end)
            if self.takes_hidden or end - draft.position <= _MOST_TO_SETTLE:
                self._take(sequence, end)
            draft.skip_to(end)

    def separate(self) -> None:
        self._last_batch = []
        self._loaded.forward.separate()

    def draft(self, batch: list[Sequence], depth: int) -> mx.array:
        """Each sequence's last token and `depth` drafts, one row after another.

        Afterwards its state has all known tokens and none of the drafted.
        """
        if batch != self._last_batch:
            self.separate()
            self._last_batch = batch
        states = [_draft(sequence) for sequence in batch]
        for sequence in batch:
            self._skip_old(sequence, sequence.state.computed)
        # Its first pass takes all that it lacks, unless that is more than a step has room for.
        if sum(len(sequence.tokens) - _draft(sequence).position for sequence in batch) > MIN_CHUNK:
            for sequence in batch:
                self._take(sequence, sequence.state.computed)
        inputs = self._known([(sequence, len(sequence.tokens)) for sequence in batch], wants_logits=True)
        output = self._step(inputs)
        marks = [(it.own.computed, it.own.capture() if it.own.needs_snapshots and depth > 1 else None) for it in states]
        columns = [mx.array([sequence.tokens[-1] for sequence in batch], mx.uint32)]
        drafts: list[list[int]] = [[] for _ in batch]
        for number in range(depth):
            if number:
                hidden = inputs.asked(output.hidden) if self.takes_hidden and output.hidden is not None else None
                inputs = Batch(columns[-1], [Row(state.own, 1) for state in states], hidden=hidden)
                output = self._step(inputs)
            draws = [Draw(it, len(it.tokens) + number, own) for it, own in zip(batch, drafts, strict=True)]
            columns.append(draw(self._loaded.backend, self._fitted(output.logits), draws))
            if output.state:
                mx.async_eval(columns[-1], output.state)  # type: ignore[no-untyped-call]
            if batch[-1].ruled and number + 1 < depth:
                for own, token in zip(drafts, to_host(columns[-1]).tolist(), strict=True):
                    own.append(token)
        for state, mark in zip(states, marks, strict=True):
            state.own.rewind(*mark)
            state.forget_hidden(before=state.position - 1)
        return mx.stack(columns, axis=1).flatten()

    def draft_ahead(self, batch: list[Sequence], checked: Checked, widths: Items[int], depth: int) -> mx.array | None:
        """As `draft` would once that step has landed, but with no penalty or grammar, if the device can.

        Its state is as it was until `adopt`.
        """
        if not self._drafting:
            return None
        rows = [Row(_draft(sequence).own, width) for sequence, width in zip(batch, widths, strict=True)]
        for sequence, row in zip(batch, rows, strict=True):
            if _draft(sequence).position != len(sequence.tokens) or self.room(sequence) < row.length + depth:
                return None
            row.state.reserve(sequence.reserved)
        samplings, positions = [it.job.sampling for it in batch], [len(it.tokens) + 1 for it in batch]
        return self._drafting(checked, rows, samplings, positions, depth)

    def adopt(self, batch: list[Sequence]) -> None:
        """Commits what `draft_ahead` computed of the tokens that turned out right."""
        for sequence in batch:
            draft = _draft(sequence)
            draft.own.resume(draft.own.computed + len(sequence.tokens) - draft.position)
            draft.forget_hidden(before=draft.position - 1)

    def _skip_old(self, sequence: Sequence, newest: int) -> None:
        """Passes over the tokens that are too far before `newest`, or whose hidden states are gone."""
        draft = _draft(sequence)
        if self.takes_hidden:
            draft.skip_to(newest if draft.first_hidden is None else draft.first_hidden + 1)
        else:
            draft.skip_to(newest - (_MOST_OF_PROMPT if draft.position < sequence.prompt_length else _MOST_OF_REPLY))

    def _take(self, sequence: Sequence, end: int, chunk: int = MIN_CHUNK) -> None:
        """Computes its state up to there, or to the end of its context."""
        loaded, draft = self._loaded, _draft(sequence)
        while (size := min(chunk, end - draft.position, self._limit - draft.own.computed)) > 0:
            batch = self._known([(sequence, draft.position + size)], wants_logits=False)
            with loaded.gauge.chunk(loaded.model, [draft.own], loaded.footprint.prefill(size, end)):
                mx.eval(loaded.forward(replace(batch, state_only=True)).state)
            draft.own.commit(size)

    def _known(self, ends: Items[tuple[Sequence, int]], wants_logits: bool) -> Batch:
        """Each sequence's tokens that it has yet to take, up to there."""
        ids, rows, hidden = [], [], []
        for sequence, end in ends:
            draft = _draft(sequence)
            draft.own.reserve(sequence.reserved)
            ids += [min(token, self._loaded.vocabulary - 1) for token in sequence.tokens[draft.position : end]]
            rows.append(Row(draft.own, end - draft.position, wants_logits))
            if self.takes_hidden:
                hidden.append(draft.hidden(draft.position - 1, end - 1))
        return Batch(mx.array(ids, mx.uint32), rows, last_only=True, hidden=joined(hidden) if hidden else None)

    def _step(self, batch: Batch) -> Output:
        loaded = self._loaded
        with loaded.gauge.decode(loaded.model, loaded.footprint, [row.state for row in batch.rows], len(batch.inputs)):
            output = loaded.forward(batch)
        for row in batch.rows:
            row.state.commit(row.length)
        return output

    def _fitted(self, logits: mx.array | None) -> mx.array:
        assert logits is not None
        if (missing := self._vocabulary - logits.shape[1]) > 0:
            return mx.pad(logits, [(0, 0), (0, missing)], constant_values=-mx.inf)
        return logits[:, : self._vocabulary] if missing else logits


def _draft(sequence: Sequence) -> DraftState:
    assert sequence.state.draft
    return sequence.state.draft
