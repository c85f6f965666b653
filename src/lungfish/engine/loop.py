"""The step loop: obey the scheduler's commands, decode what can be decoded, prefill a chunk.

Given the same commands between the same steps it does the same things, except where `Payoff` picks the drafts. The
ranks of a split model rely on that.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import mlx.core as mx
import structlog

from lungfish.engine.decoding import Flight
from lungfish.engine.forward.batch import Batch
from lungfish.engine.loading import LoadedModel
from lungfish.engine.measure import is_out_of_memory
from lungfish.engine.reporting import Reporter
from lungfish.engine.sequence import Sequence
from lungfish.engine.speculation.proposer import Proposer
from lungfish.engine.state import State
from lungfish.engine.vision.vision import TowerError
from lungfish.messages.runner import Advance, Cause, Chunk, Faulted, Halted, Plan, Stepped

log = structlog.get_logger()


class Loop:
    """Owns the sequences. Their state is true to their tokens only after `land`."""

    def __init__(self, loaded: LoadedModel, speculation: bool, reporter: Reporter) -> None:
        self.sequences: dict[int, Sequence] = {}
        self._loaded = loaded
        self._reporter = reporter
        self._planned: list[Sequence] = []
        self._batch: list[Sequence] = []
        self._flight: Flight | None = None
        self._proposer = Proposer(loaded, speculation)
        self._drafter = self._proposer.drafter
        self._keeps_hidden = bool(self._drafter and self._drafter.takes_hidden)

    @property
    def busy(self) -> bool:
        return bool(self._flight) or any(sequence.decode_room or sequence.prefill_room for sequence in self._planned)

    @property
    def step_tokens(self) -> int:
        """The most tokens that the next step may compute. A block of the tower takes all of an image's at once."""
        sizes = (it.images.left(it.state.computed) + min(it.prefill_room, it.lease.chunk) for it in self._planned)
        return len(self._planned) + max(sizes, default=0)

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.attempt] = sequence
        if sequence.complete:
            self.halt(sequence)

    def follow(self, plan: Plan) -> None:
        self._planned = []
        for lease in plan.leases:
            if sequence := self.sequences.get(lease.attempt):
                sequence.renew(lease)
                self._planned.append(sequence)
        self._reporter.flush()

    def step(self) -> None:
        self._decode()
        self._prefill()
        if not self.busy:
            self._reporter.flush()

    def land(self) -> None:
        """Reports all tokens so far, with those of a step that is on the device."""
        flight, self._flight = self._flight, None
        if flight:
            self._land(flight)
        self._reporter.flush()

    def halt(self, sequence: Sequence) -> None:
        if not sequence.halted:
            sequence.halt()
            self._reporter.send(Halted(attempt=sequence.attempt, computed=sequence.state.computed))

    def remove(self, attempt: int) -> State | None:
        if not (sequence := self.sequences.pop(attempt, None)):
            return None
        sequence.halt()
        self._planned = [other for other in self._planned if other is not sequence]
        if sequence in self._batch:
            self._regroup([])
        return sequence.state

    def settle(self, attempt: int | None, end: int) -> State | None:
        """A sequence's state, with its drafter's made ready for the prompt cache as far as `end`."""
        if attempt is not None and self._drafter and (sequence := self.sequences.get(attempt)):
            with self._guard([sequence]):
                self._drafter.settle(sequence, end)
        return self.sequences[attempt].state if attempt in self.sequences else None

    def _decodable(self) -> list[Sequence]:
        # In a fixed order, so that a plan that only reorders its leases does not break up the batch.
        return sorted((it for it in self._planned if it.decode_room), key=lambda it: (it.ruled, it.attempt))

    def _regroup(self, batch: list[Sequence]) -> None:
        if batch != self._batch:
            self._batch = batch
            self._loaded.forward.separate()
            self._proposer.regroup()

    def _decode(self) -> None:
        started, batch = time.perf_counter(), self._decodable()
        if self._flight and not self._can_follow(self._flight, batch):
            self.land()
            started, batch = time.perf_counter(), self._decodable()
        if not batch:
            return
        self._regroup(batch)
        before, self._flight = self._flight, None
        with self._guard(batch):
            proposal = self._proposer.propose(batch, before.tokens if before else None)
            flight = Flight(self._loaded, batch, proposal, self._keeps_hidden)
            self._draw(flight, before)
            self._proposer.draft_ahead(batch, proposal, flight.checked)
            if self._loaded.backend.pipelined and not flight.drafted:
                self._flight = flight
            else:
                self._land(flight)
            # Without a step to wait for, the time is only that of queueing this one.
            if before or not self._flight:
                self._proposer.learn(batch, proposal, flight.parts, time.perf_counter() - started)
            for part in flight.parts:
                self._snapshot(part.sequence, part.start)

    def _can_follow(self, flight: Flight, batch: list[Sequence]) -> bool:
        """Whether the next step can be launched before the host has seen this one's tokens."""
        unchanged = batch == flight.batch and all(sequence.constrainer.free_tokens() for sequence in batch)
        return unchanged and not self._proposer.choose(batch)

    def _draw(self, flight: Flight, before: Flight | None) -> None:
        """Penalties and grammars need the last tokens on the host. They are worked out while the device computes."""
        if ruled := flight.batch[-1].ruled:
            flight.submit()
        if before and ruled:
            self._land(before)
        flight.draw()
        if before and not ruled:
            self._land(before)

    def _land(self, flight: Flight) -> None:
        with self._guard(flight.batch):
            self._reporter.gather(flight.land())
            for part in flight.parts:
                if part.failure and not part.sequence.halted:
                    self._fault([part.sequence], "exception", part.failure)
                elif part.sequence.complete:
                    self.halt(part.sequence)

    def _snapshot(self, sequence: Sequence, start: int) -> None:
        """After a step from `start`, if the lease asks for one where it ended."""
        computed = sequence.state.computed
        if (
            computed > start
            and computed in sequence.lease.snapshots
            and (state := self.settle(sequence.attempt, computed))
        ):
            state.snapshot()

    def _prefill(self) -> None:
        """Spends one chunk's worth of tokens. Short prompts share it, so that they start to decode together."""
        if any(sequence.prefill_room for sequence in self._planned):
            self.land()  # A chunk is measured on an idle device, and tokens should not wait for it.
        if viewer := next((sequence for sequence in self._planned if sequence.awaits_tower), None):
            with self._guard([viewer]):
                self._view(viewer)
        spent = 0
        while pieces := self._pieces(spent):
            for group in self._groups(pieces):
                with self._guard([sequence for sequence, _ in group]):
                    self._compute(group)
            spent += sum(size for _, size in pieces)

    def _view(self, sequence: Sequence) -> None:
        """Each rank runs a tower of its own, and all give the sequence up if any cannot."""
        failure = None
        try:
            sequence.images.view(sequence.state.computed)
        except TowerError as error:
            failure = error
        if not self._loaded.ranks.all_min(failure is None):
            self._fault([sequence], "tower", failure or TowerError("The vision tower does not run on another rank."))

    def _pieces(self, spent: int) -> list[tuple[Sequence, int]]:
        """Each prompt's next tokens, up to its next snapshot. Only the step's first piece may be cut to fit."""
        pieces = []
        for sequence in self._planned:
            left = sequence.lease.chunk - spent
            if (wanted := sequence.prefill_room) and left > 0 and not sequence.awaits_tower:
                if spent and wanted > left:
                    break
                pieces.append((sequence, size := self._most_tokens(sequence, left)))
                spent += size
        return pieces

    @staticmethod
    def _most_tokens(sequence: Sequence, chunk: int) -> int:
        """The ledger holds the room for an image that cannot be cut, whatever the chunk."""
        room = sequence.prefill_room
        return room if sequence.images.whole(sequence.state.computed) else min(room, chunk)

    def _groups(self, pieces: list[tuple[Sequence, int]]) -> list[list[tuple[Sequence, int]]]:
        """Those that share a pass over the weights. An image's piece is made of embeddings, so it goes alone."""
        ragged = self._loaded.forward.ragged
        shared = [(it, size) for it, size in pieces if ragged and not it.images.inside(it.state.computed)]
        return [*filter(None, [shared]), *([piece] for piece in pieces if piece not in shared)]

    def _compute(self, pieces: list[tuple[Sequence, int]]) -> None:
        loaded = self._loaded
        for sequence, _ in pieces:
            sequence.reserve()
        started = time.perf_counter()
        batch = _batch_of(pieces)
        size, context = len(batch.inputs), max(row.state.computed + row.length for row in batch.rows)
        states = [row.state for row in batch.rows]
        with loaded.gauge.chunk(loaded.model, states, loaded.footprint.prefill(size, context, len(pieces))) as cost:
            hidden = self._evaluated(batch)
        for (sequence, length), (_, span) in zip(pieces, batch.spans(), strict=True):
            start = sequence.state.computed
            sequence.state.commit(length)
            if self._drafter:
                self._drafter.follow_chunk(sequence, start, hidden, span)
            self._snapshot(sequence, start)
        loaded.backend.raise_errors()
        seconds = time.perf_counter() - started
        chunk = Chunk(tokens=size, context=context, seconds=seconds, peak=cost.peak, prompts=len(pieces))
        advances = tuple(Advance(attempt=sequence.attempt, computed=sequence.state.computed) for sequence, _ in pieces)
        self._reporter.send(Stepped(advances=advances, chunk=chunk))

    def _evaluated(self, batch: Batch) -> mx.array | None:
        """Computes a chunk, and gives its hidden states if the drafter takes them."""
        output = self._loaded.forward(replace(batch, state_only=not self._keeps_hidden))
        state, hidden = output.state, output.hidden if self._keeps_hidden else None
        del output  # Whatever it has left lazy would keep the last layer's inputs alive.
        mx.eval(state, [] if hidden is None else hidden)
        return hidden

    @contextmanager
    def _guard(self, sequences: list[Sequence]) -> Iterator[None]:
        """Lets through, to end the process, a device's error and one that no single sequence can be blamed for.

        Requests are then retried, alone the second time, and the one at fault is found that way.
        """
        try:
            yield
        except Exception as error:
            if not self._loaded.ranks.alone:
                raise  # The other ranks are still in the step.
            if is_out_of_memory(error):
                self._fault(sequences, "memory", error)
            elif isinstance(error, RuntimeError) or len(sequences) > 1:
                raise
            else:
                self._fault(sequences, "exception", error)

    def _fault(self, sequences: list[Sequence], cause: Cause, error: Exception) -> None:
        attempts = []
        for sequence in sequences:
            if state := self.remove(sequence.attempt):
                log.warning("a sequence failed", request=sequence.job.id, cause=cause, exc_info=error)
                state.free()
                attempts.append(sequence.attempt)
        self._loaded.gauge.release()
        if attempts:
            self._reporter.send(Faulted(attempts=tuple(attempts), cause=cause, message=str(error)))


def _batch_of(pieces: list[tuple[Sequence, int]]) -> Batch:
    first, size = pieces[0]
    if first.images.inside(first.state.computed):
        return first.images.batch(first.state, size)
    ids = [token for it, size in pieces for token in it.tokens[it.state.computed : it.state.computed + size]]
    return Batch(mx.array(ids, mx.uint32), [it.row(size, wants_logits=False) for it, size in pieces])
