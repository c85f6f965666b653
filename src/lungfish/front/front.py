"""Takes each request through admission to the scheduler."""

import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from math import ceil

import structlog
import trio

from lungfish import models, tokens
from lungfish.chat.per_model import PerModel
from lungfish.chat.vocabulary import Vocabulary
from lungfish.errors import StartupError
from lungfish.front.admission import AdmissionClient
from lungfish.front.backlog import Backlog
from lungfish.front.choices import Choices, check_echo, of_prompt
from lungfish.front.pooling import OutdatedError, Pooled, PoolingRequest
from lungfish.front.pooling_queue import PoolingQueue
from lungfish.front.scheduler import SchedulerClient
from lungfish.front.stream import GenerationRequest, RefusedError, Stopping, Stream
from lungfish.front.waiters import Waiters
from lungfish.messages.admission import (
    Abilities,
    Admit,
    Admitted,
    AdmittedTexts,
    AdmitTexts,
    Count,
    Counted,
    Describe,
    Described,
)
from lungfish.messages.control import ActorList, ActorStatus
from lungfish.messages.footprint import Capacity
from lungfish.messages.refusal import Broken, Invalid
from lungfish.messages.scheduler import KeepAlive
from lungfish.messages.status import Status
from lungfish.messages.texts import Texts
from lungfish.metrics import Metrics
from lungfish.models.recipe import read_recipe
from lungfish.settings import ModelSpec, Settings, Task

log = structlog.get_logger()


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
        self._pooling = PoolingQueue(settings, self.scheduler, self._arrivals)
        self._vocabularies = PerModel(Vocabulary.load)
        self._recipes = PerModel(read_recipe)
        self._on_stop: set[Callable[[], None]] = set()  # One for each request in progress.

    @property
    def busy(self) -> bool:
        return bool(self._on_stop)

    @property
    def draining(self) -> bool:
        return self._draining

    def update_actors(self, listed: ActorList) -> None:
        self.actors = listed.actors
        self.admission.follow(listed)

    async def status(self) -> Status | None:
        """The scheduler's, which does not know of a drain."""
        status = await self.scheduler.status()
        return status.model_copy(update={"serving": False}) if status and self._draining else status

    async def healthy(self) -> bool:
        """Raises `RefusedError` with the cause, where waiting alone will not help."""
        status = await self.status()
        if status is not None and status.serving and self.admission.ready:
            await self._read_default()
            return True
        causes = [self.admission.failure]
        if status:
            causes += [status.shortage, *(it.failure for it in status.models if it.name == self.settings.model.name)]
        if cause := next(filter(None, causes), None):
            raise RefusedError(Broken(message=cause))
        return False

    async def count(self, id: str, request: GenerationRequest) -> int:
        with trio.CancelScope() as scope, self._in_progress(scope.cancel):
            question = Count(id=id, model=self._spec(request.model, "chat"), prompt=request.prompt)
            return (await self.admission.ask(question, Counted)).tokens
        raise RefusedError(Stopping())

    async def abilities(self, id: str, spec: ModelSpec) -> Abilities:
        """It has none if its files cannot be read. A request to it is told why."""
        with trio.CancelScope() as scope, self._in_progress(scope.cancel):
            if spec.task == "chat":
                with suppress(RefusedError):
                    return (await self.admission.ask(Describe(id=id, model=spec), Described)).abilities
            return Abilities()
        raise RefusedError(Stopping())

    async def serve(self, id: str, request: GenerationRequest, *, task_status: trio.TaskStatus[Stream]) -> None:
        """Gives the stream at once. Cancelling this frees the request's slot, wherever it has got to."""
        spec = self._spec(request.model, "chat")
        with self._stream(id, spec) as stream, self._then_kept(spec, request.keep_alive):
            task_status.started(stream)
            await self._generate(spec, stream, request)
            await trio.sleep_forever()  # Its client has yet to read all of it.

    async def serve_choices(
        self, id: str, requests: Sequence[GenerationRequest], n: int, *, task_status: trio.TaskStatus[Choices]
    ) -> None:
        """As `serve`, for `n` replies to each of some requests that differ in their prompts alone."""
        spec, group = self._spec(requests[0].model, "chat"), Waiters()
        with ExitStack() as stack:
            numbers = range(len(requests) * n)
            streams = [stack.enter_context(self._stream(f"{id}-{number:04}", spec, group)) for number in numbers]
            task_status.started(choices := Choices(id, streams, n, group))
            try:
                capacity = await self.scheduler.capacity(spec)
                admitted = []
                for index, request in enumerate(requests):  # All of them first, so that a refusal has its status.
                    with of_prompt(index if len(requests) > 1 else None):
                        admitted.append(await self._admit(streams[index * n].id, spec, capacity, request))
                check_echo(requests[0], admitted, n)
            except Exception as error:
                streams[0].fail(error)
            else:
                # Half of the slots, so that other requests pass a large one.
                at_once = max(2, capacity.max_running * self.settings.replicas // 2)
                await choices.run(requests, admitted, at_once, partial(self._generate, spec))
            await trio.sleep_forever()

    async def pool(self, id: str, request: PoolingRequest) -> Pooled:
        """A vector or a score for each text. Cancelling this ends the request's jobs."""
        spec, began = self._spec(request.model, request.texts.task), trio.current_time()
        self.metrics.pooling(spec.name, len(request.texts.texts))
        with trio.CancelScope() as scope, self._in_progress(scope.cancel), self._then_kept(spec, request.keep_alive):
            try:
                await self._recipes.get(spec)  # So that no runner is started only to say what is wrong.
            except StartupError as error:
                raise RefusedError(Invalid(field="model", message=str(error))) from None
            while True:
                with suppress(OutdatedError):
                    pooled = await self._pool(id, spec, request.texts)
                    sizes = {"inputs": len(pooled.results), "prompt_tokens": pooled.tokens}
                    seconds = round(trio.current_time() - began, 3)
                    log.info("pooled", request=id, model=spec.name, **sizes, seconds=seconds)
                    return replace(pooled, seconds=seconds)
        raise RefusedError(Stopping())

    async def warm_up(self) -> None:
        """Loads the vocabulary ahead of the first request. If this fails, so does that request, with the reason."""
        with suppress(RefusedError):
            await self._read_default()

    def unload(self, spec: ModelSpec) -> None:
        """Has its runners stopped as soon as they are idle."""
        self.scheduler.send(KeepAlive(model=spec.name, seconds=0))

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

    @contextmanager
    def _then_kept(self, spec: ModelSpec, seconds: float | None) -> Iterator[None]:
        """Only afterwards, since a short time could run out before the request reaches the scheduler."""
        try:
            yield
        finally:
            if seconds is not None:
                self.scheduler.send(KeepAlive(model=spec.name, seconds=seconds))

    @contextmanager
    def _stream(self, id: str, spec: ModelSpec, group: Waiters | None = None) -> Iterator[Stream]:
        stream = Stream(id, spec.name, next(self._arrivals), self.metrics.meter(spec.name), self.scheduler.send, group)
        with closing(stream), self._in_progress(stream.stop):
            yield stream

    async def _generate(
        self,
        spec: ModelSpec,
        stream: Stream,
        request: GenerationRequest,
        admitted: Admitted | None = None,
        follows: bool = False,
    ) -> None:
        """Returns once the stream has all its tokens, or its error."""
        try:
            while True:  # Again, if its job is outdated before the first token.
                capacity = await self.scheduler.capacity(spec)
                if stream.room is not None:  # Admission then leaves out the images that do not fit.
                    capacity = capacity.model_copy(update={"budget": capacity.footprint.weights + stream.room})
                async with self._backlog.turn(capacity.max_running + self.settings.max_queued_requests):
                    admitted = admitted or await self._admit(stream.id, spec, capacity, request)
                    check_echo(request, [admitted], 1)
                    stream.start(request, admitted, await self._vocabulary(spec, capacity.stamp), follows)
                    with self.scheduler.serving(spec, stream):
                        if not await stream.outdated():
                            return
                admitted = None
        except Exception as error:
            stream.fail(error)

    def _spec(self, name: str | None, task: Task) -> ModelSpec:
        """The model that serves a new request. While draining, none does."""
        if self._draining:
            raise RefusedError(Stopping())
        try:
            spec = self.scheduler.as_opened(models.lookup(name, self.settings, task))
        except models.WrongModelError as error:
            raise RefusedError(Invalid(field="model", message=str(error))) from None
        if spec.task != task:
            message = f"{spec.name} was loaded for {spec.task}. Run `lungfish restart` to take up its new settings."
            raise RefusedError(Invalid(field="model", message=message))
        return spec

    async def _read_default(self) -> None:
        if self.settings.model.task == "chat":
            await self._vocabulary(self.settings.model)

    async def _pool(self, id: str, spec: ModelSpec, texts: Texts) -> Pooled:
        """Raises `OutdatedError`."""
        capacity = await self.scheduler.capacity(spec)
        places = capacity.max_running + self.settings.max_queued_requests
        async with self._backlog.turn(ceil(places / self._pooling.per_request)):
            question = AdmitTexts(id=id, model=spec, capacity=capacity, texts=texts)
            admitted = await self.admission.ask(question, AdmittedTexts)
            results = await self._pooling.run(spec, admitted.jobs)
        in_order = [result for _, result in sorted(zip(admitted.order, results, strict=True))]
        return Pooled(id, spec.name, in_order, sum(tokens.count(job.prompt) for job in admitted.jobs))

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
            scores_prompt=request.scores_prompt,
        )
        return await self.admission.ask(question, Admitted)

    async def _vocabulary(self, spec: ModelSpec, stamp: str | None = None) -> Vocabulary:
        try:
            return await self._vocabularies.get(spec, stamp)
        except StartupError as error:
            raise RefusedError(Broken(message=str(error))) from None
