"""Takes requests from the queue in order, and gives each to the best runner that has room."""

import itertools
from collections.abc import Iterator

from lungfish.cache.entry import BLOCK
from lungfish.cache.index import end_of, match
from lungfish.memory.capacity import STANDARD_RUNNING, working_memory
from lungfish.memory.ledger import Ledger
from lungfish.messages.refusal import OverBudget
from lungfish.scheduling.models import Model, Models
from lungfish.scheduling.replica import Replica
from lungfish.scheduling.request import Request
from lungfish.scheduling.requests import Requests
from lungfish.scheduling.starting import Started, Wait, try_start
from lungfish.scheduling.world import World
from lungfish.settings import Settings

# A request that other programs have squeezed out waits this long for the memory to return.
SQUEEZE_SECONDS = 15.0


class Dispatcher:
    def __init__(self, world: World, settings: Settings, models: Models, requests: Requests) -> None:
        self._world = world
        self._models = models
        self._requests = requests
        self._slots = settings.max_running_requests or STANDARD_RUNNING
        self._attempts: Iterator[int] = itertools.count(1)

    def number_after(self, attempt: int) -> None:
        self._attempts = itertools.count(max(attempt + 1, next(self._attempts)))

    @property
    def free_slots(self) -> int:
        return self._slots - sum(
            len(each.sequences) for model in self._models.values() for each in model.replicas.values()
        )

    def has_slot(self, request: Request) -> bool:
        return self.free_slots > 0 and bool(self._candidates(self._models[request.job.model], request))

    def dispatch(self, strained: list[Ledger]) -> None:
        """Nobody overtakes a request that waits for memory, so nobody starves."""
        for model in self._models.values():
            if model.wanted and not model.started and not self._models.start(model):
                return
        slots = self.free_slots
        held_up: set[str] = set()
        for request in list(self._requests.queue):
            model = self._models[request.job.model]
            if slots <= 0 or (not model.started and not self._models.start(model)):
                return
            if request.paused or model.name in held_up:
                continue
            match self._place(model, request, strained):
                case Started() as started:
                    self._requests.started(started)
                    slots -= 1
                case Wait.PREFIX:
                    slots -= 1  # Others may pass it meanwhile, but not take its slot.
                case Wait.MEMORY:
                    if not self._give_up(model, request):
                        return
                case _:
                    held_up.add(model.name)

    def _place(self, model: Model, request: Request, strained: list[Ledger]) -> Started | Wait | None:
        """None: no runner has a slot for it."""
        outcome: Started | Wait | None = None
        for replica in self._candidates(model, request):
            if request.held_up_since is None:
                request.held_up_since = self._world.now
            outcome = Wait.MEMORY if replica.ledger in strained else try_start(replica, request, next(self._attempts))
            if outcome is not Wait.MEMORY:
                break
        return outcome

    def _candidates(self, model: Model, request: Request) -> list[Replica]:
        """The runners with a free slot: the longest cached prefix first, then the least load."""
        if not model.capacity or not model.replicas:
            return []
        # A runner takes over the share of one that is down, as far as its memory allows.
        share = -(-self._slots // len(model.replicas))
        limit = min(share, model.capacity.max_running * len(model.devices) // len(model.replicas))

        def has_slot(replica: Replica) -> bool:
            running = [sequence.request for sequence in replica.sequences.values()]
            return not running or (len(running) < limit and not any(each.alone for each in (request, *running)))

        def preference(replica: Replica) -> tuple[int, int]:
            shared = [sequence.shared_with(request.chain) for sequence in replica.sequences.values()]
            cached = max([end_of(match(request.chain, [replica.ram], replica.anywhere)), *shared])
            # A few shared tokens, such as a template's opening, are no reason to crowd a runner.
            return -(cached // BLOCK) * replica.caching, len(replica.sequences)

        free = [replica for replica in model.replicas.values() if has_slot(replica)]
        return sorted(free, key=preference) if len(free) > 1 else free

    def _give_up(self, model: Model, request: Request) -> bool:
        """Ends a request that waits for memory which nothing of ours can give back."""
        if self._models.stop_idlest(but=model):
            return False
        assert model.capacity
        if not (refusal := self.cannot_fit(model, request)):
            request.squeezed_since = None
            return False
        if request.squeezed_since is None:
            request.squeezed_since = self._world.now
        never = refusal.estimated > model.capacity.budget - model.weights
        if never or self._world.now - request.squeezed_since > SQUEEZE_SECONDS:
            self._requests.end(request, refusal)
        return request.ended

    def cannot_fit(self, model: Model, request: Request) -> OverBudget | None:
        """Whether one more step is out of reach right now, even alone and with the caches emptied."""
        if not model.replicas:
            return None
        limit = max(self._models.room(model, each.hello.device, each.ledger.limit) for each in model.replicas.values())
        estimated = working_memory(next(iter(model.replicas.values())).footprint, request.known)
        available = max(0, limit - min(each.weights for each in model.replicas.values()))
        return OverBudget(estimated=estimated, available=available, limit=limit) if estimated > available else None
