"""Where children come from: a new process, the spare, or a worker."""

import socket

import structlog
import trio

from lungfish.cluster.nodes import reason
from lungfish.cluster.seating import Seat
from lungfish.cluster.start import Brief, brief_for
from lungfish.errors import StartupError
from lungfish.messages.ends import Role
from lungfish.messages.worker import Hire
from lungfish.settings import ModelSpec, Settings
from lungfish.supervision import remote
from lungfish.supervision.child import Child
from lungfish.supervision.local import spawn

log = structlog.get_logger()

REDIAL_SECONDS = 1.0


class Hiring:
    def __init__(self, settings: Settings, listener: socket.socket, secret: bytes, nursery: trio.Nursery) -> None:
        self._settings = settings
        self._listener = listener
        self._secret = secret
        self._nursery = nursery

    async def brief(self, model: ModelSpec) -> Brief:
        return await brief_for(model, self._settings)

    async def local(self, role: Role, gpu: str | None = None) -> Child:
        async def live(task_status: trio.TaskStatus[Child]) -> None:
            async with spawn(role, self._settings, self._listener if role == "front" else None, gpu) as child:
                task_status.started(child)
                await child.watch(self._settings.heartbeat)

        child = await self._nursery.start(live)
        assert isinstance(child, Child)
        return child

    async def remote(self, seat: Seat, brief: Brief) -> Child:
        """Waits for as long as the worker is out of reach: a cut cable is no crash loop."""
        assert seat.node.worker
        settings = self._settings.model_copy(update={"api_key": None})
        order = Hire(
            settings=settings, model=brief.model, weights=brief.weights, adapter=brief.adapter, gpu=seat.device.gpu
        )
        told = False
        while isinstance(
            found := await self._nursery.start(remote.hire, seat.node.worker, self._secret, order), OSError
        ):
            if not told:
                log.warning("waiting for a worker", worker=seat.node.worker, cause=reason(found))
                told = True
            await trio.sleep(REDIAL_SECONDS)
        if isinstance(found, StartupError):
            raise found
        assert isinstance(found, Child)
        return found
