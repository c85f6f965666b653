"""The supervisor: the process that `lungfish serve` becomes."""

import signal
from collections.abc import AsyncIterator, Callable, Mapping

import structlog
import trio

from lungfish.errors import StartupError, first_error
from lungfish.logs import configure_logging
from lungfish.settings import Settings
from lungfish.supervision.handover import SIGNALS, STOP_SIGNALS, Handover, adopt
from lungfish.supervision.lifecycle import Lifecycle
from lungfish.supervision.listener import Sockets, allow_connections, is_loopback, listen
from lungfish.supervision.restart import Restarter
from lungfish.supervision.supervisor import CrashLoopError
from lungfish.supervision.terminal import Terminal

log = structlog.get_logger()


def run(
    settings: Settings,
    environment: Mapping[str, str],
    inherited: Handover | None,
    terminal: Terminal,
    on_ready: Callable[[str, bool], None],
) -> int:
    """Serves until a signal comes, and gives the exit status. A restart does not return."""
    configure_logging(settings, "supervisor")
    allow_connections(settings)
    if inherited:
        sockets = Sockets(adopt(inherited.listener), inherited.connections)
    else:
        sockets = Sockets(listen(settings.host, settings.port))
    if not is_loopback(sockets.listener) and not settings.api_key:
        log.warning("anyone who can reach this address can use the model; set --api-key", host=settings.host)
    restarter = Restarter(settings, environment, inherited)
    lifecycle = Lifecycle(settings, sockets, restarter, on_ready, restarting=inherited is not None)
    late_stops: list[int] = []
    for number in STOP_SIGNALS:  # On closing, the receiver passes unread signals to the previous handler.
        signal.signal(number, lambda number, _: late_stops.append(number))
    try:
        trio.run(_supervise, lifecycle, terminal)
        if not lifecycle.stopping:
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            for number in STOP_SIGNALS:  # Another thread may yet take one, which the exec would lose.
                signal.signal(number, signal.SIG_DFL)
            if not late_stops:
                restarter.execute(sockets, terminal)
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


async def _supervise(lifecycle: Lifecycle, terminal: Terminal) -> None:
    async def hear(signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if number == signal.SIGHUP:
                if await trio.to_thread.run_sync(terminal.hang_up):
                    lifecycle.restart("SIGHUP")
            elif not lifecycle.stopping:
                lifecycle.stop()
            elif number == signal.SIGINT:
                nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(*SIGNALS) as signals:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(hear, signals)
            await lifecycle.run()
            nursery.cancel_scope.cancel()
