"""Takes requests from the queue in order, and gives each to the best runner that has room."""

from collections.abc import Collection, Iterable
from math import ceil

from lungfish.memory.capacity import STANDARD_RUNNING
from lungfish.memory.ledger import Ledger
from lungfish.scheduling.models import Model, Models
from lungfish.scheduling.replica import Replica
from lungfish.scheduling.requests import Request, Requests, Wait
from lungfish.scheduling.world import World
from lungfish.settings import Settings

# A request that other programs have squeezed out waits this long for the memory to return.
SQUEEZE_SECONDS = 15.0


class Dispatcher:
    def __init__(self, world: World, settings: Settings, models: Models, requests: Requests) -> None:
        self._world = world
        self._settings = settings
        self._models = models
        self._requests = requests
        self._slots = settings.max_running_requests or STANDARD_RUNNING
        self._attempt = 1  # The number of the next.

    def number_after(self, attempt: int) -> None:
        self._attempt = max(self._attempt, attempt + 1)

    def queue_is_full(self, model: Model) -> bool:
        """A request with a slot ahead of it does not count.

        It waits only for a prefix, the disk, a new runner, or the halt of a sequence whose request has ended.
        """
        slots = self._slots - _unended(self._models.replicas)
        if model.capacity:
            slots = min(slots, model.max_running * self._settings.replicas - _unended(model.replicas.values()))
        return len(self._requests.queue) - max(0, slots) >= self._settings.max_queued_requests

    def dispatch(self, strained: Collection[Ledger]) -> None:
        """Nobody overtakes a request or a model that waits for memory, so nobody starves."""
        slots = self._slots - sum(len(replica.sequences) for replica in self._models.replicas)
        awaited: set[str] = set()  # Models that someone further ahead waits for, and which so must not be stopped.
        held_up: set[str] = set()  # Those of them whose other requests must stay behind.
        for model, request in self._line():
            if request and (slots <= 0 or model.name in held_up):
                awaited.add(model.name)
                continue
            if not (model.started or self._models.start(model, spared=awaited)):
                return
            awaited.add(model.name)
            if not request:
                continue
            wait = self._place(model, request, strained)
            if wait is Wait.FREED or (wait is Wait.MEMORY and not self._give_up(model, request, awaited)):
                return
            if wait in (Wait.SLOT, Wait.CACHE):
                held_up.add(model.name)
            # One that waits for its state keeps a slot meanwhile.
            if wait not in (Wait.SLOT, Wait.MEMORY):
                slots -= 1

    def _line(self) -> list[tuple[Model, Request | None]]:
        """The queue. A model that is wanted stands in it for the request that waits to be admitted."""
        places: list[tuple[int, Model, Request | None]] = [
            (each.arrival, self._models[each.job.model], each) for each in self._requests.queue if not each.paused
        ]
        places += [(each.wanted_behind, each, None) for each in self._models.values() if each.wanted_behind is not None]
        return [(model, request) for _, model, request in sorted(places, key=lambda place: place[0])]

    def _place(self, model: Model, request: Request, strained: Collection[Ledger]) -> Wait | None:
        wait: Wait | None = Wait.SLOT
        for replica in self._candidates(model, request):
            wait = Wait.MEMORY if replica.ledger in strained else replica.start(request, self._attempt)
            if wait is not Wait.MEMORY:
                break
        if not wait:
            self._attempt += 1
        return wait

    def _candidates(self, model: Model, request: Request) -> list[Replica]:
        """The runners with a free slot: the longest cached prefix first, then the least load."""
        if not (alive := sum(replica.hello.stamp == request.job.stamp for replica in model.replicas.values())):
            return []
        # A runner takes over the share of one that is down, as far as its memory allows.
        limit = min(ceil(self._slots / alive), model.max_running * len(model.devices) // alive)
        free = [replica for replica in model.replicas.values() if _has_slot(replica, request, limit)]
        if len(free) > 1:
            # In whole blocks, since a template's few opening tokens are no reason to crowd a runner.
            free.sort(key=lambda replica: (-replica.cache.shared_blocks(request.reusable), len(replica.sequences)))
        return free

    def _give_up(self, model: Model, request: Request, awaited: Collection[str]) -> bool:
        """Ends a request if nothing of ours holds the memory that it waits for. Otherwise it frees what is idle."""
        if not (refusal := model.over_budget(request.known, request)):
            request.stop_waiting(Wait.MEMORY)
            if not any(replica.drop_shared() for replica in self._models.replicas):
                self._models.stop_idlest(spared=awaited)
            return False
        if not model.could_hold(refusal.estimated) or request.waited(Wait.MEMORY, self._world.now) > SQUEEZE_SECONDS:
            self._requests.end(request, refusal)
        return request.ended


def _unended(replicas: Iterable[Replica]) -> int:
    return sum(not sequence.request.ended for replica in replicas for sequence in replica.sequences.values())


def _has_slot(replica: Replica, request: Request, limit: int) -> bool:
    running = [sequence.request for sequence in replica.sequences.values()]
    return not running or (len(running) < limit and not any(each.retries.alone for each in (request, *running)))
