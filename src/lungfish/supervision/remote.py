"""A runner on a worker, from the server's side. The other actors cannot tell it from a local one."""

import socket
from contextlib import ExitStack, suppress

import trio

from lungfish.cluster.handshake import RefusedError, detach, dial, receive
from lungfish.cluster.nodes import TO_WORKER
from lungfish.link import Link, open_link
from lungfish.messages.control import Assign, Heartbeat, ToChild
from lungfish.messages.ends import ActorName
from lungfish.messages.worker import Attach, Declined, Died, FromWorker, Hire, Hired, Node, ToWorker
from lungfish.supervision.child import Child
from lungfish.supervision.policy import Pulse

_HIRE_SECONDS = 120.0  # The worker reads samples of its weights first.
_RELAY_BYTES = 1 << 20


class RemoteChild(Child):
    def __init__(
        self, worker: str, secret: bytes, hired: Hired, link: Link[ToWorker, FromWorker], nursery: trio.Nursery
    ) -> None:
        super().__init__(hired.pid)
        self.port = hired.port
        self._worker = worker
        self._secret = secret
        self._ticket = hired.ticket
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
        pulse = Pulse(interval)
        self._nursery.start_soon(self._take_pulse, pulse)
        async for message in self._link:
            pulse.heard()
            if isinstance(message, Died):
                self.kill(message.cause)
            elif not isinstance(message, Node | Hired | Declined):
                self.hear(message)
        self.kill(f"the worker {self._worker} is gone")

    async def _take_pulse(self, pulse: Pulse) -> None:
        await beat_until_silence(self._link, pulse)
        self.kill(f"the worker {self._worker} fell silent")

    async def _relay(self, peer: ActorName, near: trio.SocketStream) -> None:
        """Passing through here, a link ends for its local actor as soon as the network is known to be cut."""
        with near.socket, ExitStack() as stack, suppress(OSError, RefusedError):
            async with self._attaching:
                far = await dial(self._worker, self._secret, Attach(ticket=self._ticket, peer=peer))
                stack.enter_context(far.socket)
                await receive(far, 1)
            # A local actor that dies is linked anew by the supervisor. Nothing mends the far side but a restart.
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


async def beat_until_silence(link: Link[ToWorker, FromWorker] | Link[FromWorker, ToWorker], pulse: Pulse) -> None:
    while not pulse.hung:
        link.send(Heartbeat(worked=False))
        await trio.sleep(pulse.interval)
        pulse.tick(busy=False)


async def hire(worker: str, secret: bytes, order: Hire, task_status: trio.TaskStatus[RemoteChild | Exception]) -> None:
    """Lives as long as the child does. Where there is none, `task_status` gets an OSError or a RefusedError."""
    try:
        connection = detach(await dial(worker, secret, order))
    except (OSError, RefusedError) as error:
        task_status.started(error)
        return
    async with open_link(connection, ActorName(role="spare"), TO_WORKER) as link:
        answer = None
        with trio.move_on_after(_HIRE_SECONDS):
            answer = await anext(link, None)
        if isinstance(answer, Declined):
            task_status.started(RefusedError(f"The worker {worker} {answer.message}"))
        elif not isinstance(answer, Hired):
            task_status.started(ConnectionError("it gave no answer"))
        else:
            async with trio.open_nursery() as nursery:
                child = RemoteChild(worker, secret, answer, link, nursery)
                task_status.started(child)
                await child.watch(order.settings.heartbeat)
            child.gone.set()
