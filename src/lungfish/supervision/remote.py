"""A runner on a worker, from the server's side. The other actors cannot tell it from a local one."""

import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import structlog
import trio

from lungfish.cluster.handshake import PeerRefusedError, detach, dial, receive
from lungfish.cluster.nodes import TO_WORKER, reason
from lungfish.link import Link, open_link
from lungfish.messages.control import Assign, Heartbeat, ToChild
from lungfish.messages.ends import ActorName, In
from lungfish.messages.worker import Attach, Declined, Died, FromWorker, Node, Spawn, Spawned, ToWorker
from lungfish.supervision.child import Child
from lungfish.supervision.policy import HangDetector

log = structlog.get_logger()

_REDIAL_SECONDS = 1.0
_SPAWN_SECONDS = 120.0  # The worker reads samples of its weights first.
_RELAY_BYTES = 1 << 20


class RemoteChild(Child):
    def __init__(
        self, worker: str, secret: bytes, spawned: Spawned, link: Link[ToWorker, FromWorker], nursery: trio.Nursery
    ) -> None:
        super().__init__(spawned.pid)
        self.port = spawned.port
        self._worker = worker
        self._secret = secret
        self._child_id = spawned.child_id
        self._link = link
        self._nursery = nursery
        self._attaching = trio.StrictFIFOLock()  # So that a newer link never arrives before an older one.

    def send(self, message: ToChild) -> None:
        assert isinstance(message, Assign)
        self._link.send(message)

    def wire(self, peer: ActorName, connection: socket.socket) -> None:
        if self._nursery.cancel_scope.cancel_called:
            connection.close()
        else:
            self._nursery.start_soon(self._relay, peer, trio.SocketStream(trio.socket.from_stdlib_socket(connection)))

    def kill(self, cause: str) -> None:
        """The worker kills it once the connection closes or falls silent."""
        self.cause = self.cause or cause
        self._nursery.cancel_scope.cancel()

    async def watch(self, interval: float) -> None:
        silent = await receive_until_lost(self._link, interval, self._from_worker)
        self.kill(f"the worker {self._worker} {'fell silent' if silent else 'is gone'}")

    def _from_worker(self, message: FromWorker) -> None:
        if isinstance(message, Died):
            self.kill(message.cause)
        elif not isinstance(message, Node | Spawned | Declined):
            self._on_message(message)

    async def _relay(self, peer: ActorName, near: trio.SocketStream) -> None:
        """Links are relayed and not handed over, so that a local actor sees them close when the worker is lost."""
        with near.socket, ExitStack() as stack, suppress(OSError, PeerRefusedError):
            async with self._attaching:
                far = await dial(self._worker, self._secret, Attach(child_id=self._child_id, peer=peer))
                stack.enter_context(far.socket)
                await receive(far, 1)
            # If the local actor died, the supervisor links its successor. If the far side broke, restart the runner.
            if await _splice(near, far) is near:
                return
        self.kill(f"the link to the worker {self._worker} broke")


async def _splice(one: trio.SocketStream, other: trio.SocketStream) -> trio.SocketStream:
    """Copies both ways, and gives the stream that ended first."""
    ended = []

    async def pump(source: trio.SocketStream, sink: trio.SocketStream) -> None:
        failing = source
        with suppress(trio.BrokenResourceError):
            while data := await source.receive_some(_RELAY_BYTES):
                failing = sink
                await sink.send_all(data)
                failing = source
        ended.append(failing)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(pump, one, other)
        nursery.start_soon(pump, other, one)
    return ended[0]


async def receive_until_lost(link: Link[Any, In], interval: float, handle: Callable[[In], None]) -> bool:
    """Exchanges heartbeats meanwhile. True if the other side fell silent, and False if it closed the link."""
    detector = HangDetector(interval)

    async def receive_all() -> None:
        async for message in link:
            detector.heard()
            handle(message)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(receive_all)
        while not detector.hung:
            link.send(Heartbeat(worked=False))
            await trio.sleep(interval)
            detector.tick(busy=False)
        nursery.cancel_scope.cancel()
        return True
    return False


async def run_on_worker(worker: str, secret: bytes, request: Spawn, task_status: trio.TaskStatus[Child]) -> None:
    """Waits for as long as the worker is out of reach, since a network fault is no crash loop."""
    warned = False
    while True:
        try:
            return await _run_child(worker, secret, request, task_status)
        except OSError as error:
            if not warned:
                log.warning("waiting for a worker", worker=worker, cause=reason(error))
            warned = True
        await trio.sleep(_REDIAL_SECONDS)


async def _run_child(worker: str, secret: bytes, request: Spawn, task_status: trio.TaskStatus[Child]) -> None:
    async with open_link(detach(await dial(worker, secret, request)), ActorName(role="spare"), TO_WORKER) as link:
        answer = None
        with trio.move_on_after(_SPAWN_SECONDS):
            answer = await anext(link, None)
        if isinstance(answer, Spawned):
            async with trio.open_nursery() as nursery:
                child = RemoteChild(worker, secret, answer, link, nursery)
                task_status.started(child)
                await child.watch(request.settings.heartbeat)
            child.gone.set()
            return
    # Raised out here, where the link's nursery does not wrap them in a group.
    if isinstance(answer, Declined):
        raise PeerRefusedError(f"The worker {worker} {answer.message}")
    raise ConnectionError("it gave no answer")
