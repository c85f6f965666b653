"""The front's side of the scheduler's link. A new scheduler is told all that the last one knew."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import trio

from lungfish.front.pooling import PoolingJob
from lungfish.front.stream import RefusedError, Stream
from lungfish.front.waiters import Waiters
from lungfish.link import Link
from lungfish.messages.footprint import Capacity
from lungfish.messages.refusal import Broken
from lungfish.messages.scheduler import FromFront, Inspect, NotOpened, Open, Opened, ToFront
from lungfish.messages.status import Status
from lungfish.settings import ModelSpec

_STATUS_TIMEOUT = 0.3


@dataclass
class _Model:
    spec: ModelSpec
    capacity: Capacity | None = None
    failure: Broken | None = None
    waiting: int = 0  # Requests that wait for its capacity.


class SchedulerClient:
    def __init__(self) -> None:
        self._link: Link[FromFront, ToFront] | None = None
        self._models: dict[str, _Model] = {}
        self._opened: set[str] = set()  # On this link.
        self._streams: dict[str, Stream | PoolingJob] = {}
        self._status: Status | None = None  # The last one on this link.
        self._inspecting = False
        self._waiters = Waiters()

    def as_opened(self, spec: ModelSpec) -> ModelSpec:
        """Once a model is open, its name keeps that meaning, however its configuration is edited."""
        return self._models[spec.name].spec if spec.name in self._models else spec

    async def capacity(self, spec: ModelSpec) -> Capacity:
        """Waits only until the model's first load. After that, requests are queued whatever is restarting."""
        model = self._open(spec)
        model.waiting += 1
        try:
            await self._waiters.until(lambda: model.capacity or model.failure)
        finally:
            model.waiting -= 1
        if model.failure:
            raise RefusedError(model.failure)
        assert model.capacity is not None
        return model.capacity

    async def status(self) -> Status | None:
        """A fresh one; the last one if the scheduler is slow to answer; None if it is down."""
        if self._link is not None and not self._inspecting:
            self._inspecting = True
            self._link.send(Inspect())
        with trio.move_on_after(_STATUS_TIMEOUT):
            await self._waiters.until(lambda: not self._inspecting)
        return self._status

    @contextmanager
    def serving(self, spec: ModelSpec, stream: Stream | PoolingJob) -> Iterator[None]:
        """Submits it, and meanwhile passes it the scheduler's messages."""
        self._open(spec)
        self._streams[stream.id] = stream
        try:
            stream.submit()
            yield
        finally:
            del self._streams[stream.id]

    def send(self, message: FromFront) -> None:
        """Drops it while there is no link, since `attach` restores all that matters."""
        if self._link is not None:
            self._link.send(message)

    async def attach(self, link: Link[FromFront, ToFront]) -> None:
        self._link = link
        self._opened.clear()
        for name, model in self._models.items():
            if model.waiting or any(stream.model == name for stream in self._scheduled()):
                self._open(model.spec)
        for stream in sorted(self._scheduled(), key=lambda stream: stream.arrival):
            stream.submit()
        async for message in link:
            self._receive(message)
        self._link = self._status = None
        self._inspecting = False
        self._waiters.wake()

    def _scheduled(self) -> list[Stream | PoolingJob]:
        return [stream for stream in self._streams.values() if stream.scheduled]

    def _open(self, spec: ModelSpec) -> _Model:
        model = self._models.setdefault(spec.name, _Model(spec))
        if spec.name not in self._opened:
            self._opened.add(spec.name)
            self.send(Open(model=model.spec))
        return model

    def _receive(self, message: ToFront) -> None:
        match message:
            case Status():
                self._status, self._inspecting = message, False
                self._waiters.wake()
            case Opened(model=name, capacity=capacity):
                if name in self._models:
                    self._models[name].capacity = capacity
                    self._waiters.wake()
            case NotOpened(model=name, message=why):
                self._fail_model(name, Broken(message=why))
            case _ if stream := self._streams.get(message.id):
                stream.receive(message)

    def _fail_model(self, name: str, failure: Broken) -> None:
        """Fails what needs the model, and forgets it, so that a later request tries again."""
        self._opened.discard(name)
        if model := self._models.pop(name, None):
            model.failure = failure
            self._waiters.wake()
        for stream in self._scheduled():
            if stream.model == name:
                stream.fail(RefusedError(failure))
