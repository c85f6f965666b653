"""Takes a server's actors through a start, a stop and a restart."""

from collections.abc import Callable

import structlog
import trio

from lungfish import build
from lungfish.cluster.launch import place_replicas
from lungfish.cluster.secret import secret_for
from lungfish.errors import first_error
from lungfish.settings import Settings
from lungfish.supervision.handover import SERVING
from lungfish.supervision.listener import Sockets, url_of
from lungfish.supervision.notify import Notifier
from lungfish.supervision.restart import Restarter
from lungfish.supervision.supervisor import CrashLoopError, Supervisor

log = structlog.get_logger()


class Lifecycle:
    def __init__(
        self,
        settings: Settings,
        sockets: Sockets,
        restarter: Restarter,
        on_ready: Callable[[str, bool], None],
        restarting: bool,
    ) -> None:
        """`on_ready` is given the URL, and whether the server has served before."""
        self._settings = settings
        self._sockets = sockets
        self._restarter = restarter
        self._on_ready = on_ready
        self._restarting = restarting
        self._notifier = Notifier()
        self._serving: Supervisor | None = None  # From when its actors are ready until they are gone.
        self._may_restart = trio.CancelScope()  # A stop cancels it.
        self._stop_asked = trio.Event()

    @property
    def stopping(self) -> bool:
        return self._stop_asked.is_set()

    def restart(self, cause: str) -> None:
        """Does nothing during a start or a stop."""
        if self._serving and not self.stopping:
            self._restarter.ask(cause)

    def stop(self) -> None:
        log.info("stopping; a second Ctrl-C stops at once", drain_seconds=self._settings.drain_timeout)
        self._notifier.send("STOPPING=1")
        self._may_restart.cancel()
        self._stop_asked.set()

    async def run(self) -> None:
        """Returns with no child left. Unless it is stopping, the installed code has then passed its check."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._notifier.keep_feeding_watchdog)
            nursery.start_soon(self._drain_on_stop, nursery.cancel_scope)
            while not self.stopping:
                await self._run_actors()
                if self.stopping or not (problem := await self._restarter.check_if_changed()):
                    break
                self._refuse_restart(problem)  # The old build starts its actors again.
            nursery.cancel_scope.cancel()
        self._notifier.feed_watchdog()  # Nobody does until the new build has its imports done.

    async def _run_actors(self) -> None:
        """Returns once they have handed over their connections, or are lost and only a restart can help."""
        secret = secret_for(self._settings.workers, self._settings.secret_file, self._settings.home)
        replicas = await place_replicas(self._settings, secret)

        def on_spawn(after_death: bool) -> None:
            nursery.start_soon(self._restarter.follow_install, after_death)

        try:
            async with trio.open_nursery() as nursery:
                supervisor = Supervisor(self._settings, replicas, self._sockets, secret, nursery, on_spawn)
                supervisor.start(self._restarting)
                await supervisor.ready.wait()
                self._serving = supervisor
                self._announce()
                nursery.start_soon(self._restarter.hear_commands)
                with trio.CancelScope() as self._may_restart:
                    await self._until_restart()
                    await supervisor.hand_over()
                    nursery.cancel_scope.cancel()
        except ExceptionGroup as errors:
            looping = self._serving and isinstance(first_error(errors), CrashLoopError)
            self._serving = None
            if not looping or self.stopping or build.installed_versions() == build.versions():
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

    async def _drain_on_stop(self, everything: trio.CancelScope) -> None:
        await self._stop_asked.wait()
        if self._serving:
            self._sockets.listener.close()
            await self._serving.drain()
        everything.cancel()
