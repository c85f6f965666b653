"""The step loop. A step computes one batch: about a chunk of tokens, from the inputs of any of the planned jobs."""

import time
from collections.abc import Callable
from typing import Literal

import structlog

from lungfish.engine.measure import is_out_of_memory
from lungfish.engine.pooling.loading import PoolingModel
from lungfish.engine.pooling.network import Input, Piece, Shape
from lungfish.engine.pooling.sequence import Sequence
from lungfish.memory.chunks import MIN_CHUNK
from lungfish.messages.runner import Chunk, Faulted, Halted, Plan, Report, Start, Stepped

log = structlog.get_logger()


class Loop:
    def __init__(self, model: PoolingModel, report: Callable[[Report], None]) -> None:
        self.sequences: dict[int, Sequence] = {}
        self._model = model
        self._network = model.network
        self._report = report
        self._planned: list[Sequence] = []

    @property
    def busy(self) -> bool:
        return any(sequence.ready for sequence in self._planned)

    @property
    def step_tokens(self) -> int:
        """The most tokens that the next step may compute."""
        return max((max(it.lease.chunk, next(it.leased()).remaining) for it in self._planned if it.ready), default=0)

    def start(self, start: Start) -> None:
        try:
            self.sequences[start.attempt] = Sequence(start, self._model.recipe, self._network.vocabulary)
        except ValueError as error:
            self._report(Faulted(attempts=(start.attempt,), cause="exception", message=str(error)))

    def follow(self, plan: Plan) -> None:
        self._planned = []
        for lease in plan.leases:
            if sequence := self.sequences.get(lease.attempt):
                sequence.renew(lease)
                self._planned.append(sequence)

    def halt(self, attempt: int) -> None:
        if (sequence := self.sequences.get(attempt)) and not sequence.halted:
            sequence.halt()
            self._report(Halted(attempt=attempt, computed=sequence.computed))

    def remove(self, attempt: int) -> None:
        self.sequences.pop(attempt, None)
        self._planned = [sequence for sequence in self._planned if sequence.attempt != attempt]

    def step(self) -> None:
        """As for chat, a device's error ends the process, and so does one that no single job can be blamed for."""
        batch, shape = self._batch()
        started = time.perf_counter()
        try:
            with self._model.gauge.chunk(self._network.model, [], self._network.peak(shape)):
                self._network.run([piece for pieces in batch.values() for piece in pieces])
            self._model.backend.raise_errors()
        except Exception as error:
            memory = is_out_of_memory(error)
            if not memory and (isinstance(error, RuntimeError) or len(batch) > 1):
                raise
            self._fault(list(batch), "memory" if memory else "exception", error)
            return
        seconds = time.perf_counter() - started
        advances = []
        for sequence in batch:
            try:
                advances.append(sequence.commit())
            except ValueError as error:
                self._fault([sequence], "exception", error)
        # Its peak is left out: a batch is cut to fit the room, so there is nothing for the scheduler to learn.
        context = max(shape.tokens, *(pieces[0].input.computed for pieces in batch.values()))
        chunk = Chunk(tokens=shape.tokens, context=context, seconds=seconds, peak=0)
        self._report(Stepped(advances=tuple(advances), chunk=chunk))
        for sequence in batch:
            if sequence.complete:
                self.halt(sequence.attempt)

    def _batch(self) -> tuple[dict[Sequence, list[Piece]], Shape]:
        """The first job's next input, with those that fit beside it in the chunk and in the memory reserved for it."""
        network, footprint = self._network, self._network.footprint
        first = next(sequence for sequence in self._planned if sequence.ready)
        lead, chunk = next(first.leased()), first.lease.chunk
        assert footprint.inputs
        room = footprint.inputs.alone(len(lead.tokens)) + footprint.prefill(chunk, 0)
        piece = self._cut(lead, chunk, room)
        batch, shape = {first: [piece]}, Shape().plus(piece)
        if piece.length < lead.remaining:
            return batch, shape
        for sequence in self._planned:
            for pending in sequence.leased():
                if pending is lead:
                    continue
                larger = shape.plus(piece := Piece(pending, pending.remaining))
                if larger.tokens > chunk or network.wasteful(larger) or network.peak(larger) > room:
                    break
                batch.setdefault(sequence, []).append(piece)
                shape = larger
        return batch, shape

    def _cut(self, lead: Input, chunk: int, room: int) -> Piece:
        if not self._network.divisible:
            return Piece(lead, lead.remaining)
        length = min(lead.remaining, chunk)
        while length > MIN_CHUNK and self._network.peak(Shape(1, length, len(lead.tokens))) > room:
            length = max(MIN_CHUNK, length // 2)
        return Piece(lead, length)

    def _fault(self, sequences: list[Sequence], cause: Literal["memory", "exception"], error: Exception) -> None:
        for sequence in sequences:
            log.warning("a sequence failed", request=sequence.job.id, cause=cause, exc_info=error)
            self.remove(sequence.attempt)
        self._report(Faulted(attempts=tuple(it.attempt for it in sequences), cause=cause, message=str(error)))
