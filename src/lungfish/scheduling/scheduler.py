"""The scheduler as a state machine: messages come in, and `schedule` makes the decisions that they call for."""

from lungfish.errors import StartupError
from lungfish.memory.ledger import Ledger, Urgency
from lungfish.messages import persistence, runner
from lungfish.messages import scheduler as front
from lungfish.messages.control import Ready, ResetBackoff, Running
from lungfish.messages.refusal import Broken, QueueFull, Refusal, WeightsChanged
from lungfish.messages.retries import MAX_FAILURES
from lungfish.scheduling.disk import DiskTier
from lungfish.scheduling.dispatch import Dispatcher
from lungfish.scheduling.models import Model, Models
from lungfish.scheduling.pressure import relieve
from lungfish.scheduling.replica import Replica
from lungfish.scheduling.report import report
from lungfish.scheduling.requests import Request, Requests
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
        self.disks: dict[str, DiskTier] = {}  # By setup.
        self.due = False  # Whether `schedule` has anything to do. Most steps of decoding leave it nothing.
        self._world = world
        self._settings = settings
        self._dispatcher = Dispatcher(world, settings, self.models, self.requests)
        self._disk_usage = persistence.DiskUsage()
        self._starting_up = not running.restarted
        self.models.add(settings.model)
        self.models.adopt(running.models, inherited=running.restarted)
        if running.restarted:
            world.to_supervisor(Ready())

    @property
    def flushed(self) -> bool:
        return not any(model.working for model in self.models.values())

    def flush(self) -> None:
        """Has all that waits written now. `flushed` tells when it has been."""
        for model in self.models.values():
            model.flush()

    def schedule(self) -> None:
        """Also to be called a few times a second, since some decisions wait on time."""
        self.due = False
        for model in list(self.models.values()):
            self._size_up(model)
        self._end_outdated()
        self.models.retry_default()
        self.models.stop_idle(spared={request.job.model for request in self.requests.queue})
        self.models.stop_grown()
        for replica in self.models.replicas:
            replica.tidy()
        strained = [ledger for ledger in self.models.ledgers.values() if not self._sustain(ledger)]
        if known := self.models.accounted_for:
            self._start_waiting(strained)
        for replica in self.models.replicas:
            replica.cache.transfer(start_new=known and replica.ledger not in strained)
        for ledger in self.models.ledgers.values():
            ledger.shed(max(ledger.usage().cache - ledger.cache_limit, -ledger.free), Urgency.POLITE)
        for replica in self.models.replicas:
            replica.sync()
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

    def _end_outdated(self) -> None:
        """Waits for the new capacity, with which the front admits again each request that has no reply yet."""
        for request in list(self.requests.queue):
            model = self.models[request.job.model]
            if model.capacity and model.capacity.stamp != request.job.stamp:
                self.requests.end(request, WeightsChanged(model=model.name))

    def _sustain(self, ledger: Ledger) -> bool:
        """Keeps a device's running sequences going, and tells whether there may be room for more."""
        replicas = [replica for replica in self.models.replicas if replica.ledger is ledger]
        well = relieve(ledger, replicas)
        # Before anything starts, since a new sequence may get the memory of the old plan's chunk.
        for replica in replicas:
            replica.renew()
        return well

    def _start_waiting(self, strained: list[Ledger]) -> None:
        # Only now, so that the pins of the last round have held through this one's evictions.
        for replica in self.models.replicas:
            replica.cache.unpin()
        waiting = len(self.requests.queue)
        self._dispatcher.dispatch(strained)
        if len(self.requests.queue) != waiting:
            for replica in self.models.replicas:
                replica.renew()

    def model_failed(self, name: str, message: str) -> None:
        self.due = True
        self.models.fail(name, message)
        self._world.to_front(front.NotOpened(model=name, message=message))
        for request in [request for request in self.requests.values() if request.job.model == name]:
            self.requests.end(request, Broken(message=message))

    def reload(self, name: str) -> None:
        """Starts afresh a model whose files have changed, and requeues its requests."""
        self.due = True
        if model := self.models.get(name):
            for replica in model.replicas.values():
                for sequence in replica.sequences.values():
                    self.requests.preempted(sequence.request)
            self.models.unload(model)
            self.models.want(model, behind=-1)

    def from_front(self, message: front.FromFront) -> None:
        self.due = True
        match message:
            case front.Open(model=spec):
                self._open(spec)
            case front.Submit(job=job, arrival=arrival, follows=follows):
                self._submit(Request(job, arrival), bounded=not follows)
            case front.Resubmit():
                self.requests.resume(message)
            case front.Cancel(id=id) if id in self.requests:
                self.requests.end(self.requests[id])
            case front.Pause(id=id, paused=paused) if id in self.requests:
                self.requests[id].pause(paused)
            case front.Inspect():
                self._world.to_front(
                    report(self._settings, self.models, self.requests, list(self.disks.values()), self._disk_usage)
                )

    def _open(self, spec: ModelSpec) -> None:
        model = self.models.add(spec)
        if model.capacity:
            self._world.to_front(front.Opened(model=model.name, capacity=model.capacity))
        else:
            self.models.want(model, behind=max((request.arrival for request in self.requests.values()), default=-1))

    def _submit(self, request: Request, bounded: bool) -> None:
        model = self.models[request.job.model]
        refusal: Refusal | None = model.over_budget(request.known, request)
        if not refusal and bounded and self._dispatcher.queue_is_full(model):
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
        self.models.want_none()

    def from_runner(self, index: int, message: runner.Report) -> None:
        replica = self._replica(index)
        self.due |= not isinstance(message, runner.Stepped)
        match message:
            case runner.Hello():
                self._welcome(index, message)
            case runner.Stepped() if replica:
                self.due |= replica.stepped(message)
            case runner.Halted() if replica:
                replica.halted(message.attempt, message.computed)
            case runner.Faulted() if replica:
                self._faulted(replica, message)
            case runner.Loaded() | runner.Missed() if replica:
                replica.cache.hear(message)
            case runner.Freed() if replica:
                replica.ledger.freed(index)
            case runner.Reading() if replica:
                replica.read(message)

    def _replica(self, index: int) -> Replica | None:
        return next((replica for replica in self.models.replicas if replica.index == index), None)

    def _welcome(self, index: int, hello: runner.Hello) -> None:
        if not (model := self.models.expecting(hello.model, index)):
            return
        if any(replica.hello.stamp != hello.stamp for replica in model.replicas.values()):
            self.reload(model.name)
            return
        if self._settings.disk_cache and hello.reuse != "never" and hello.setup not in self.disks:
            self.disks[hello.setup] = DiskTier(self._world, hello.setup, hello.model)
        caching = self._settings.caching
        ledger, disk = self.models.ledger(hello.device), self.disks.get(hello.setup)
        self.models.join(model, Replica(self._world, index, hello, self.requests, ledger, disk, model.rates, caching))
        for parked in hello.parked:
            self._dispatcher.number_after(parked.attempt)
        if disk:
            disk.ask_inventory()

    def _faulted(self, replica: Replica, fault: runner.Faulted) -> None:
        for attempt in fault.attempts:
            if not (request := replica.lose(attempt, short_of_memory=fault.cause == "memory")):
                continue
            match fault.cause:
                case "memory":
                    self.requests.interrupted(request, _OUT_OF_MEMORY)
                case "miss":
                    self.requests.interrupted(request, Broken(message=fault.message))
                case "tower":
                    self.models.go_blind(self.models[request.job.model])
                    self.requests.end(request, WeightsChanged(model=request.job.model))  # The front admits it again.
                case "exception":
                    self.requests.end(request, Broken(message=fault.message))
        if fault.cause == "memory":
            replica.ledger.shed(replica.ledger.usage().cache, Urgency.FORCED)

    def runner_gone(self, index: int) -> None:
        self.due = True
        if not (replica := self._replica(index)):
            return
        self.models.leave(replica)
        for sequence in list(replica.sequences.values()):
            # A death in prefill may be for lack of memory: the kernel kills for that, and MLX on CPU crashes.
            replica.lose(sequence.attempt, short_of_memory=sequence.prefilling)
            if self.requests.interrupted(sequence.request, _KILLS_RUNNER):
                self._world.to_supervisor(ResetBackoff(runner=index))

    def disk_linked(self) -> None:
        for disk in self.disks.values():
            disk.ask_inventory()

    def from_disk(self, news: persistence.News) -> None:
        self.due = True
        if isinstance(news, persistence.DiskUsage):
            self._disk_usage = news
        elif disk := self.disks.get(news.setup):
            disk.hear(news)
            for replica in self.models.replicas:
                if replica.hello.setup == news.setup:
                    replica.cache.hear(news)

    def disk_gone(self) -> None:
        self.due = True
        for disk in self.disks.values():
            disk.close()
        for replica in self.models.replicas:
            replica.cache.disk_gone()
