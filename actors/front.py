"""The front: answers HTTP, and holds each live request's tokens so that every other actor may die."""

import trio

from lungfish.api.server import HttpServer
from lungfish.front.front import Front
from lungfish.messages.admission import TO_ADMISSION
from lungfish.messages.control import ActorList
from lungfish.messages.scheduler import TO_SCHEDULER
from lungfish.supervision.actor import Actor


async def main(actor: Actor) -> None:
    assert actor.listener is not None
    front = Front(actor.settings)
    server = HttpServer(front, actor.listener, actor.worked)

    async def follow_actors() -> None:
        async for notice in actor.notices:
            if isinstance(notice, ActorList):
                front.update_actors(notice)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(actor.serve, TO_ADMISSION, front.admission.attach)
        nursery.start_soon(actor.serve, TO_SCHEDULER, front.scheduler.attach)
        nursery.start_soon(follow_actors)
        nursery.start_soon(server.run)
        nursery.start_soon(front.warm_up)
        actor.ready()
        await actor.draining.wait()
        await server.drain()
        nursery.cancel_scope.cancel()
