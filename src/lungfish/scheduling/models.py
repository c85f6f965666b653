"""Which models have runners: started on demand, stopped when idle, all under the same ledgers."""

from dataclasses import dataclass, field

from lungfish.errors import StartupError
from lungfish.memory.capacity import MODEST_REPLY, Capacity, plan_capacity, working_memory
from lungfish.memory.ledger import Ledger
from lungfish.messages.control import StartModel, StopModel
from lungfish.messages.runner import Hello
from lungfish.messages.scheduler import Opened
from lungfish.scheduling.pace import Pace
from lungfish.scheduling.replica import Replica
from lungfish.scheduling.world import World
from lungfish.settings import ModelSpec, Settings

# A model that was just opened is about to get its first request, so it is not idle yet.
FRESH_SECONDS = 2.0
_REPLAN_GROWTH = 1.05


@dataclass(eq=False)
class Model:
    spec: ModelSpec
    weights: int  # Of one runner: guessed from the files, then measured.
    busy_until: float
    started: bool = False
    wanted: bool = False  # The front waits for its capacity.
    capacity: Capacity | None = None
    hello: Hello | None = None
    replicas: dict[int, Replica] = field(default_factory=dict)
    devices: dict[int, str] = field(default_factory=dict)  # Of each runner seen, alive or not.
    retired: set[int] = field(default_factory=set)  # Runners told to stop, whose last words may still arrive.
    pace: Pace = field(default_factory=Pace)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def working(self) -> bool:
        return any(replica.sequences or replica.unsaved or replica.saving for replica in self.replicas.values())


class Models(dict[str, Model]):
    def __init__(self, world: World, settings: Settings) -> None:
        super().__init__()
        self.ledgers: dict[str, Ledger] = {}
        self._world = world
        self._settings = settings

    def add(self, spec: ModelSpec) -> Model:
        """A running model keeps the settings that it started with."""
        if spec.name not in self or (self[spec.name].spec != spec and not self[spec.name].started):
            self[spec.name] = Model(spec, self._world.weights_on_disk(spec), self._world.now)
        return self[spec.name]

    def ledger(self, device: str) -> Ledger:
        if device not in self.ledgers:
            self.ledgers[device] = Ledger(self._settings.prompt_cache, self._settings.reserve)
        return self.ledgers[device]

    def join(self, model: Model, replica: Replica) -> None:
        hello, ledger = replica.hello, replica.ledger
        model.hello, model.weights = hello, hello.footprint.weights
        model.replicas[replica.index], model.devices[replica.index] = replica, hello.device
        model.busy_until = self._world.now + FRESH_SECONDS
        ledger.accounts.append(replica)
        ledger.ceiling = max(ledger.ceiling, hello.ceiling)
        ledger.read(hello.reading.spare)
        self._promise(model)

    def leave(self, model: Model, replica: Replica) -> None:
        del model.replicas[replica.index]
        replica.ledger.accounts.remove(replica)
        self._promise(model)

    def _promise(self, model: Model) -> None:
        """Holds the weights of runners that are on their way. One never seen may come up on any device."""
        unseen = -(-(self._settings.replicas - len(model.devices)) // max(1, len(self.ledgers)))
        for device, ledger in self.ledgers.items():
            away = sum(where == device and index not in model.replicas for index, where in model.devices.items())
            ledger.promised[model.name] = model.weights * (away + max(0, unseen)) * model.started

    def room(self, model: Model, device: str, limit: int) -> int:
        """What a limit leaves to one of a model's runners, once its others on that device have their weights."""
        return limit - model.weights * (list(model.devices.values()).count(device) - 1)

    def size_up(self, model: Model) -> None:
        """Settles a model's capacity once all its runners are known, and again if more memory turns up."""
        if not model.replicas or (len(model.devices) < self._settings.replicas and not model.wanted):
            return
        budget = min(self.room(model, device, self.ledgers[device].best) for device in model.devices.values())
        if model.capacity and model.capacity.budget <= budget < model.capacity.budget * _REPLAN_GROWTH:
            return
        replica = next(iter(model.replicas.values()))
        asked = self._settings.max_running_requests
        share = self._settings.model_copy(
            update={"max_running_requests": asked and -(-asked // self._settings.replicas)}
        )
        checkpoints = replica.caching and not replica.anywhere
        try:
            capacity, warnings = plan_capacity(
                replica.footprint, budget, replica.hello.context_limit, model.spec, share, checkpoints
            )
        except StartupError:
            if model.capacity:
                return
            raise
        model.capacity, model.wanted = capacity, False
        for warning in warnings:
            self._world.log(warning, warning=True, model=model.name)
        self._world.to_front(Opened(model=model.name, capacity=capacity))

    def start(self, model: Model) -> bool:
        """Starts a model's runners, stopping idle models to make room. False while busy ones hold the room."""
        others = [other for other in self.values() if other.started and other is not model]
        if model.hello:
            size = model.weights + working_memory(model.hello.footprint, 2 * MODEST_REPLY)
        else:
            # Beside its weights, a runner holds about what the others do beside theirs.
            beside = [other.weights - self._world.weights_on_disk(other.spec) for other in others]
            size = model.weights + max([0, *beside])
        size *= -(-self._settings.replicas // max(1, len(self.ledgers)))
        while any(other.started for other in others) and not self._fits(size):
            if not self.stop_idlest(but=model):
                return False
        model.started = True
        self._promise(model)
        self._world.to_supervisor(StartModel(model=model.spec))
        return True

    def _fits(self, size: int) -> bool:
        """Cached entries do not count: they are evicted as soon as the weights are promised."""
        return all(ledger.free + ledger.usage().cache >= size for ledger in self.ledgers.values())

    def stop_idlest(self, but: Model) -> bool:
        idle = [model for model in self.values() if model is not but and self._idle_for(model) > 0]
        if idle:
            self.stop(max(idle, key=self._idle_for))
        return bool(idle)

    def stop_idle(self, needed: set[str]) -> None:
        timeout = self._settings.idle_timeout
        for model in self.values():
            if model.working:
                model.busy_until = self._world.now
            elif timeout and model.name not in needed and self._idle_for(model) > timeout:
                self.stop(model)

    def _idle_for(self, model: Model) -> float:
        return self._world.now - model.busy_until if model.replicas and not model.working else 0.0

    def stop(self, model: Model) -> None:
        self._world.log("stopping model", model=model.name)
        self._world.to_supervisor(StopModel(model=model.name))
        self.stopped(model)

    def stopped(self, model: Model) -> None:
        model.started = False
        model.retired.update(model.devices)
        model.devices.clear()
        for replica in list(model.replicas.values()):
            self.leave(model, replica)
        self._promise(model)
