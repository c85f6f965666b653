"""The supervisor: the process that `lungfish serve` becomes."""

import signal
from collections.abc import AsyncIterator, Callable, Mapping

import structlog
import trio

from lungfish import build
from lungfish.cluster.launch import place_replicas
from lungfish.cluster.secret import secret_for
from lungfish.errors import StartupError, first_error
from lungfish.logs import configure_logging
from lungfish.settings import Settings
from lungfish.supervision.handover import SERVING, SIGNALS, STOP_SIGNALS, Handover, adopt
from lungfish.supervision.listener import Sockets, allow_connections, is_loopback, listen, url_of
from lungfish.supervision.local import stop_resource_tracker
from lungfish.supervision.notify import Notifier
from lungfish.supervision.restart import Restarter
from lungfish.supervision.supervisor import CrashLoopError, Supervisor
from lungfish.supervision.terminal import Terminal

log = structlog.get_logger()


def run(
    settings: Settings,
    environment: Mapping[str, str],
    inherited: Handover | None,
    terminal: Terminal,
    on_ready: Callable[[str, bool], None],
) -> int:
    """Serves until a signal comes, and gives the exit status. A restart does not return.

    `on_ready` is given the URL, and whether it has served before.
    """
    configure_logging(settings, "supervisor")
    allow_connections(settings)
    if inherited:
        sockets = Sockets(adopt(inherited.listener), inherited.connections)
    else:
        sockets = Sockets(listen(settings.host, settings.port))
    if not is_loopback(sockets.listener) and not settings.api_key:
        log.warning("anyone who can reach this address can use the model; set --api-key", host=settings.host)
    restarter = Restarter(settings, environment, inherited)
    server = _Server(settings, sockets, restarter, terminal, on_ready, restarting=inherited is not None)
    try:
        server.run()
    except ExceptionGroup as errors:
        match first_error(errors):
            case StartupError() as error:
                restarter.answer(f"The server could not start again, and has stopped: {error}")
                raise error from None
            case CrashLoopError() as error:
                restarter.answer(f"The server has stopped: {error}")
                log.error("giving up", cause=str(error))
                return 1
        raise
    finally:
        sockets.listener.close()
    restarter.answer("The server was stopped before it could restart.")
    return 0


class _Server:
    """Takes the actors through a start, a stop and a restart."""

    def __init__(
        self,
        settings: Settings,
        sockets: Sockets,
        restarter: Restarter,
        terminal: Terminal,
        on_ready: Callable[[str, bool], None],
        restarting: bool,
    ) -> None:
        self._settings = settings
        self._sockets = sockets
        self._restarter = restarter
        self._terminal = terminal
        self._on_ready = on_ready
        self._restarting = restarting
        self._notifier = Notifier()
        self._serving: Supervisor | None = None  # From when its actors are ready until they are gone.
        self._may_restart = trio.CancelScope()  # A stop cancels it.
        self._stopping = False

    def run(self) -> None:
        """Returns after a stop."""

        def on_late_stop(*_: object) -> None:
            self._stopping = True

        # On closing, the receiver passes unread signals to these.
        signal.signal(signal.SIGHUP, lambda *_: self._terminal.hang_up())
        for number in STOP_SIGNALS:
            signal.signal(number, on_late_stop)
        trio.run(self._supervise)
        if self._stopping:
            return
        stop_resource_tracker()
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        for number in STOP_SIGNALS:  # Another thread may yet take one, which the exec would lose.
            signal.signal(number, signal.SIG_DFL)
        if not self._stopping:
            self._notifier.feed_watchdog()
            self._restarter.execute(self._sockets, self._terminal)

    async def _supervise(self) -> None:
        """Returns with no child left, for a stop or for the exec."""
        with trio.open_signal_receiver(*SIGNALS) as signals:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._notifier.keep_feeding_watchdog)
                nursery.start_soon(self._hear_signals, signals, nursery)
                while not self._stopping:
                    await self._run_actors()
                    if self._stopping or not (problem := await self._restarter.check_if_changed()):
                        break
                    self._refuse_restart(problem)  # The old build starts its actors again.
                nursery.cancel_scope.cancel()

    async def _run_actors(self) -> None:
        """Returns once they have handed over their connections, or are lost and only a restart can help."""
        secret = secret_for(self._settings.workers, self._settings.secret_file, self._settings.home)
        replicas = await place_replicas(self._settings, secret)

        def on_spawn(after_death: bool) -> None:
            nursery.start_soon(self._restarter.follow_install, after_death)

        self._may_restart = trio.CancelScope()
        try:
            async with trio.open_nursery() as nursery:
                supervisor = Supervisor(self._settings, replicas, self._sockets, secret, nursery, on_spawn)
                supervisor.start(self._restarting)
                await supervisor.ready.wait()
                self._serving = supervisor
                self._announce()
                nursery.start_soon(self._restarter.hear_commands)
                with self._may_restart:
                    await self._until_restart()
                    await supervisor.hand_over()
                    nursery.cancel_scope.cancel()
        except ExceptionGroup as errors:
            looping = self._serving and isinstance(first_error(errors), CrashLoopError)
            self._serving = None
            if not looping or self._stopping or build.installed_versions() == build.versions():
                raise
            if await self._restarter.check():
                raise
            log.error("restarting at once, since this build can no longer run", cause=str(first_error(errors)))
        self._serving, self._restarting = None, True

    def _announce(self) -> None:
        self._on_ready(url_of(*self._sockets.listener.getsockname()[:2]), self._restarting)
        if self._restarting:
            log.info("serving again", versions=build.versions())
        self._notifier.send("READY=1")
        self._restarter.answer(SERVING)

    async def _until_restart(self) -> None:
        while True:
            await self._restarter.asked()
            self._notifier.reloading()
            problem = await self._restarter.check()
            if not problem:
                log.info("restarting once the live replies have finished")
                return
            self._refuse_restart(problem)
            self._notifier.send("READY=1")

    def _refuse_restart(self, problem: str) -> None:
        log.error("not restarting", cause=problem)
        self._restarter.answer(f"The server goes on as it was. {problem}")

    async def _hear_signals(self, signals: AsyncIterator[int], nursery: trio.Nursery) -> None:
        async for number in signals:
            if number == signal.SIGHUP:
                if await trio.to_thread.run_sync(self._terminal.hang_up) and self._serving and not self._stopping:
                    self._restarter.ask("SIGHUP")
            elif not self._stopping:
                self._stopping = True
                log.info("stopping; a second Ctrl-C stops at once", drain_seconds=self._settings.drain_timeout)
                self._notifier.send("STOPPING=1")
                self._may_restart.cancel()
                nursery.start_soon(self._stop, nursery.cancel_scope)
            elif number == signal.SIGINT:
                nursery.cancel_scope.cancel()

    async def _stop(self, everything: trio.CancelScope) -> None:
        if self._serving:
            self._sockets.listener.close()
            await self._serving.drain()
        everything.cancel()
