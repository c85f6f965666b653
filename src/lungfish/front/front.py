"""A request's way from its arrival to its last token."""

import itertools
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import trio

from lungfish import models
from lungfish.chat.reader import ReplyReader
from lungfish.chat.vocabulary import Vocabulary
from lungfish.errors import StartupError
from lungfish.front.admission import AdmissionClient
from lungfish.front.live import Live
from lungfish.front.reply import Reply
from lungfish.front.request import RefusedError, Request, Stopping
from lungfish.front.scheduler import SchedulerClient
from lungfish.front.ticket import Ticket
from lungfish.front.watch import Watch
from lungfish.messages.admission import Admit, Admitted, Count, Counted, Refused
from lungfish.messages.control import ActorList, ActorStatus
from lungfish.messages.refusal import Broken, TooLong
from lungfish.metrics import Metrics
from lungfish.settings import ModelSpec, Settings


class Front:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.admission = AdmissionClient()
        self.scheduler = SchedulerClient()
        self.metrics = Metrics()
        self.actors: tuple[ActorStatus, ...] = ()
        self.draining = False
        self._arrivals = itertools.count()
        self._vocabularies: dict[Path, Vocabulary] = {}
        self._loading = trio.Lock()
        self._unaccepted: set[trio.CancelScope] = set()
        self._replies: set[Reply] = set()

    def update_actors(self, listed: ActorList) -> None:
        self.actors = listed.actors
        self.admission.set_started(any(actor.role == "admission" and actor.ready for actor in listed.actors))

    async def healthy(self) -> bool:
        snapshot = await self.scheduler.inspect()
        return snapshot is not None and snapshot.serving and self.admission.ready and not self.draining

    async def count(self, id: str, request: Request) -> int:
        with self._until_stopped():
            answer = await self.admission.ask(Count(id=id, model=self._spec(request), prompt=request.prompt))
        if isinstance(answer, Refused):
            raise RefusedError(answer.refusal)
        assert isinstance(answer, Counted)
        return answer.tokens

    async def serve(self, id: str, request: Request, *, task_status: trio.TaskStatus[Ticket]) -> None:
        """Gives a ticket at once. Cancelling this frees the request's slot, wherever it has got to."""
        spec = self._spec(request)
        task_status.started(ticket := Ticket(id, spec.name))
        try:
            async with self._reply(id, spec, request) as reply:
                ticket.settle(reply)
                await trio.sleep_forever()
        except Exception as error:
            ticket.settle(error)

    @asynccontextmanager
    async def _reply(self, id: str, spec: ModelSpec, request: Request) -> AsyncIterator[Reply]:
        """Enters once the scheduler has accepted the request."""
        arrival = next(self._arrivals)
        watch = Watch(id, spec.name, self.metrics)
        with self._until_stopped():
            admitted = await self._admit(id, spec, request)
            vocabulary = await self._vocabulary(spec)
        live = Live(admitted.job, arrival)
        if (room := admitted.job.max_tokens) < request.least_room:
            raise RefusedError(
                TooLong(tokens=live.prompt_tokens + request.least_room, context=live.prompt_tokens + room)
            )
        reader = ReplyReader(vocabulary, admitted.job, admitted.reply_format, request.stop_strings)
        with self.scheduler.submit(spec, live, watch) as changed:
            with self._until_stopped():
                await changed.until(lambda: live.accepted or live.refusal)
            if live.refusal and not live.accepted:
                raise RefusedError(live.refusal)
            watch.accepted(live)
            reply = Reply(live, changed, self.scheduler, vocabulary, reader, admitted.reply_format.opens_with_thought)
            self._replies.add(reply)
            try:
                yield reply
            finally:
                self._replies.remove(reply)
                watch.ended(live, reply.outcome or "client_left", reply.usage.reply)

    async def _vocabulary(self, spec: ModelSpec) -> Vocabulary:
        if spec.path not in self._vocabularies:
            async with self._loading:
                if spec.path not in self._vocabularies:
                    self._vocabularies[spec.path] = await trio.to_thread.run_sync(_load_vocabulary, spec)
        return self._vocabularies[spec.path]

    async def warm_up(self) -> None:
        """Spares the first request the wait. If this fails, so does that request, with the reason."""
        with suppress(RefusedError):
            await self._vocabulary(self.settings.model)

    def stop(self) -> None:
        """Ends every request with an error that asks its client to try again."""
        for scope in self._unaccepted:
            scope.cancel()
        for reply in self._replies:
            reply.stop()

    @contextmanager
    def _until_stopped(self) -> Iterator[None]:
        with trio.CancelScope() as scope:
            self._unaccepted.add(scope)
            try:
                yield
            finally:
                self._unaccepted.remove(scope)
        if scope.cancel_called:
            raise RefusedError(Stopping())

    def _spec(self, request: Request) -> ModelSpec:
        return self.scheduler.as_opened(models.lookup(request.model, self.settings))

    async def _admit(self, id: str, spec: ModelSpec, request: Request) -> Admitted:
        question = Admit(
            id=id,
            model=spec,
            capacity=await self.scheduler.capacity(spec),
            prompt=request.prompt,
            max_tokens=request.max_tokens,
            sampling=request.sampling,
            seed=secrets.randbits(64) if request.seed is None else request.seed % 2**64,
            logprobs=request.logprobs,
        )
        answer = await self.admission.ask(question)
        if isinstance(answer, Refused):
            raise RefusedError(answer.refusal)
        assert isinstance(answer, Admitted)
        return answer


def _load_vocabulary(spec: ModelSpec) -> Vocabulary:
    try:
        return Vocabulary.load(spec)
    except StartupError as error:
        raise RefusedError(Broken(message=str(error))) from None
