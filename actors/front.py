"""The front: answers HTTP, and holds each live request's tokens so that every other actor may die."""

import trio

from lungfish.api.server import HttpServer
from lungfish.front.front import Front
from lungfish.messages.admission import TO_ADMISSION
from lungfish.messages.control import Accept, ActorList, HandedOver, HandOver
from lungfish.messages.scheduler import TO_SCHEDULER
from lungfish.supervision.actor import Actor
from lungfish.supervision.awake import stay_awake_while


async def main(actor: Actor) -> None:
    assert actor.sockets is not None
    inherited = actor.sockets.connections
    front = Front(actor.settings)
    server = HttpServer(front, actor.sockets.listener, actor.worked)

    async def hand_over() -> None:
        await server.hand_over(actor.keep)
        actor.tell(HandedOver())

    async def hear_supervisor() -> None:
        async for notice in actor.notices:
            match notice:
                case ActorList():
                    front.update_actors(notice)
                case Accept(restarted=restarted):
                    if restarted:
                        front.catch_up()
                    nursery.start_soon(server.run, inherited)
                case HandOver():
                    nursery.start_soon(hand_over)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(actor.serve, TO_ADMISSION, front.admission.attach)
        nursery.start_soon(actor.serve, TO_SCHEDULER, front.scheduler.attach)
        nursery.start_soon(hear_supervisor)
        nursery.start_soon(front.warm_up)
        nursery.start_soon(stay_awake_while, lambda: front.busy)
        actor.ready()
        await actor.draining.wait()
        await server.drain()
        nursery.cancel_scope.cancel()
