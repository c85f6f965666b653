"""Which models have runners: started on demand, stopped when idle, all under the same ledgers."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from math import ceil, inf

from lungfish.errors import StartupError, TooEarlyError
from lungfish.memory.capacity import MODEST_REPLY, least_scoring, plan_capacity, working_memory
from lungfish.memory.geometry import StartNeeds
from lungfish.memory.ledger import Ledger, Urgency
from lungfish.messages.control import StartModel, StopModel
from lungfish.messages.footprint import Capacity
from lungfish.messages.refusal import OverBudget
from lungfish.messages.runner import Hello
from lungfish.messages.scheduler import Opened
from lungfish.scheduling.rates import Rates
from lungfish.scheduling.replica import Replica
from lungfish.scheduling.requests import Request
from lungfish.scheduling.world import World
from lungfish.settings import ModelSpec, Settings

# A model that was just opened is not idle: its first request is still being tokenised.
FRESH_SECONDS = 5.0
_REPLAN_GROWTH = 1.05
_NOTHING = StartNeeds(0, 0)
_LOOK_SECONDS = 1.0  # Between two looks at the files of a model that failed.
_GREETING_SECONDS = 10.0  # How long a restarted scheduler waits to hear what every runner holds.
_GROWN_SECONDS = 3.0  # Of idleness, after which readings no longer show what the last request held.


@dataclass(eq=False)
class Model:
    spec: ModelSpec
    busy_until: float
    file_bytes: int = 0  # One runner's part of its files, when they were last looked at.
    weights: int = 0  # Of one runner: guessed from the files, then measured.
    needs: StartNeeds = _NOTHING
    started: bool = False  # The ledgers hold its weights, whether or not its runners are up.
    share: int | None = None  # What they hold instead for each runner that is starting beside other models.
    launched: bool = False  # Its runners have been asked for.
    inherited: bool = False  # An earlier scheduler started it.
    wanted_behind: int | None = None  # The front waits for its capacity, since the request with this arrival.
    capacity: Capacity | None = None
    failure: str | None = None  # Why it could not be loaded, until it is.
    keep_alive: float | None = None  # A request's own idle timeout.
    blind: bool = False  # Its runners could not load the tower.
    hello: Hello | None = None
    replicas: dict[int, Replica] = field(default_factory=dict)
    devices: dict[int, str] = field(default_factory=dict)  # Of each runner seen, alive or not.
    rates: Rates = field(default_factory=Rates)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def wanted(self) -> bool:
        return self.wanted_behind is not None

    @property
    def computing(self) -> bool:
        return any(replica.sequences for replica in self.replicas.values())

    @property
    def working(self) -> bool:
        return self.computing or any(replica.cache.unsaved for replica in self.replicas.values())

    def flush(self) -> None:
        for replica in self.replicas.values():
            replica.cache.flush()

    @property
    def max_running(self) -> int:
        """On one runner."""
        return self.capacity.max_running if self.capacity else 1

    def away_from(self, device: str) -> int:
        """How many of its runners on a device are being replaced."""
        return sum(where == device and index not in self.replicas for index, where in self.devices.items())

    def budget(self, device: str, limit: int) -> int:
        """What a limit leaves to one of its runners, once its others on that device have their weights."""
        return limit - self.weights * (list(self.devices.values()).count(device) - 1)

    def over_budget(self, tokens: int, request: Request | None = None) -> OverBudget | None:
        """Why a sequence of that length cannot take a step right now, even alone and with the caches emptied."""
        if not (replica := max(self.replicas.values(), key=self._available, default=None)):
            return None
        tokens = 0 if request and request.job.inputs else tokens  # What its inputs need is among its extras.
        estimated, available = working_memory(replica.footprint, tokens), self._available(replica)
        if request:
            estimated += replica.footprint.to_start(request.job, request.matched)
            estimated += least_scoring(replica.footprint) if request.scoring else 0
        if estimated <= available:
            return None
        return OverBudget(estimated=estimated, available=max(0, available), limit=available + replica.weights)

    @property
    def grown(self) -> bool:
        """Whether its runners have taken on so much, unplanned, that requests would be far better off with new ones."""
        if not (self.capacity and self.replicas):
            return False
        footprint = self.capacity.footprint
        room = self.capacity.budget - footprint.weights
        unplanned: Counter[str] = Counter()
        for replica in self.replicas.values():
            unplanned[replica.hello.device] += replica.weights - replica.footprint.weights
        return room - max(unplanned.values()) < max(room // 2, min(room, working_memory(footprint, MODEST_REPLY)))

    def could_hold(self, size: int) -> bool:
        """Whether that much would fit beside the weights, were no other program in the way."""
        return any(
            self.weights + size <= self.budget(replica.hello.device, replica.ledger.ceiling)
            for replica in self.replicas.values()
        )

    def _available(self, replica: Replica) -> int:
        alive = sum(each.weights for each in self.replicas.values() if each.ledger is replica.ledger)
        return replica.ledger.limit - alive - self.weights * self.away_from(replica.hello.device)


class Models(dict[str, Model]):
    def __init__(self, world: World, settings: Settings) -> None:
        super().__init__()
        self.ledgers: dict[str, Ledger] = {}
        self._retired: set[int] = set()  # Runners told to stop, whose Hello may still arrive.
        self._next_look = 0.0
        self._world = world
        self._settings = settings
        self._since = world.now

    @property
    def replicas(self) -> list[Replica]:
        return [replica for model in self.values() for replica in model.replicas.values()]

    @property
    def accounted_for(self) -> bool:
        """False while a runner of an earlier scheduler, which may hold any amount, has yet to tell this one."""
        unheard = any(model.inherited and len(model.devices) < self._settings.replicas for model in self.values())
        return not (unheard and self.replicas) or self._world.now > self._since + _GREETING_SECONDS

    def add(self, spec: ModelSpec) -> Model:
        """A running model keeps the settings that it started with."""
        known = self.get(spec.name)
        if not known or (known.spec != spec and not known.started):
            self[spec.name] = Model(spec, self._world.now)
            self._look_at_files(self[spec.name])
        return self[spec.name]

    def _look_at_files(self, model: Model) -> bool:
        """Tells whether their size or config has changed. What was guessed or measured then no longer holds."""
        size = self._world.weights_on_disk(model.spec) // self._settings.shards
        needs = self._world.rough_start(model.spec)
        if changed := (size, needs) != (model.file_bytes, model.needs):
            model.file_bytes, model.weights, model.needs, model.hello = size, size, needs, None
        return changed

    def adopt(self, specs: Collection[ModelSpec], inherited: bool) -> None:
        """Takes on the models whose runners the supervisor has started already. One of several may be loading still."""
        for model in map(self.add, specs):
            model.started, model.launched, model.inherited = True, True, inherited
            model.share = model.needs.least if len(specs) > 1 else None

    def want(self, model: Model, behind: int) -> None:
        if not model.wanted:
            model.wanted_behind = behind

    def want_none(self) -> None:
        for model in self.values():
            model.wanted_behind = None

    def fail(self, name: str, cause: str) -> None:
        if model := self.get(name):
            # The supervisor may have started it again by now, on an order that crossed this news.
            self.unload(model)
            model.wanted_behind, model.failure = None, cause
            self._look_at_files(model)

    def unload(self, model: Model) -> None:
        """Stops a model whose next runners may load other files, so that its capacity no longer holds."""
        self.stop(model)
        model.capacity = None

    def go_blind(self, model: Model) -> None:
        """Has admission put notes in the place of images, until the model has new runners."""
        model.blind = True
        if model.capacity:
            model.capacity = _without_tower(model.capacity)
            self._world.to_front(Opened(model=model.name, capacity=model.capacity))

    def retry_default(self) -> None:
        """Wants the default model once its files are mended, since no request may come while `/health` fails."""
        model = self[self._settings.model.name]
        if model.failure and not model.started and self._world.now >= self._next_look:
            self._next_look = self._world.now + _LOOK_SECONDS
            if self._look_at_files(model):
                self.want(model, behind=-1)

    def ledger(self, device: str) -> Ledger:
        if device not in self.ledgers:
            self.ledgers[device] = Ledger(self._settings.prompt_cache, self._settings.reserve)
        return self.ledgers[device]

    def expecting(self, name: str, index: int) -> Model | None:
        """The model that a new runner is for, unless it has been stopped since."""
        model = self.get(name)
        return model if model and model.launched and index not in self._retired else None

    def join(self, model: Model, replica: Replica) -> None:
        hello, ledger = replica.hello, replica.ledger
        if model.capacity and model.capacity.stamp != hello.stamp:
            model.capacity = None
        if model.blind and not model.replicas:
            model.blind, model.capacity = False, None
        model.hello, model.weights = hello, hello.footprint.weights
        model.replicas[replica.index], model.devices[replica.index] = replica, hello.device
        model.busy_until = max(model.busy_until, self._world.now)
        # A runner that was stopped before its Hello may have been taken for a new one. It has the lower index.
        for stale in sorted(model.devices)[: -self._settings.replicas]:
            del model.devices[stale]
        ledger.open(replica.index, replica, hello.ceiling, freeing=bool(hello.parked))
        self._promise()
        ledger.read(hello.reading)

    def leave(self, replica: Replica) -> None:
        del self[replica.hello.model].replicas[replica.index]
        replica.ledger.close(replica.index)
        self._promise()

    def size_up(self, model: Model) -> None:
        """Settles a model's capacity once its runners are known, and again if more memory turns up.

        Raises StartupError if memory backs no request of a model that has not run before.
        """
        if not model.replicas or (len(model.devices) < self._settings.replicas and not model.wanted):
            return
        budget = min(model.budget(device, self.ledgers[device].best) for device in model.devices.values())
        if model.capacity and model.capacity.budget <= budget < model.capacity.budget * _REPLAN_GROWTH:
            return
        try:
            capacity, warnings = self._plan(model, budget)
        except StartupError as error:
            if model.capacity:
                return
            if not self._fits_ceiling(model):
                raise
            if model.inherited:
                return
            raise TooEarlyError(str(error)) from None
        if model.wanted:
            model.busy_until = self._world.now + FRESH_SECONDS
        model.capacity, model.wanted_behind, model.failure = capacity, None, None
        for warning in warnings:
            self._world.log(warning, warning=True, model=model.name)
        self._world.to_front(Opened(model=model.name, capacity=capacity))

    def start(self, model: Model, spared: Collection[str]) -> bool:
        """Starts a model, stopping idle ones to make room. False while busy or `spared` ones hold the room."""
        if self._started and not self.ledgers:
            return False  # Until one of their runners tells how much memory there is.
        self._look_at_files(model)
        least, most = self._room_to_start(model)
        while self._started and self._obtainable() < least:
            if not (any(replica.drop_shared() for replica in self.replicas) or self.stop_idlest(spared)):
                return False
        # The other models keep half of what is not strictly needed.
        model.share = min(most, (least + self._obtainable()) // 2) if self._started else None
        model.started = True
        self._promise()
        return True

    def launch(self) -> None:
        """Asks for the runners of started models, once the entries that make way for them are evicted and freed."""
        for model in self._started:
            if not model.launched and all(ledger.promise_kept for ledger in self.ledgers.values()):
                model.launched = True
                self._world.to_supervisor(StartModel(model=model.spec, share=model.share))

    def stop_idlest(self, spared: Collection[str]) -> bool:
        idlest = min(self._idle(spared), key=lambda model: model.busy_until, default=None)
        return idlest is not None and self._stop_once_saved(idlest)

    def keep_alive(self, name: str, seconds: float) -> None:
        if (model := self.get(name)) and model.started:
            model.keep_alive, model.busy_until = seconds, self._world.now

    def idle_left(self, model: Model) -> float:
        """Seconds until it is stopped, if no request comes."""
        timeout = (self._settings.idle_timeout or inf) if model.keep_alive is None else model.keep_alive
        return max(0, model.busy_until + timeout - self._world.now)

    def stop_idle(self, spared: Collection[str]) -> None:
        """Stops the models that are past their idle timeout."""
        for model in self.values():
            if model.computing:
                model.busy_until = self._world.now
        for model in self._idle(spared):
            if not self.idle_left(model):
                self._stop_once_saved(model)

    def stop_grown(self) -> None:
        """The next request then starts such a model afresh."""
        for model in self._idle(spared=(), seconds=_GROWN_SECONDS):
            if model.grown and self._stop_once_saved(model):
                self._world.log("its runners had grown far past their footprint", warning=True, model=model.name)

    def _stop_once_saved(self, model: Model) -> bool:
        model.flush()
        if saved := not model.working:
            self.stop(model)
        return saved

    def stop(self, model: Model) -> None:
        self._world.log("stopping model", model=model.name)
        self._world.to_supervisor(StopModel(model=model.name))
        model.started = model.launched = model.inherited = False
        model.keep_alive = None
        self._retired.update(model.devices)
        model.devices.clear()
        for replica in list(model.replicas.values()):
            self.leave(replica)
        self._promise()

    @property
    def _started(self) -> list[Model]:
        return [model for model in self.values() if model.started]

    def _idle(self, spared: Collection[str], seconds: float = 0.0) -> list[Model]:
        since = self._world.now - seconds
        loaded = (model for model in self.values() if model.replicas and model.name not in spared)
        return [model for model in loaded if not model.computing and model.busy_until <= since]

    def _per_device(self, runners: int) -> int:
        return ceil(runners / max(1, len(self.ledgers)))

    def _obtainable(self) -> int:
        """What each runner of a new model could have, with the caches emptied."""
        room = min(ledger.obtainable(Urgency.FORCED) for ledger in self.ledgers.values())
        return room // self._per_device(self._settings.replicas)

    def _room_to_start(self, model: Model) -> tuple[int, int]:
        """The least that one runner can start in, and the most that it has use for."""
        least, most = model.needs
        if model.hello:
            least = max(least, model.weights + working_memory(model.hello.footprint, 2 * MODEST_REPLY))
        return least, max(least, most)

    def _promise(self) -> None:
        """Holds the weights of runners that are on their way. One never seen may come up on any device."""
        for device, ledger in self.ledgers.items():
            ledger.promise(sum(self._expected_on(device, model) for model in self._started))

    def _expected_on(self, device: str, model: Model) -> int:
        unseen = self._per_device(self._settings.replicas - len(model.devices))
        return model.weights * model.away_from(device) + (model.share or model.weights) * unseen

    def _plan(self, model: Model, budget: int) -> tuple[Capacity, list[str]]:
        replica = next(iter(model.replicas.values()))
        asked = self._settings.max_running_requests
        each = self._settings.model_copy(
            update={"max_running_requests": asked and ceil(asked / self._settings.replicas)}
        )
        checkpoints = replica.cache.needs_checkpoints
        limit, positions = replica.hello.context_limit, replica.hello.positions
        capacity, warnings = plan_capacity(replica.footprint, budget, limit, model.spec, each, checkpoints, positions)
        capacity = capacity.model_copy(update={"stamp": replica.hello.stamp})
        return _without_tower(capacity) if model.blind else capacity, warnings

    def _fits_ceiling(self, model: Model) -> bool:
        """Whether only other programs are in its way, so that it is worth waiting."""
        try:
            self._plan(model, min(model.budget(each, self.ledgers[each].ceiling) for each in model.devices.values()))
        except StartupError:
            return False
        return True


def _without_tower(capacity: Capacity) -> Capacity:
    return capacity.model_copy(update={"footprint": capacity.footprint.model_copy(update={"tower": None})})
