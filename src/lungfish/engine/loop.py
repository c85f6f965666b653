"""The step loop: obey the scheduler's commands, decode what can be decoded, prefill a chunk.

Given the same commands between the same steps it does the same things, except where `Payoff` picks a width. The ranks
of a split model rely on that.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx
import structlog

from lungfish.engine.decoding import Flight, launch
from lungfish.engine.forward.batch import Batch
from lungfish.engine.loading import LoadedModel
from lungfish.engine.measure import is_out_of_memory
from lungfish.engine.reporting import Reporter
from lungfish.engine.sequence import Sequence
from lungfish.engine.speculation import WIDTHS, Payoff
from lungfish.engine.state import State
from lungfish.engine.vision.vision import TowerError
from lungfish.memory.chunks import MIN_CHUNK
from lungfish.messages.runner import Advance, Cause, Chunk, Faulted, Halted, Plan, Stepped

log = structlog.get_logger()

_LOGIT_COPIES = 4  # That penalties, a bias or log-probabilities make of each row.


class Loop:
    """Owns the sequences. Their state is true to their tokens only after `land`."""

    def __init__(self, loaded: LoadedModel, speculation: bool, reporter: Reporter) -> None:
        self.sequences: dict[int, Sequence] = {}
        self._loaded = loaded
        self._reporter = reporter
        self._planned: list[Sequence] = []
        self._batch: list[Sequence] = []
        self._flight: Flight | None = None
        self._payoff = Payoff(redoes=not loaded.layout.commits_part)
        self._widths = WIDTHS if speculation and loaded.layout.reuse != "never" else ()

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

    def _decodable(self) -> list[Sequence]:
        # In a fixed order, so that a plan that only reorders its leases does not break up the batch.
        return sorted((it for it in self._planned if it.decode_room), key=lambda it: it.attempt)

    def _regroup(self, batch: list[Sequence]) -> None:
        if batch != self._batch:
            self._batch = batch
            self._loaded.forward.separate()

    def _decode(self) -> None:
        batch = self._decodable()
        if self._flight and not self._can_follow(self._flight, batch):
            self.land()
            batch = self._decodable()
        if not batch:
            return
        self._regroup(batch)
        started = time.perf_counter()
        before, self._flight = self._flight, None
        width = 1 if before else self._width(batch)
        with self._guard(batch):
            flight = launch(self._loaded, batch, width, before)
            if before:
                self._land(before)
            if self._loaded.backend.pipelined and width == 1:
                self._flight = flight
                # Without a step to wait for, the time is only that of queueing this one.
                if not before:
                    return
            else:
                self._land(flight)
            self._payoff.record(len(batch), width, time.perf_counter() - started)

    def _can_follow(self, flight: Flight, batch: list[Sequence]) -> bool:
        """Whether the next step can be launched before the host has seen this one's tokens."""
        return (
            batch == flight.batch and all(it.constrainer.free_tokens() > 1 for it in batch) and self._width(batch) == 1
        )

    def _width(self, batch: list[Sequence]) -> int:
        confidences = [sequence.drafter.confidence for sequence in batch]
        if not (self._widths and any(confidences)):
            return 1
        # The ledger always holds the smallest chunk, and a draft takes its place.
        plain = all(it.job.sampling.logprobs is None and not it.job.sampling.adjusts for it in batch)
        rows = MIN_CHUNK if plain else MIN_CHUNK // _LOGIT_COPIES
        room = min(rows // len(batch), *(sequence.draft_room for sequence in batch))
        return self._payoff.best_width(confidences, [width for width in self._widths if width <= room])

    def _land(self, flight: Flight) -> None:
        with self._guard(flight.batch):
            self._reporter.gather(flight.land(self._loaded.backend))
            for part in flight.parts:
                if part.failure and not part.sequence.halted:
                    self._fault([part.sequence], "exception", part.failure)
                elif part.sequence.complete:
                    self.halt(part.sequence)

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
            mx.eval(loaded.forward(batch).state)
        loaded.backend.raise_errors()
        seconds = time.perf_counter() - started
        chunk = Chunk(tokens=size, context=context, seconds=seconds, peak=cost.peak, prompts=len(pieces))
        for sequence, length in pieces:
            sequence.commit(length)
        advances = tuple(Advance(attempt=sequence.attempt, computed=sequence.state.computed) for sequence, _ in pieces)
        self._reporter.send(Stepped(advances=advances, chunk=chunk))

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
