"""The scheduler as a state machine: messages come in, and `schedule` makes the decisions that they call for."""

from lungfish.cache.entry import BLOCK, Chain
from lungfish.errors import StartupError
from lungfish.memory.ledger import Urgency
from lungfish.messages import persistence as disk
from lungfish.messages import runner
from lungfish.messages import scheduler as front
from lungfish.messages.control import Excuse, Ready
from lungfish.messages.refusal import Broken, QueueFull
from lungfish.scheduling import keeping, leases, transfers
from lungfish.scheduling.disk import Shelf
from lungfish.scheduling.dispatch import Dispatcher
from lungfish.scheduling.models import Model, Models
from lungfish.scheduling.pressure import relieve
from lungfish.scheduling.replica import Replica
from lungfish.scheduling.report import report
from lungfish.scheduling.request import FAILS_AFTER, Request
from lungfish.scheduling.requests import Requests
from lungfish.scheduling.world import World
from lungfish.settings import ModelSpec, Settings


class Scheduler:
    def __init__(self, world: World, settings: Settings, running: tuple[ModelSpec, ...]) -> None:
        self.models = Models(world, settings)
        self.requests = Requests(world)
        self.shelves: dict[str, Shelf] = {}
        self.due = False  # Whether `schedule` has anything to do. Most steps of decoding leave it nothing.
        self._world = world
        self._settings = settings
        self._dispatcher = Dispatcher(world, settings, self.models, self.requests)
        self._disk_bytes = 0
        self._ready = False
        for spec in running:
            self.models.add(spec).started = True
        self._default = self.models.add(settings.model)

    @property
    def replicas(self) -> list[Replica]:
        return [replica for model in self.models.values() for replica in model.replicas.values()]

    @property
    def flushed(self) -> bool:
        return not any(model.working for model in self.models.values())

    def schedule(self) -> None:
        """Also to be called a few times a second, since some decisions wait on time."""
        self.due = False
        for model in list(self.models.values()):
            self._size_up(model)
        self.models.stop_idle(needed={request.job.model for request in self.requests.values()})
        for replica in self.replicas:
            transfers.expire(replica)
            replica.pinned.clear()
            for sequence in replica.sequences.values():
                if sequence.request.ended:
                    replica.halt(sequence)

        strained = []
        for ledger in self.models.ledgers.values():
            replicas = [replica for replica in self.replicas if replica.ledger is ledger]
            if not relieve(ledger, replicas):
                strained.append(ledger)
            # Before anything starts, so that no old plan's chunk meets a new sequence's state.
            for replica in replicas:
                leases.renew(replica)
        waiting = len(self.requests.queue)
        self._dispatcher.dispatch(strained)
        for replica in self.replicas:
            if len(self.requests.queue) != waiting:
                leases.renew(replica)
            if replica.ledger not in strained:
                transfers.save(replica)
                transfers.warm(replica)
        for ledger in self.models.ledgers.values():
            ledger.shed(max(ledger.usage().cache - ledger.cache_limit, -ledger.free), Urgency.POLITE)

    def _size_up(self, model: Model) -> None:
        try:
            self.models.size_up(model)
        except StartupError as error:
            if model is self._default:
                raise
            self.models.stop(model)
            self.model_failed(model.name, str(error))
        if not self._ready and (self._default.capacity or not self._default.started):
            self._ready = True
            self._world.to_supervisor(Ready())

    def model_failed(self, name: str, message: str) -> None:
        self.due = True
        if model := self.models.get(name):
            self.models.stopped(model)
            model.wanted = False
        self._world.to_front(front.NotOpened(model=name, message=message))
        for request in [request for request in self.requests.values() if request.job.model == name]:
            self.requests.end(request, Broken(message=message))

    def from_front(self, message: front.FromFront) -> None:
        self.due = True
        match message:
            case front.Open(model=spec):
                model = self.models.add(spec)
                model.wanted = not model.capacity
                if model.capacity:
                    self._world.to_front(front.Opened(model=model.name, capacity=model.capacity))
            case front.Submit(job=job, arrival=arrival):
                self._submit(Request(job, arrival))
            case front.Resubmit(job=job, arrival=arrival, reply=reply, record=record):
                request = Request(job, arrival, record.failures, record.furthest)
                request.chain.extend(reply)
                request.furthest = min(request.furthest, request.known - 1)
                self.requests.totals["resumed_streams"] += 1
                self.requests.enqueue(request)
            case front.Cancel(id=id) if id in self.requests:
                self.requests.end(self.requests[id])
            case front.Pause(id=id, paused=paused) if id in self.requests:
                self.requests[id].paused = paused
            case front.Inspect():
                self._world.to_front(
                    report(self._settings, self.models, self.requests, list(self.shelves.values()), self._disk_bytes)
                )

    def _submit(self, request: Request) -> None:
        limit = self._settings.max_queued_requests
        ahead = len(self.requests.queue)
        full = ahead >= limit and (ahead > 0 or not self._dispatcher.has_slot(request))
        self.requests.enqueue(request)
        if (refusal := self._dispatcher.cannot_fit(self.models[request.job.model], request)) or full:
            self.requests.end(request, refusal or QueueFull(limit=limit))
        else:
            self._world.to_front(front.Accepted(id=request.job.id))

    def front_gone(self) -> None:
        self.due = True
        for request in list(self.requests.values()):
            self.requests.end(request)

    def from_runner(self, index: int, message: runner.Report) -> None:
        if isinstance(message, runner.Hello):
            self._welcome(index, message)
        elif replica := self._replica(index):
            if isinstance(message, runner.Stepped):
                self._stepped(replica, message)
            else:
                self._heard(replica, message)

    def _replica(self, index: int) -> Replica | None:
        return next((replica for replica in self.replicas if replica.index == index), None)

    def _welcome(self, index: int, hello: runner.Hello) -> None:
        self.due = True
        model = self.models.get(hello.model)
        if not model or not model.started or index in model.retired:
            return
        if self._settings.disk_cache and hello.reuse != "never" and hello.setup not in self.shelves:
            self.shelves[hello.setup] = Shelf(self._world, hello.setup, hello.model)
        caching = self._settings.prompt_cache != 0 or self._settings.disk_cache != 0
        shelf = self.shelves.get(hello.setup)
        replica = Replica(self._world, index, hello, self.models.ledger(hello.device), shelf, model.pace, caching)
        self.models.join(model, replica)
        model.pace.remembered_rate = self._world.recall_rate(hello.setup)
        for entry in sorted(hello.held, key=lambda entry: -entry.end):
            replica.ram.add(entry)
        for parked in hello.parked:
            self._dispatcher.number_after(parked.attempt)
            chain = Chain(parked.tokens)
            keeping.hand_over(replica, parked.attempt, chain, len(chain))
        if shelf:
            shelf.ask()

    def _stepped(self, replica: Replica, step: runner.Stepped) -> None:
        if step.chunk:
            self.due = True
            replica.predictor.observe(step.chunk)
            if replica.pace.prefilled(step.chunk):
                self._world.remember_rate(replica.hello.setup, replica.pace.remembered_rate)
            replica.oldest_first = not replica.oldest_first
        for advance in step.advances:
            if not (sequence := replica.sequences.get(advance.attempt)):
                continue
            blocks, alone = sequence.computed // BLOCK, sequence.request.alone
            self.requests.advance(sequence, advance)
            passed = any(position <= sequence.computed for position in sequence.granted)
            if passed or sequence.computed // BLOCK != blocks:
                keeping.keep_up(replica, sequence)
                self.due = True
            self.due |= alone or sequence.request.ended or leases.needs_growth(sequence)

    def _heard(self, replica: Replica, message: runner.Report) -> None:
        self.due = True
        match message:
            case runner.Halted(attempt=attempt, computed=computed) if sequence := replica.sequences.get(attempt):
                sequence.computed = computed
                keeping.release(replica, sequence)
                self.requests.preempted(sequence.request)
            case runner.Faulted():
                self._faulted(replica, message)
            case runner.Loaded():
                transfers.loaded(replica, message)
            case runner.Missed(keys=keys):
                replica.drop([entry for key in keys if key not in replica.saving and (entry := replica.ram.get(key))])
                for key in keys:
                    transfers.saved(replica, key)
            case runner.Reading(spare=spare):
                replica.reading = message
                replica.ledger.read(spare)

    def _faulted(self, replica: Replica, fault: runner.Faulted) -> None:
        chunk = max((lease.chunk for lease in replica.plan.leases), default=None)
        for sequence in [replica.sequences.pop(attempt) for attempt in fault.attempts if attempt in replica.sequences]:
            if fault.cause == "exception":
                self.requests.end(sequence.request, Broken(message=fault.message))
                continue
            advice = "Compact the conversation, or restart with --kv-bits 8 or a lower --memory-budget."
            refusal = Broken(message=f"This request ran out of memory {FAILS_AFTER} times, the last alone. {advice}")
            self.requests.interrupted(sequence.request, refusal, chunk)
        if fault.cause == "memory":
            replica.ledger.shed(replica.ledger.usage().cache, Urgency.FORCED)

    def runner_gone(self, index: int) -> None:
        self.due = True
        if not (replica := self._replica(index)):
            return
        self.models.leave(self.models[replica.hello.model], replica)
        message = f"The runner died {FAILS_AFTER} times on this request, the last with it alone. See the server's log."
        for sequence in replica.sequences.values():
            if self.requests.interrupted(sequence.request, Broken(message=message)):
                self._world.to_supervisor(Excuse(runner=index))

    def disk_linked(self) -> None:
        for shelf in self.shelves.values():
            shelf.ask()

    def from_disk(self, news: disk.News) -> None:
        self.due = True
        if isinstance(news, disk.DiskUsage):
            self._disk_bytes = news.bytes
        elif shelf := self.shelves.get(news.setup):
            transfers.hear(shelf, [replica for replica in self.replicas if replica.shelf is shelf], news)

    def disk_gone(self) -> None:
        self.due = True
        for shelf in self.shelves.values():
            shelf.close()
        for replica in self.replicas:
            transfers.disk_gone(replica)
