"""The runner: holds a model and its sequences, and computes what the scheduler plans.

It starts as a spare, with its imports done, so that replacing a dead runner costs only the loading of weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import trio

from lungfish.engine.backends import select_backend
from lungfish.engine.lean_import import import_mlx_lm
from lungfish.engine.spellings import record_spellings
from lungfish.engine.thread import EngineThread
from lungfish.link import Link
from lungfish.messages.bulk import TO_PERSISTENCE, Packed
from lungfish.messages.control import Assign
from lungfish.messages.runner import TO_SCHEDULER, Command, Report
from lungfish.model_files import stamped
from lungfish.settings import Settings
from lungfish.supervision.actor import Actor
from lungfish.supervision.awake import stay_awake_while

if TYPE_CHECKING:
    from lungfish.engine.commands import Engine
    from lungfish.engine.pooling.commands import PoolingEngine
    from lungfish.engine.ranks.lockstep import Lockstep

READING_INTERVAL = 0.5


async def main(actor: Actor) -> None:
    thread = EngineThread(actor)

    async def serve_scheduler(link: Link[Report, Command]) -> None:
        await thread.call(engine.connect, link.send)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send_readings, link)
            async for command in link:
                thread.post(inbox.obey, command)
            nursery.cancel_scope.cancel()
        if order.shard:
            # The ranks may have heard different last commands, so they start again together.
            whole.cancel_scope.cancel()
        thread.post(engine.disconnect)

    async def send_readings(link: Link[Report, Command]) -> None:
        while True:
            await trio.sleep(READING_INTERVAL)
            link.send(engine.reading())

    async def serve_persistence(link: Link[Packed, Packed]) -> None:
        engine.save_to(link.send)
        async for packed in link:
            thread.post(inbox.admit, packed)
        engine.save_to(None)

    async with trio.open_nursery() as whole:
        whole.start_soon(thread.run)
        start = await thread.call(stand_by, actor.settings)
        order = await actor.assignment()
        engine, lockstep = await thread.call(start, order)
        inbox = lockstep or engine
        thread.drive(lockstep or engine.loop)
        whole.start_soon(actor.serve, TO_PERSISTENCE, serve_persistence)
        whole.start_soon(actor.serve, TO_SCHEDULER, serve_scheduler)
        if order.node:  # A worker has no front to do this.
            whole.start_soon(stay_awake_while, lambda: bool(engine.loop.sequences))
        actor.ready()


def stand_by(settings: Settings) -> Callable[[Assign], tuple[Engine | PoolingEngine, Lockstep | None]]:
    """Does a runner's imports, and gives the function that loads its model."""
    backend = select_backend(settings)
    # Only now may MLX be imported: it binds the libraries that the back end has just loaded.
    import_mlx_lm()
    from lungfish.engine.commands import Engine
    from lungfish.engine.loading import prepare
    from lungfish.engine.ranks.loading import prepare_rank
    from lungfish.engine.ranks.lockstep import Lockstep
    from lungfish.engine.speculation.loading import load_drafter

    def start(order: Assign) -> tuple[Engine | PoolingEngine, Lockstep | None]:
        with stamped(order.model) as model:
            if model.task != "chat":
                # Here, so that a chat model's start does not pay for them.
                from lungfish.engine.pooling.commands import PoolingEngine
                from lungfish.engine.pooling.loading import prepare_pooling

                pooling = prepare_pooling(model, settings, backend, order.restarted, order.share)
                return PoolingEngine(pooling, order.node), None
            record_spellings(model, settings.home)
            if not order.shard:
                loaded = prepare(model, settings, backend, order.restarted, order.setups, order.share)
                return Engine(load_drafter(loaded, order.restarted), settings.speculation, order.node), None
            loaded = prepare_rank(model, order.shard, settings, backend, order.restarted, order.setups, order.share)
        engine = Engine(loaded, speculation=False, node=order.node)
        return engine, Lockstep(engine, loaded.ranks)

    return start
