"""The runner: holds a model and its sequences, and computes what the scheduler plans.

It starts as a spare, with its imports done, so that replacing a dead runner costs only the loading of weights.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import trio

from lungfish.build import build_id
from lungfish.engine.backends import select_backend
from lungfish.engine.thread import EngineThread, Stepper
from lungfish.link import Link
from lungfish.messages.bulk import TO_PERSISTENCE, Packed
from lungfish.messages.control import Assign
from lungfish.messages.runner import TO_SCHEDULER, Command, Drop, Forget, Release, Report
from lungfish.settings import Settings
from lungfish.supervision.actor import Actor

if TYPE_CHECKING:
    from lungfish.engine.commands import Engine

READING_INTERVAL = 0.5


async def main(actor: Actor) -> None:
    thread = EngineThread(actor)
    freed = trio.Event()  # Set once the last command that frees memory has been obeyed.
    freed.set()

    async def serve_scheduler(link: Link[Report, Command]) -> None:
        nonlocal freed
        await thread.call(engine.connect, link.send)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send_readings, link)
            async for command in link:
                if isinstance(command, Drop | Forget | Release):
                    freed = trio.Event()
                    thread.post(obey, command, partial(trio.lowlevel.current_trio_token().run_sync_soon, freed.set))
                else:
                    thread.post(obey, command)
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
        engine.to_persistence = link.send
        # The ledger gives an entry the memory that a command frees, while the thread may still be in a long step.
        link.make_room = lambda: freed.wait()
        async for packed in link:
            thread.post(engine.admit, packed)
        engine.to_persistence = None

    async with trio.open_nursery() as whole:
        whole.start_soon(thread.run)
        start = await thread.call(_stand_by, actor.settings)
        order = await actor.assignment()
        engine, thread.loop, obey = await thread.call(start, order)
        whole.start_soon(actor.serve, TO_PERSISTENCE, serve_persistence)
        whole.start_soon(actor.serve, TO_SCHEDULER, serve_scheduler)
        actor.ready()


def _stand_by(settings: Settings) -> Callable[[Assign], tuple[Engine, Stepper, Callable[..., None]]]:
    build_id()  # Now, since an upgrade may change the files while this process stands by.
    backend = select_backend(settings)
    # Only now may MLX be imported: it binds the libraries that the back end has just loaded.
    from lungfish.engine.commands import Engine
    from lungfish.engine.loading import prepare
    from lungfish.engine.ranks.loading import prepare_rank
    from lungfish.engine.ranks.lockstep import Lockstep

    def start(order: Assign) -> tuple[Engine, Stepper, Callable[..., None]]:
        if not order.shard:
            loaded = prepare(order.model, settings, backend, order.restarted, order.setups)
            engine = Engine(loaded, settings.speculation, order.node)
            return engine, engine.loop, engine.obey
        loaded = prepare_rank(order.model, order.shard, settings, backend, order.restarted, order.setups)
        engine = Engine(loaded, speculation=False, node=order.node)
        lockstep = Lockstep(engine, loaded.ranks)
        return engine, lockstep, lockstep.obey

    return start
