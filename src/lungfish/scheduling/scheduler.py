"""The scheduler as a state machine: messages come in, and `schedule` makes the decisions that they call for."""

from lungfish.cache.chain import Chain
from lungfish.errors import StartupError
from lungfish.memory.ledger import Ledger, Urgency
from lungfish.messages import persistence as disk
from lungfish.messages import runner
from lungfish.messages import scheduler as front
from lungfish.messages.control import Ready, ResetBackoff, Running
from lungfish.messages.entry import BLOCK
from lungfish.messages.refusal import Broken, QueueFull, Refusal
from lungfish.messages.retries import MAX_FAILURES
from lungfish.scheduling import keeping, leases, transfers
from lungfish.scheduling.disk import Shelf
from lungfish.scheduling.dispatch import Dispatcher
from lungfish.scheduling.model import Model
from lungfish.scheduling.models import Models
from lungfish.scheduling.pace import MAX_CHUNK
from lungfish.scheduling.pressure import relieve
from lungfish.scheduling.replica import Replica
from lungfish.scheduling.report import report
from lungfish.scheduling.request import Request
from lungfish.scheduling.requests import Requests
from lungfish.scheduling.world import World
from lungfish.settings import ModelSpec, Settings

_OUT_OF_MEMORY = Broken(
    message=f"This request ran out of memory {MAX_FAILURES} times, the last alone. "
    "Compact the conversation, or restart with --kv-bits 8 or a lower --memory-budget."
)
_KILLS_RUNNER = Broken(
    message=f"The runner died {MAX_FAILURES} times on this request, the last with it alone. "
    "If the server's log shows a lack of memory, compact the conversation or lower --memory-budget."
)


class Scheduler:
    def __init__(self, world: World, settings: Settings, running: Running) -> None:
        self.models = Models(world, settings)
        self.requests = Requests(world)
        self.shelves: dict[str, Shelf] = {}
        self.due = False  # Whether `schedule` has anything to do. Most steps of decoding leave it nothing.
        self._world = world
        self._settings = settings
        self._dispatcher = Dispatcher(world, settings, self.models, self.requests)
        self._disk_bytes = 0
        self._starting_up = not running.restarted
        self.models.add(settings.model)
        for spec in running.models:
            model = self.models.add(spec)
            model.started, model.inherited = True, running.restarted
        if running.restarted:
            world.to_supervisor(Ready())

    @property
    def flushed(self) -> bool:
        return not any(model.working for model in self.models.values())

    def schedule(self) -> None:
        """Also to be called a few times a second, since some decisions wait on time."""
        self.due = False
        for model in list(self.models.values()):
            self._size_up(model)
        self.models.stop_idle(spared={request.job.model for request in self.requests.queue})
        for replica in self.models.replicas:
            transfers.expire(replica)
            replica.halt_ended()
        strained = [ledger for ledger in self.models.ledgers.values() if not self._sustain(ledger)]
        self._start_waiting(strained)
        for replica in self.models.replicas:
            if replica.ledger not in strained:
                transfers.save(replica)
                transfers.warm(replica)
        for ledger in self.models.ledgers.values():
            ledger.shed(max(ledger.usage().cache - ledger.cache_limit, -ledger.free), Urgency.POLITE)
        self.models.launch()

    def _size_up(self, model: Model) -> None:
        decisive = self._starting_up and model.name == self._settings.model.name
        try:
            self.models.size_up(model)
        except StartupError as error:
            if decisive:
                raise
            self.model_failed(model.name, str(error))
        if decisive and (model.capacity or not model.started):
            self._starting_up = False
            self._world.to_supervisor(Ready())

    def _sustain(self, ledger: Ledger) -> bool:
        """Keeps a device's running sequences going, and tells whether there may be room for more."""
        replicas = [replica for replica in self.models.replicas if replica.ledger is ledger]
        well = relieve(ledger, replicas)
        # Before anything starts, so that no old plan's chunk meets a new sequence's state.
        for replica in replicas:
            leases.renew(replica)
        return well

    def _start_waiting(self, strained: list[Ledger]) -> None:
        # Only now, so that the pins of the last round have held through this one's evictions.
        for replica in self.models.replicas:
            replica.pinned.clear()
        waiting = len(self.requests.queue)
        self._dispatcher.dispatch(strained)
        if len(self.requests.queue) != waiting:
            for replica in self.models.replicas:
                leases.renew(replica)

    def model_failed(self, name: str, message: str) -> None:
        self.due = True
        if model := self.models.get(name):
            # The supervisor may have started it again by now, on an order that crossed this news.
            self.models.stop(model)
            model.capacity = model.wanted_behind = None
        self._world.to_front(front.NotOpened(model=name, message=message))
        for request in [request for request in self.requests.values() if request.job.model == name]:
            self.requests.end(request, Broken(message=message))

    def from_front(self, message: front.FromFront) -> None:
        self.due = True
        match message:
            case front.Open(model=spec):
                self._open(spec)
            case front.Submit(job=job, arrival=arrival):
                self._submit(Request(job, arrival))
            case front.Resubmit():
                self.requests.resume(message)
            case front.Cancel(id=id) if id in self.requests:
                self.requests.end(self.requests[id])
            case front.Pause(id=id, paused=paused) if id in self.requests:
                self.requests[id].paused = paused
            case front.Inspect():
                self._world.to_front(
                    report(self._settings, self.models, self.requests, list(self.shelves.values()), self._disk_bytes)
                )

    def _open(self, spec: ModelSpec) -> None:
        model = self.models.add(spec)
        if model.capacity:
            self._world.to_front(front.Opened(model=model.name, capacity=model.capacity))
        elif not model.wanted:
            model.wanted_behind = max((request.arrival for request in self.requests.values()), default=-1)

    def _submit(self, request: Request) -> None:
        model = self.models[request.job.model]
        refusal: Refusal | None = model.over_budget(request.known)
        if not refusal and self._dispatcher.queue_is_full(model):
            refusal = QueueFull(limit=self._settings.max_queued_requests)
        self.requests.enqueue(request)
        if refusal:
            self.requests.end(request, refusal)
        else:
            self._world.to_front(front.Accepted(id=request.job.id))

    def front_gone(self) -> None:
        self.due = True
        for request in list(self.requests.values()):
            self.requests.end(request)
        for model in self.models.values():
            model.wanted_behind = None

    def from_runner(self, index: int, message: runner.Report) -> None:
        if isinstance(message, runner.Hello):
            self._welcome(index, message)
        elif replica := self._replica(index):
            if isinstance(message, runner.Stepped):
                self._stepped(replica, message)
            else:
                self._heard(replica, message)

    def _replica(self, index: int) -> Replica | None:
        return next((replica for replica in self.models.replicas if replica.index == index), None)

    def _welcome(self, index: int, hello: runner.Hello) -> None:
        self.due = True
        if not (model := self.models.expecting(hello.model, index)):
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
        replica.stepped_at = self._world.now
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
                transfers.missed(replica, keys)
            case runner.Reading(spare=spare):
                replica.reading = message
                replica.ledger.read(spare)

    def _faulted(self, replica: Replica, fault: runner.Faulted) -> None:
        for sequence in [replica.sequences.pop(attempt) for attempt in fault.attempts if attempt in replica.sequences]:
            if fault.cause == "exception":
                self.requests.end(sequence.request, Broken(message=fault.message))
            else:
                # A plan that only decodes has the smallest chunk, which says nothing of what would fit.
                sequence.request.ran_out_of_memory(replica.planned_chunk if sequence.prefilling else MAX_CHUNK)
                self.requests.interrupted(sequence.request, _OUT_OF_MEMORY)
        if fault.cause == "memory":
            replica.ledger.shed(replica.ledger.usage().cache, Urgency.FORCED)

    def runner_gone(self, index: int) -> None:
        self.due = True
        if not (replica := self._replica(index)):
            return
        self.models.leave(replica)
        for sequence in replica.sequences.values():
            # The kernel's answer to a lack of memory is a kill, and MLX's on CPU is a crash.
            if sequence.prefilling:
                sequence.request.ran_out_of_memory(replica.planned_chunk)
            if self.requests.interrupted(sequence.request, _KILLS_RUNNER):
                self._world.to_supervisor(ResetBackoff(runner=index))

    def disk_linked(self) -> None:
        for shelf in self.shelves.values():
            shelf.ask()

    def from_disk(self, news: disk.News) -> None:
        self.due = True
        if isinstance(news, disk.DiskUsage):
            self._disk_bytes = news.bytes
        elif shelf := self.shelves.get(news.setup):
            transfers.hear(shelf, [replica for replica in self.models.replicas if replica.shelf is shelf], news)

    def disk_gone(self) -> None:
        self.due = True
        for shelf in self.shelves.values():
            shelf.close()
        for replica in self.models.replicas:
            transfers.disk_gone(replica)
