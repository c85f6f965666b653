"""Who has asked for a restart, whether it may go ahead, and the exec that takes up the installed code."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

import structlog
import trio

from lungfish import build
from lungfish.errors import StartupError
from lungfish.models.config import FILE_NAME
from lungfish.models.drafts import required_size
from lungfish.settings import Settings
from lungfish.supervision import handover
from lungfish.supervision.handover import Current, Handover, adopt, command_socket
from lungfish.supervision.listener import Sockets
from lungfish.supervision.terminal import Terminal

log = structlog.get_logger()

CHECK_SECONDS = 120.0  # The first imports after an upgrade may be slow.

_Inputs = tuple[str, bytes]  # What the next start would read: the install, and models.toml.


class Restarter:
    def __init__(self, settings: Settings, environment: Mapping[str, str], inherited: Handover | None) -> None:
        """`environment` is the one that the server was started with."""
        self._settings = settings
        self._environment = environment
        self._weights = required_size(settings.model)
        self._asked = trio.Event()
        self._checked: _Inputs | None = None
        self._problem: str | None = None  # What that check found.
        self._commands = [adopt(each) for each in inherited.commands] if inherited else []
        self._listener: socket.socket | None = None
        if inherited:
            _reap_children()
        if inherited and inherited.command_listener is not None:
            self._listener = adopt(inherited.command_listener)
        else:
            try:
                self._listener = command_socket(settings.home, os.getpid(), listen=True)
            except OSError as error:
                log.warning("`lungfish restart` cannot reach this server; SIGHUP can", cause=str(error))

    def ask(self, cause: str) -> None:
        """A request that comes during a restart is met by that one."""
        if not self._asked.is_set():
            log.info("restart requested", cause=cause)
            self._asked.set()

    async def asked(self) -> None:
        await self._asked.wait()

    async def hear_commands(self) -> None:
        if self._listener is None:
            return
        self._listener.setblocking(False)
        while True:
            await trio.lowlevel.wait_readable(self._listener)
            try:
                self._commands.append(self._listener.accept()[0])
            except OSError:
                await trio.sleep(0.1)
            else:
                self.ask("lungfish restart")

    async def follow_install(self, after_death: bool) -> None:
        """Asks for a restart if a new child shows that the install has changed, but only once for a broken one."""
        if after_death or await trio.to_thread.run_sync(build.libraries_changed):
            inputs = await self._inputs()
            if inputs[0] != build.versions() and not (self._problem and inputs == self._checked):
                self.ask(f"{inputs[0]} is installed")

    def answer(self, line: str) -> None:
        """Ends the request, and tells each command that waits."""
        for command in self._commands:
            with command, suppress(OSError):
                command.send(line.encode(errors="replace") + b"\n", socket.MSG_DONTWAIT)
        self._commands.clear()
        if self._asked.is_set():
            self._asked = trio.Event()

    async def check(self) -> str | None:
        """Why the installed code could not start with the present settings, if it could not."""
        self._checked = None
        return await self.check_if_changed()

    async def check_if_changed(self) -> str | None:
        """An upgrade or an edit may come during a check, or while replies finish."""
        while (inputs := await self._inputs()) != self._checked:
            self._checked, self._problem = inputs, await self._run_check()
        return self._problem

    def execute(self, sockets: Sockets, terminal: Terminal) -> NoReturn:
        record = Handover(
            listener=sockets.listener.fileno(),
            connections=[each.fileno() for each in sockets.connections],
            command_listener=self._listener.fileno() if self._listener else None,
            commands=[each.fileno() for each in self._commands],
            terminal=terminal.attached,
            nohup=terminal.nohup,
        )
        for descriptor in record.descriptors:
            os.set_inheritable(descriptor, True)
        environment = {**self._environment, handover.HANDOVER_VARIABLE: record.encode()}
        try:
            os.execve(sys.executable, _command_line("serve"), environment)
        except OSError as error:
            raise StartupError(f"Cannot run {sys.executable}: {error.strerror}. Start the server again.") from None

    async def _inputs(self) -> _Inputs:
        def read() -> _Inputs:
            config = b""
            with suppress(OSError):
                config = (self._settings.home / FILE_NAME).read_bytes()
            return build.installed_versions(), config

        return await trio.to_thread.run_sync(read, abandon_on_cancel=True)

    async def _run_check(self) -> str | None:
        async def kill(process: trio.Process) -> None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)

        now = self._settings
        current = Current(
            now.host, now.port, str(now.model.path), now.memory_budget, now.replicas, now.shards, self._weights
        )
        with trio.move_on_after(CHECK_SECONDS):
            try:
                done = await trio.run_process(
                    _command_line(handover.CHECK_COMMAND),
                    env={**self._environment, handover.CURRENT_VARIABLE: current.encode()},
                    stdout=subprocess.DEVNULL,
                    capture_stderr=True,
                    check=False,
                    deliver_cancel=kill,
                    start_new_session=True,  # Out of reach of a second SIGHUP to the whole group.
                )
            except OSError as error:
                return f"Cannot run {sys.executable}: {error.strerror}."
            if not done.returncode:
                return None
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            if last_line.startswith("lungfish: "):
                return last_line.removeprefix("lungfish: ")
            return f"The installed code fails with {last_line or f'status {done.returncode}'}. Install it again."
        return f"The installed code did not finish its check in {CHECK_SECONDS:g} s."


def _reap_children() -> None:
    """The resource tracker of `multiprocessing` ends at the exec, and only this process can reap it."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _command_line(command: str) -> list[str]:
    """This process's own, with that command for `serve`."""
    at = len(sys.orig_argv) - len(sys.argv) + sys.argv.index("serve", 1)
    return [sys.executable, *sys.orig_argv[1:at], command, *sys.orig_argv[at + 1 :]]
