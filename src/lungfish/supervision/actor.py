"""A child's side of supervision: heartbeats, new links and exiting.

Each module of `lungfish.actors` has an `async def main(actor)`, which runs inside `run_child`.
"""

import ctypes
import importlib
import os
import signal
import socket
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, get_args

import structlog
import trio

from lungfish.build import build_id, versions
from lungfish.errors import StartupError, TooEarlyError, first_error
from lungfish.link import Link, open_link
from lungfish.logs import configure_logging
from lungfish.messages.control import (
    Assign,
    Drain,
    Fatal,
    FromChild,
    Heartbeat,
    Kept,
    Notice,
    Ready,
    Stalled,
    StandingBy,
    ToChild,
    Wire,
    Wired,
)
from lungfish.messages.ends import ActorName, End, In, Out, Role
from lungfish.settings import Settings
from lungfish.supervision.handover import SIGNALS, adopt
from lungfish.supervision.listener import Sockets

log = structlog.get_logger()

_TO_SUPERVISOR = End[FromChild, ToChild](peer="supervisor", receives=ToChild)
_MAX_PENDING = 256  # Links and notices that an actor has yet to take up.
_PR_SET_PDEATHSIG = 1

_NewLink = tuple[ActorName, socket.socket]


class Actor:
    """What an actor's `main` is given. Its loop sends the heartbeats, so slow work belongs in a thread."""

    def __init__(
        self,
        settings: Settings,
        control: Link[FromChild, ToChild],
        side_channel: socket.socket,
        sockets: Sockets | None,
    ) -> None:
        self.settings = settings
        self.sockets = sockets  # Only the front has them.
        self.draining = trio.Event()
        self._notify, self.notices = trio.open_memory_channel[Notice](_MAX_PENDING)
        self._control = control
        self._side_channel = side_channel
        self._new_links = {role: trio.open_memory_channel[_NewLink](_MAX_PENDING) for role in get_args(Role)}
        self._worked = False
        self._beats_left: float | None = None

    def tell(self, message: FromChild) -> None:
        self._control.send(message)

    def ready(self) -> None:
        self.tell(Ready())

    def keep(self, descriptor: int) -> None:
        """Gives the supervisor a client's connection, for the front that follows a restart."""
        # It stays open here, since macOS may discard a socket that is closed while in transit.
        socket.send_fds(self._side_channel, [b"."], [descriptor])
        self.tell(Kept())

    async def assignment(self) -> Assign:
        """Waits as a spare, with the imports done, until the supervisor needs a runner."""
        self.tell(StandingBy())
        assignment = await self.notices.receive()
        assert isinstance(assignment, Assign)
        configure_logging(self.settings, str(assignment.name))
        return assignment

    def worked(self) -> None:
        """Marks useful work, which tells occasional deaths from a crash loop."""
        self._worked = True

    @contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """Has the process replaced if the block overruns. Counted in heartbeats, which stop while a laptop sleeps."""
        self._beats_left = seconds / self.settings.heartbeat
        try:
            yield
        finally:
            self._beats_left = None

    async def serve(self, end: End[Out, In], handler: Callable[[Link[Out, In]], Awaitable[None]]) -> None:
        """Runs `handler` on every link to a role, for ever. A peer's old handler returns before its new one starts."""
        current: dict[ActorName, Link[Out, In]] = {}
        turns: dict[ActorName, trio.StrictFIFOLock] = defaultdict(trio.StrictFIFOLock)

        async def handle(peer: ActorName, connection: socket.socket, task_status: trio.TaskStatus[None]) -> None:
            async with open_link(connection, peer, end) as link:
                if peer in current:
                    current[peer].hang_up()
                current[peer] = link
                task_status.started()
                async with turns[peer]:
                    await handler(link)

        _, new_links = self._new_links[end.peer]
        async with trio.open_nursery() as nursery:
            async for peer, connection in new_links:
                await nursery.start(handle, peer, connection)

    async def _receive_control(self) -> None:
        async for message in self._control:
            match message:
                case Wire(peer=peer):
                    # The socket was sent before the message, so this does not block.
                    [descriptor] = socket.recv_fds(self._side_channel, 1, 1)[1]
                    self.tell(Wired())
                    new_links, _ = self._new_links[peer.role]
                    new_links.send_nowait((peer, adopt(descriptor)))
                case Drain():
                    self.draining.set()
                case _:
                    self._notify.send_nowait(message)
        _exit(0)

    async def _send_heartbeats(self) -> None:
        while True:
            self.tell(Heartbeat(worked=self._worked))
            self._worked = False
            if (left := self._beats_left) is not None:
                self._beats_left = left - 1
                if left < 0:
                    self.tell(Stalled())
            await trio.sleep(self.settings.heartbeat)


def run_child(
    build: str,
    role: Role,
    settings_json: str,
    control: socket.socket,
    side_channel: socket.socket,
    sockets: Sockets | None,
    gpu: str | None,
) -> NoReturn:
    """The entry point of every child process."""
    # A terminal or a service manager signals the whole group. The supervisor alone decides the order of stopping.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if build != build_id():  # The supervisor has no copy of its code, or has lost it.
        print(f"lungfish: This {role} is of another build than its supervisor.", file=sys.stderr)
        _exit(1)
    versions()  # Now, since an upgrade may replace the libraries that this process is about to import.
    if sys.platform == "linux":
        # The closed control link covers every case but a child that is frozen when the supervisor dies.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A subprocess, such as a compiler, could otherwise hold these open after this process has died.
    for inherited in (control, side_channel, *([sockets.listener, *sockets.connections] if sockets else [])):
        inherited.set_inheritable(False)
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    settings = Settings.model_validate_json(settings_json)
    configure_logging(settings, role)

    async def run() -> None:
        async with open_link(control, ActorName(role="supervisor"), _TO_SUPERVISOR) as link, trio.open_nursery() as own:
            actor = Actor(settings, link, side_channel, sockets)
            own.start_soon(actor._receive_control)
            own.start_soon(actor._send_heartbeats)
            try:
                name = "lungfish.actors." + ("runner" if role == "spare" else role)
                module = await trio.to_thread.run_sync(importlib.import_module, name)
                await module.main(actor)
            except* StartupError as errors:
                error = first_error(errors)
                actor.tell(Fatal(message=str(error), temporary=isinstance(error, TooEarlyError)))
                _exit(1)
            except* Exception as errors:
                log.error("crashed", exc_info=first_error(errors))
                _exit(1)
            _exit(0)

    trio.run(run)
    raise AssertionError("a child ends only by exiting")


def _exit(status: int) -> NoReturn:
    """Leaves at once: a working thread may be deep in a step that nobody wants any more."""
    sys.stderr.flush()
    os._exit(status)
