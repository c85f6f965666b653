"""A worker: supervises runners for a server on another machine, for as long as it hears from that server."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import structlog
import trio

from lungfish.build import libraries_changed
from lungfish.cluster.copies import own_copy
from lungfish.cluster.handshake import PeerRefusedError, answer, detach
from lungfish.cluster.nodes import free_port
from lungfish.errors import StartupError
from lungfish.link import Link, open_link
from lungfish.messages.control import Assign
from lungfish.messages.ends import ActorName, End
from lungfish.messages.worker import Attach, Declined, Died, FromWorker, Node, Spawn, Spawned, ToWorker
from lungfish.settings import ModelSpec
from lungfish.supervision.child import Child
from lungfish.supervision.local import run_locally
from lungfish.supervision.remote import receive_until_lost

log = structlog.get_logger()

_TO_SERVER = End[FromWorker, ToWorker](peer="supervisor", receives=ToWorker)


@dataclass(frozen=True, repr=False)
class Worker:
    """Its fields are what `lungfish worker` was started with. The server's settings decide the rest."""

    node: Node
    home: Path
    secret: bytes
    folders: tuple[Path, ...]
    memory_budget: int | None
    trust_remote_code: bool
    _children: dict[str, Child] = field(default_factory=dict)

    async def serve(self, stream: trio.SocketStream) -> None:
        server = "unknown"
        try:
            server = stream.socket.getpeername()[0]
            opening = await answer(stream, self.secret)
            if isinstance(opening, Attach):
                await self._attach(stream, opening)
                return
        except (OSError, PeerRefusedError, ValueError) as error:
            log.warning("connection refused", peer=server, cause=str(error))
            return
        async with open_link(detach(stream), ActorName(role="supervisor"), _TO_SERVER) as link:
            if isinstance(opening, Spawn):
                await self._spawn(link, opening)
            else:
                link.send(self.node)

    async def _attach(self, stream: trio.SocketStream, attach: Attach) -> None:
        await stream.socket.send(b".")
        if child := self._children.get(attach.child_id):
            child.wire(attach.peer, detach(stream))

    async def _spawn(self, link: Link[FromWorker, ToWorker], request: Spawn) -> None:
        try:
            if libraries_changed():
                raise StartupError("has had mlx or mlx-lm replaced since it started. Stop it and start it again.")
            model = await trio.to_thread.run_sync(own_copy, request, self.home, self.folders, self.trust_remote_code)
        except StartupError as error:
            log.warning("runner refused", cause=f"This worker {error}")
            link.send(Declined(message=str(error)))
            return
        settings = request.settings.model_copy(update={"home": self.home, "memory_budget": self.memory_budget})
        child_id = secrets.token_hex(16)
        async with trio.open_nursery() as nursery:
            child = cast(Child, await nursery.start(run_locally, "spare", settings, None, request.gpu))
            self._children[child_id] = child
            child.forward_to(link.send)
            link.send(Spawned(child_id=child_id, pid=child.pid, port=free_port()))
            log.info("runner started", model=model.name, pid=child.pid)
            nursery.start_soon(_follow_server, link, child, model, settings.heartbeat)
            await child.gone.wait()
            del self._children[child_id]
            nursery.cancel_scope.cancel()
        log.info("runner ended", model=model.name, cause=child.cause)
        link.send(Died(cause=child.cause))


async def _follow_server(link: Link[FromWorker, ToWorker], child: Child, model: ModelSpec, interval: float) -> None:
    def forward(message: ToWorker) -> None:
        if isinstance(message, Assign):
            child.send(message.model_copy(update={"model": model}))

    silent = await receive_until_lost(link, interval, forward)
    child.kill("the server fell silent" if silent else "the server let it go")
