"""A request to a pooling model in the front: its jobs, and their results as they come."""

from collections.abc import Callable
from dataclasses import dataclass

import trio

from lungfish.front.stream import RefusedError
from lungfish.messages.job import Job
from lungfish.messages.refusal import WeightsChanged
from lungfish.messages.retries import Retries
from lungfish.messages.scheduler import (
    Accepted,
    Cancel,
    Failed,
    FromFront,
    Interrupted,
    News,
    Prefilled,
    Resubmit,
    Results,
    Submit,
)
from lungfish.messages.texts import Texts


@dataclass(frozen=True)
class PoolingRequest:
    model: str | None
    texts: Texts
    keep_alive: float | None = None  # As in a `GenerationRequest`.


@dataclass(frozen=True)
class Pooled:
    id: str
    model: str
    results: list[bytes]  # For each text, in the request's order: little-endian float32.
    tokens: int
    seconds: float = 0  # From the request's arrival.


class OutdatedError(Exception):
    """The model was loaded from other files, whose results must not be mixed with the earlier ones."""


class PoolingJob:
    """One of a request's jobs, which any scheduler can run from its start. Each takes its own place in the queue."""

    def __init__(self, job: Job, arrival: int, follows: bool, send: Callable[[FromFront], None]) -> None:
        self.id = f"{job.id}-{arrival}"
        self.model = job.model
        self.arrival = arrival
        self._job = job.model_copy(update={"id": self.id})
        self._follows = follows
        self._send = send
        self._accepted = False
        self._retries = Retries()
        self._outcome: bytes | Exception = b""
        self._ended = trio.Event()

    @property
    def scheduled(self) -> bool:
        return not self._ended.is_set()

    def submit(self) -> None:
        if self._accepted:
            self._send(Resubmit(job=self._job, arrival=self.arrival, reply=b"", retries=self._retries))
        else:
            self._send(Submit(job=self._job, arrival=self.arrival, follows=self._follows))

    def receive(self, message: News) -> None:
        match message:
            case Accepted():
                self._accepted = True
            case Prefilled(computed=computed):
                self._retries = self._retries.reached(computed)
            case Interrupted(retries=retries):
                self._retries = retries
            case Results(values=values):
                self._end(values)
            case Failed(refusal=refusal):
                self._end(OutdatedError() if isinstance(refusal, WeightsChanged) else RefusedError(refusal))

    def fail(self, error: Exception) -> None:
        self.close()
        self._end(error)

    def close(self) -> None:
        if self.scheduled:
            self._send(Cancel(id=self.id))

    async def results(self) -> list[bytes]:
        """For each of its inputs."""
        await self._ended.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        assert self._job.inputs
        size = len(self._outcome) // len(self._job.inputs.lengths)
        return [self._outcome[start : start + size] for start in range(0, len(self._outcome), size)]

    def _end(self, outcome: bytes | Exception) -> None:
        if self.scheduled:
            self._outcome = outcome
            self._ended.set()
