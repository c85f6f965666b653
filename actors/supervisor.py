"""The supervisor: the process that `lungfish serve` becomes."""

import signal
import socket
from collections.abc import Callable

import structlog
import trio

from lungfish.cluster.launch import place_replicas
from lungfish.cluster.secret import secret_for
from lungfish.errors import StartupError, first_error
from lungfish.logs import configure_logging
from lungfish.settings import Settings
from lungfish.supervision.actor import STOP_SIGNALS
from lungfish.supervision.listener import is_loopback, listen, url_of
from lungfish.supervision.notify import Notifier
from lungfish.supervision.supervisor import CrashLoopError, Supervisor

log = structlog.get_logger()


def run(settings: Settings, on_ready: Callable[[str], None]) -> int:
    """Serves until a signal comes, and gives the exit status. `on_ready` is given the URL."""
    configure_logging(settings, "supervisor")
    with listen(settings.host, settings.port) as listener:
        if not is_loopback(listener) and not settings.api_key:
            log.warning("anyone who can reach this address can use the model; set --api-key", host=settings.host)
        try:
            trio.run(_supervise, settings, listener, on_ready)
        except ExceptionGroup as errors:
            match first_error(errors):
                case StartupError() as error:
                    raise error from None
                case CrashLoopError() as error:
                    log.error("giving up", cause=str(error))
                    return 1
            raise
    return 0


async def _supervise(settings: Settings, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
    notifier = Notifier()
    url = url_of(*listener.getsockname()[:2])
    secret = secret_for(settings.workers, settings.secret_file, settings.home)
    replicas = await place_replicas(settings, secret)

    async def announce() -> None:
        await supervisor.ready.wait()
        on_ready(url)
        notifier.send("READY=1")

    async def drain() -> None:
        if supervisor.ready.is_set():
            listener.close()
            await supervisor.drain()
        nursery.cancel_scope.cancel()

    # On closing, the receiver passes unread signals to the previous handler, which must not kill the process.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
        async with trio.open_nursery() as nursery:
            supervisor = Supervisor(settings, replicas, listener, secret, nursery)
            supervisor.start()
            nursery.start_soon(announce)
            nursery.start_soon(notifier.feed_watchdog)
            await anext(signals)
            log.info("stopping; a second Ctrl-C stops at once", drain_seconds=settings.drain_timeout)
            notifier.send("STOPPING=1")
            nursery.start_soon(drain)
            while await anext(signals) != signal.SIGINT:
                pass
            nursery.cancel_scope.cancel()
