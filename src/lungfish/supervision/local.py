"""A child process on this machine."""

import multiprocessing
import signal
import socket
from collections import deque
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess

import psutil
import trio

from lungfish import macos
from lungfish.build import build_id
from lungfish.link import Link, open_link, socket_pair
from lungfish.messages.control import FromChild, Heartbeat, Kept, Ready, Stalled, StandingBy, ToChild, Wire, Wired
from lungfish.messages.ends import ActorName, End, Role
from lungfish.settings import Settings
from lungfish.supervision.actor import run_child
from lungfish.supervision.child import Child
from lungfish.supervision.handover import SIGNALS
from lungfish.supervision.listener import Sockets
from lungfish.supervision.policy import HangDetector

_EXIT_SECONDS = 2.0


class LocalChild(Child):
    def __init__(
        self, process: BaseProcess, link: Link[ToChild, FromChild], side_channel: socket.socket, sockets: Sockets | None
    ) -> None:
        super().__init__(process.pid or 0)
        self._process = process
        self._link = link
        self._side_channel = side_channel
        self._sockets = sockets
        # macOS may discard a socket that is closed while in transit, so each is kept until the child has it.
        self._in_transit: deque[socket.socket] = deque()
        self._cpu_seconds = 0.0
        self._importing = True

    def send(self, message: ToChild) -> None:
        self._link.send(message)

    def wire(self, peer: ActorName, connection: socket.socket) -> None:
        try:
            socket.send_fds(self._side_channel, [b"."], [connection.fileno()])
        except OSError:
            connection.close()
            self.kill("")
            return
        self._in_transit.append(connection)
        self.send(Wire(peer=peer))

    def kill(self, cause: str) -> None:
        if not self.gone.is_set():
            self.cause = self.cause or cause
            self._process.kill()

    async def watch(self, interval: float) -> None:
        """Passes on its messages, kills it if it hangs, and returns once its link has closed."""
        detector = HangDetector(interval)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._kill_if_hung, detector)
            async for message in self._link:
                match message:
                    case Wired():
                        self._in_transit.popleft().close()
                    case Kept() if self._sockets:
                        for descriptor in socket.recv_fds(self._side_channel, 1, 1)[1]:
                            self._sockets.keep(descriptor)
                    case Stalled():
                        self.kill("a step made no progress")
                    case _:
                        if isinstance(message, Heartbeat):
                            detector.heard()
                        self._importing &= not isinstance(message, Ready | StandingBy)
                        self._on_message(message)
            nursery.cancel_scope.cancel()
        # Killing it now would hide its own exit status, and perhaps its traceback.
        with trio.move_on_after(_EXIT_SECONDS):
            await self._exit_status()

    async def _kill_if_hung(self, detector: HangDetector) -> None:
        while not detector.hung:
            await trio.sleep(detector.interval)
            detector.tick(busy=self._busy())
        self.kill("its heartbeats stopped")

    def _busy(self) -> bool:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            times = process.cpu_times()
            before, self._cpu_seconds = self._cpu_seconds, times.user + times.system
            if self._cpu_seconds > before:
                return True
            # macOS calls a blocked process running too. That excuses only imports, which may wait for its malware scan.
            if self._importing or not macos.is_mac():
                return process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return False

    async def _exit_status(self) -> int:
        """Polls, since `multiprocessing` reaps children on whichever thread starts the next."""
        while (status := self._process.exitcode) is None:  # noqa: ASYNC110
            await trio.sleep(0.002)
        return status

    async def _reap(self) -> None:
        self._process.kill()
        for connection in self._in_transit:
            connection.close()
        # The next runner needs this one's memory.
        with trio.CancelScope(shield=True):
            status = await self._exit_status()
        self._process.close()  # Its pipes would otherwise wait for the garbage collector.
        self.cause = self.cause or (f"exit status {status}" if status >= 0 else f"signal {_signal_name(-status)}")
        self.gone.set()


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else str(number)


async def run_locally(
    role: Role, settings: Settings, sockets: Sockets | None, gpu: str | None, task_status: trio.TaskStatus[Child]
) -> None:
    """Spawns a child and watches it. It is dead when this returns."""
    control, their_control = socket_pair()
    side_channel, their_side_channel = socket_pair()
    side_channel.setblocking(False)
    process = multiprocessing.get_context("spawn").Process(
        target=run_child,
        args=(build_id(), role, settings.model_dump_json(), their_control, their_side_channel, sockets, gpu),
        name=f"lungfish {role}",
    )
    # The child inherits the blocked signals, so a Ctrl-C cannot catch it before it ignores them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        resource_tracker.ensure_running()  # It keeps SIGHUP blocked. Starting it unblocks the others here.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        with their_control, their_side_channel:
            process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with side_channel:
        async with open_link(control, ActorName(role=role), End[ToChild, FromChild](role, FromChild)) as link:
            child = LocalChild(process, link, side_channel, sockets)
            try:
                task_status.started(child)
                await child.watch(settings.heartbeat)
            finally:
                await child._reap()
