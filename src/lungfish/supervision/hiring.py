"""Where children come from: a new process, the spare, or a worker."""

import socket
from dataclasses import dataclass

import structlog
import trio

from lungfish.cluster import remote
from lungfish.cluster.fingerprint import fingerprint
from lungfish.cluster.nodes import reason
from lungfish.cluster.seating import Seat
from lungfish.cluster.splits import examine, require_split
from lungfish.errors import StartupError
from lungfish.messages.control import Role
from lungfish.messages.shard import Split
from lungfish.messages.worker import Hire
from lungfish.models.weights import read_metadata
from lungfish.settings import ModelSpec, Settings
from lungfish.supervision.child import Child
from lungfish.supervision.local import spawn

log = structlog.get_logger()

REDIAL_SECONDS = 1.0
_SUGGESTED_SHARDS = range(2, 9)


@dataclass(frozen=True)
class Brief:
    """What must be known of a model before its runners are hired. A lone, local runner needs none of it."""

    model: ModelSpec
    split: Split | None = None
    weights: str = ""
    adapter: str | None = None


class Hiring:
    def __init__(self, settings: Settings, listener: socket.socket, secret: bytes, nursery: trio.Nursery) -> None:
        self._settings = settings
        self._listener = listener
        self._secret = secret
        self._nursery = nursery

    async def brief(self, model: ModelSpec) -> Brief:
        settings, split = self._settings, None
        if settings.shards > 1:
            verdicts = await examine(read_metadata(model.path).config, [settings.shards, *_SUGGESTED_SHARDS])
            split = require_split(model.name, verdicts, settings.shards, settings.split)
        if not settings.workers:
            return Brief(model, split)
        try:
            weights = await trio.to_thread.run_sync(fingerprint, model.path)
            adapter = await trio.to_thread.run_sync(fingerprint, model.adapter) if model.adapter else None
        except OSError as error:
            raise StartupError(f"Cannot read {error.filename}: {error.strerror}.") from None
        return Brief(model, split, weights, adapter)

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
