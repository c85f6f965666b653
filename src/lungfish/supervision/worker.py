"""A worker: keeps processes for a server on another machine, for as long as it hears from that server."""

import secrets
from dataclasses import dataclass
from pathlib import Path

import structlog
import trio

from lungfish.cluster.copies import own_copy
from lungfish.cluster.handshake import RefusedError, answer, detach
from lungfish.cluster.nodes import free_port
from lungfish.errors import StartupError
from lungfish.link import Link, open_link
from lungfish.messages.control import Assign
from lungfish.messages.ends import ActorName, End
from lungfish.messages.worker import Attach, Declined, Died, FromWorker, Hire, Hired, Node, ToWorker
from lungfish.settings import ModelSpec
from lungfish.supervision.child import Child
from lungfish.supervision.local import spawn
from lungfish.supervision.policy import Pulse
from lungfish.supervision.remote import beat_until_silence

log = structlog.get_logger()

_TO_SERVER = End[FromWorker, ToWorker](peer="supervisor", receives=ToWorker)


@dataclass(frozen=True)
class Offer:
    """What the worker's owner has allowed. The server's settings decide the rest."""

    node: Node
    home: Path
    secret: bytes
    folders: tuple[Path, ...]
    memory_budget: int | None
    trust_remote_code: bool


class Worker:
    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        self._hired: dict[str, Child] = {}

    async def serve(self, stream: trio.SocketStream) -> None:
        server = "unknown"
        try:
            server = stream.socket.getpeername()[0]
            opening = await answer(stream, self._offer.secret)
            if isinstance(opening, Attach):
                await self._attach(stream, opening)
                return
        except (OSError, RefusedError, ValueError) as error:
            log.warning("connection refused", peer=server, cause=str(error))
            return
        async with open_link(detach(stream), ActorName(role="supervisor"), _TO_SERVER) as link:
            if isinstance(opening, Hire):
                await self._hire(link, opening)
            else:
                link.send(self._offer.node)

    async def _attach(self, stream: trio.SocketStream, attach: Attach) -> None:
        await stream.socket.send(b".")
        if child := self._hired.get(attach.ticket):
            child.wire(attach.peer, detach(stream))

    async def _hire(self, link: Link[FromWorker, ToWorker], order: Hire) -> None:
        offer = self._offer
        try:
            model = await trio.to_thread.run_sync(own_copy, order, offer.home, offer.folders, offer.trust_remote_code)
        except StartupError as error:
            log.warning("runner refused", cause=f"This worker {error}")
            link.send(Declined(message=str(error)))
            return
        settings = order.settings.model_copy(update={"home": offer.home, "memory_budget": offer.memory_budget})
        ticket = secrets.token_hex(16)
        async with spawn("spare", settings, gpu=order.gpu) as child, trio.open_nursery() as nursery:
            self._hired[ticket] = child
            child.listen = link.send
            link.send(Hired(ticket=ticket, pid=child.pid, port=free_port()))
            log.info("runner started", model=model.name, pid=child.pid)
            nursery.start_soon(_follow_server, link, child, model, Pulse(settings.heartbeat))
            await child.watch(settings.heartbeat)
            del self._hired[ticket]
            nursery.cancel_scope.cancel()
        log.info("runner ended", model=model.name, cause=child.cause)
        link.send(Died(cause=child.cause))


async def _follow_server(link: Link[FromWorker, ToWorker], child: Child, model: ModelSpec, pulse: Pulse) -> None:
    async def take_pulse() -> None:
        await beat_until_silence(link, pulse)
        child.kill("the server fell silent")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(take_pulse)
        async for message in link:
            pulse.heard()
            if isinstance(message, Assign):
                child.send(message.model_copy(update={"model": model}))
        child.kill("the server let it go")
