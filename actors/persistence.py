"""Persistence: the disk tier. It handles bytes only, and serving goes on without it."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

import trio

from lungfish.cache.files import cache_root
from lungfish.cache.format import DamagedError, NewerFormatError
from lungfish.cache.store import Store
from lungfish.link import Link
from lungfish.messages import bulk
from lungfish.messages.bulk import Packed
from lungfish.messages.persistence import TO_SCHEDULER, Delete, Hold, Lost, News, Order, Read, Touch
from lungfish.supervision.actor import Actor

_MAX_ORDERS = 1 << 16
_MAX_WRITES = 2  # Queued for one runner. Further ones wait on its side, where the ledger counts them.
_TIDY_SECONDS = 1.0
_LOOK_CLOSELY_EVERY = 60

_Change = tuple[Callable[[], None], Callable[[], None] | None]  # The work, and what to call after it.


class Persistence:
    """Changes to the store take turns in one thread. Each runner's reads have their own, so no write delays them."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._scheduler: Link[News, Order] | None = None
        self._store = Store(cache_root(actor.settings.home), actor.settings.disk_cache, self._tell)
        self._changes, self._queued_changes = trio.open_memory_channel[_Change](_MAX_ORDERS)
        self._reads: dict[int, tuple[trio.MemorySendChannel[Read], trio.MemoryReceiveChannel[Read]]]
        self._reads = defaultdict(lambda: trio.open_memory_channel[Read](_MAX_ORDERS))

    def _tell(self, news: News) -> None:
        if scheduler := self._scheduler:
            scheduler.send(news)

    async def apply_changes(self) -> None:
        async for work, then in self._queued_changes:
            await trio.to_thread.run_sync(work, abandon_on_cancel=True)
            if then:
                then()
            del work  # It may hold a payload.

    async def tidy(self) -> None:
        for turn in count(1):
            done = trio.Event()
            await self._changes.send((partial(self._store.tidy, closely=turn % _LOOK_CLOSELY_EVERY == 0), done.set))
            await done.wait()
            await trio.sleep(_TIDY_SECONDS)

    async def serve_scheduler(self, scheduler: Link[News, Order]) -> None:
        self._scheduler = scheduler
        async for order in scheduler:
            match order:
                case Read():
                    await self._reads[order.runner][0].send(order)
                case Hold(setup=setup, model=model):
                    await self._changes.send((partial(self._store.hold, setup, model), self._actor.worked))
                case Touch(setup=setup, keys=keys):
                    await self._changes.send((partial(self._store.touch, setup, keys), None))
                case Delete(setup=setup, keys=keys):
                    await self._changes.send((partial(self._store.delete, setup, keys), None))

    async def serve_runner(self, runner: Link[Packed, Packed]) -> None:
        reads = self._reads[runner.peer.index][1]
        slots = trio.Semaphore(_MAX_WRITES)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._serve_reads, reads, runner)
            async for packed in runner:
                await slots.acquire()
                await self._changes.send((partial(self._store.write, packed), slots.release))
                self._actor.worked()
                del packed
            nursery.cancel_scope.cancel()
        # The scheduler hears of the runner's death too, and no longer waits for these.
        with suppress(trio.WouldBlock):
            while True:
                reads.receive_nowait()

    async def _serve_reads(self, reads: trio.MemoryReceiveChannel[Read], runner: Link[Packed, Packed]) -> None:
        """The scheduler bounds how many are on their way, and gives up on a disk that hangs."""
        async for read in reads:
            setup, key = read.setup, read.key
            try:
                runner.send(await trio.to_thread.run_sync(self._store.read, setup, key, abandon_on_cancel=True))
            except (DamagedError, NewerFormatError, OSError) as error:
                self._tell(Lost(setup=setup, keys=(key,)))
                await self._changes.send((partial(self._store.reject, setup, key, error), None))
            self._actor.worked()


async def main(actor: Actor) -> None:
    persistence = Persistence(actor)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(persistence.apply_changes)
        nursery.start_soon(persistence.tidy)
        nursery.start_soon(actor.serve, TO_SCHEDULER, persistence.serve_scheduler)
        nursery.start_soon(actor.serve, bulk.TO_RUNNER, persistence.serve_runner)
        actor.ready()
