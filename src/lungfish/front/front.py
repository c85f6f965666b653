"""Takes each request through admission to the scheduler."""

import itertools
import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import trio

from lungfish import models
from lungfish.chat.per_model import PerModel
from lungfish.chat.vocabulary import Vocabulary
from lungfish.errors import StartupError
from lungfish.front.admission import AdmissionClient
from lungfish.front.backlog import Backlog
from lungfish.front.scheduler import SchedulerClient
from lungfish.front.stream import GenerationRequest, RefusedError, Stopping, Stream
from lungfish.messages.admission import Admit, Admitted, Count, Counted
from lungfish.messages.control import ActorList, ActorStatus
from lungfish.messages.footprint import Capacity
from lungfish.messages.refusal import Broken
from lungfish.metrics import Metrics
from lungfish.settings import ModelSpec, Settings


class Front:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.admission = AdmissionClient()
        self.scheduler = SchedulerClient()
        self.metrics = Metrics()
        self.actors: tuple[ActorStatus, ...] = ()
        self._draining = False
        self._backlog = Backlog()
        self._arrivals = itertools.count()
        self._vocabularies = PerModel(Vocabulary.load)
        self._on_stop: set[Callable[[], None]] = set()  # One for each request in progress.

    @property
    def busy(self) -> bool:
        return bool(self._on_stop)

    def update_actors(self, listed: ActorList) -> None:
        self.actors = listed.actors
        self.admission.follow(listed)

    async def healthy(self) -> bool:
        """Raises `RefusedError` with the cause, where waiting alone will not help."""
        status = await self.scheduler.status()
        if status is not None and status.serving and self.admission.ready and not self._draining:
            await self._vocabulary(self.settings.model)
            return True
        causes = [self.admission.failure]
        if status:
            causes += [status.shortage, *(it.failure for it in status.models if it.name == self.settings.model.name)]
        if cause := next(filter(None, causes), None):
            raise RefusedError(Broken(message=cause))
        return False

    async def count(self, id: str, request: GenerationRequest) -> int:
        with trio.CancelScope() as scope, self._in_progress(scope.cancel):
            question = Count(id=id, model=self._spec(request), prompt=request.prompt)
            return (await self.admission.ask(question, Counted)).tokens
        raise RefusedError(Stopping())

    async def serve(self, id: str, request: GenerationRequest, *, task_status: trio.TaskStatus[Stream]) -> None:
        """Gives the stream at once. Cancelling this frees the request's slot, wherever it has got to."""
        spec = self._spec(request)
        stream = Stream(id, spec.name, next(self._arrivals), self.metrics.meter(spec.name), self.scheduler.send)
        with closing(stream), self._in_progress(stream.stop):
            task_status.started(stream)
            try:
                while True:  # Again, if the model is loaded from other files before the first token.
                    capacity = await self.scheduler.capacity(spec)
                    async with self._backlog.turn(capacity.max_running + self.settings.max_queued_requests):
                        admitted = await self._admit(id, spec, capacity, request)
                        stream.start(request, admitted, await self._vocabulary(spec, capacity.stamp))
                        await self.scheduler.serve(spec, stream)
            except Exception as error:
                stream.fail(error)

    async def warm_up(self) -> None:
        """Loads the vocabulary ahead of the first request. If this fails, so does that request, with the reason."""
        with suppress(RefusedError):
            await self._vocabulary(self.settings.model)

    def catch_up(self) -> None:
        """The next requests have waited through a restart."""
        self._backlog.open()

    def drain(self) -> None:
        """Refuses new requests, and lets the others go on."""
        self._draining = True

    def stop(self) -> None:
        """Ends every request with an error that asks its client to try again."""
        for stop in self._on_stop:
            stop()

    @contextmanager
    def _in_progress(self, stop: Callable[[], None]) -> Iterator[None]:
        self._on_stop.add(stop)
        try:
            yield
        finally:
            self._on_stop.remove(stop)

    def _spec(self, request: GenerationRequest) -> ModelSpec:
        """The model that serves a new request. While draining, none does."""
        if self._draining:
            raise RefusedError(Stopping())
        return self.scheduler.as_opened(models.lookup(request.model, self.settings))

    async def _admit(self, id: str, spec: ModelSpec, capacity: Capacity, request: GenerationRequest) -> Admitted:
        question = Admit(
            id=id,
            model=spec,
            capacity=capacity,
            prompt=request.prompt,
            max_tokens=request.max_tokens,
            sampling=request.sampling,
            seed=secrets.randbits(64) if request.seed is None else request.seed % 2**64,
            logprobs=request.logprobs,
        )
        return await self.admission.ask(question, Admitted)

    async def _vocabulary(self, spec: ModelSpec, stamp: str | None = None) -> Vocabulary:
        try:
            return await self._vocabularies.get(spec, stamp)
        except StartupError as error:
            raise RefusedError(Broken(message=str(error))) from None
