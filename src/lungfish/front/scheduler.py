"""The front's side of the scheduler's link. A new scheduler is told all that the last one knew."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import trio

from lungfish.front.live import Live
from lungfish.front.request import RefusedError
from lungfish.front.signal import Signal
from lungfish.front.watch import Watch
from lungfish.link import Link
from lungfish.messages.footprint import Capacity
from lungfish.messages.refusal import Broken
from lungfish.messages.scheduler import (
    Accepted,
    Cancel,
    Failed,
    FromFront,
    Generated,
    Inspect,
    Interrupted,
    NotOpened,
    Open,
    Opened,
    Pause,
    Prefilled,
    ToFront,
)
from lungfish.messages.status import Status
from lungfish.settings import ModelSpec

_SNAPSHOT_PATIENCE = 0.3


@dataclass
class _Model:
    spec: ModelSpec
    capacity: Capacity | None = None
    failure: Broken | None = None
    waiters: int = 0


@dataclass
class _Submitted:
    live: Live
    watch: Watch
    changed: Signal = field(default_factory=Signal)


class SchedulerClient:
    def __init__(self) -> None:
        self.snapshot: Status | None = None  # The last one from the scheduler that is linked now.
        self._link: Link[FromFront, ToFront] | None = None
        self._models: dict[str, _Model] = {}
        self._opened: set[str] = set()  # On this link.
        self._submitted: dict[str, _Submitted] = {}  # Those that still need the scheduler.
        self._inspecting = False
        self._changed = Signal()

    def as_opened(self, spec: ModelSpec) -> ModelSpec:
        """Once a model is open, its name keeps that meaning, however its configuration is edited."""
        return self._models[spec.name].spec if spec.name in self._models else spec

    async def capacity(self, spec: ModelSpec) -> Capacity:
        """Waits only until the model's first load. After that, requests are queued whatever is restarting."""
        model = self._open(spec)
        model.waiters += 1
        try:
            await self._changed.until(lambda: model.capacity or model.failure)
        finally:
            model.waiters -= 1
        if model.failure:
            raise RefusedError(model.failure)
        assert model.capacity is not None
        return model.capacity

    async def inspect(self) -> Status | None:
        """A fresh snapshot; the last one if the scheduler is slow to answer; None if it is away."""
        if self._link is not None and not self._inspecting:
            self._inspecting = True
            self._link.send(Inspect())
        with trio.move_on_after(_SNAPSHOT_PATIENCE):
            await self._changed.until(lambda: not self._inspecting)
        return self.snapshot

    @contextmanager
    def submit(self, spec: ModelSpec, live: Live, watch: Watch) -> Iterator[Signal]:
        """Keeps `live` up to date, with a signal for each change. Leaving cancels whatever is still to come."""
        self._open(spec)
        submitted = self._submitted[live.job.id] = _Submitted(live, watch)
        self._send(live.submission())
        try:
            yield submitted.changed
        finally:
            self.cancel(live)

    def cancel(self, live: Live) -> None:
        if self._submitted.pop(live.job.id, None):
            self._send(Cancel(id=live.job.id))

    def pace(self, live: Live) -> None:
        """Pauses or resumes a request, by how far behind its client is."""
        if live.job.id in self._submitted and live.wants_pause != live.paused:
            live.paused = not live.paused
            self._send(Pause(id=live.job.id, paused=live.paused))

    async def attach(self, link: Link[FromFront, ToFront]) -> None:
        self._link = link
        self._opened.clear()
        self._restore()
        async for message in link:
            self._receive(message)
        self._link = self.snapshot = None
        self._inspecting = False
        self._changed.notify()

    def _restore(self) -> None:
        lives = sorted((submitted.live for submitted in self._submitted.values()), key=lambda live: live.arrival)
        in_use = {live.job.model for live in lives}
        for name, model in self._models.items():
            if model.waiters or name in in_use:
                self._open(model.spec)
        for live in lives:
            self._send(live.submission())
            if live.paused:
                self._send(Pause(id=live.job.id, paused=True))

    def _send(self, message: FromFront) -> None:
        if self._link is not None:
            self._link.send(message)

    def _open(self, spec: ModelSpec) -> _Model:
        model = self._models.setdefault(spec.name, _Model(spec))
        if spec.name not in self._opened:
            self._opened.add(spec.name)
            self._send(Open(model=model.spec))
        return model

    def _receive(self, message: ToFront) -> None:
        match message:
            case Status():
                self.snapshot = message
                self._inspecting = False
                self._changed.notify()
            case Opened(model=name, capacity=capacity):
                if name in self._models:
                    self._models[name].capacity = capacity
                    self._changed.notify()
            case NotOpened(model=name, message=why):
                self._give_up(name, Broken(message=why))
            case _ if submitted := self._submitted.get(message.id):
                self._update(submitted, message)

    def _give_up(self, name: str, failure: Broken) -> None:
        """Fails what needs the model, and forgets it, so that a later request tries again."""
        self._opened.discard(name)
        if model := self._models.pop(name, None):
            model.failure = failure
            self._changed.notify()
        for submitted in list(self._submitted.values()):
            if submitted.live.job.model == name:
                submitted.live.refusal = failure
                self.cancel(submitted.live)
                submitted.changed.notify()

    def _update(self, submitted: _Submitted, message: Accepted | Prefilled | Generated | Interrupted | Failed) -> None:
        live = submitted.live
        match message:
            case Accepted():
                live.accepted = True
            case Prefilled():
                live.prefilled(message)
            case Generated():
                if new := live.generated(message):
                    submitted.watch.tokens(new)
                if live.refusal:
                    self.cancel(live)
            case Interrupted(retries=retries):
                live.retries = retries
            case Failed(refusal=refusal):
                live.refusal = refusal
        if live.over:
            self._submitted.pop(message.id, None)
        self.pace(live)
        submitted.changed.notify()
