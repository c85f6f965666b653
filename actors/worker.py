"""The worker: the process that `lungfish worker` becomes."""

import socket
from collections.abc import Callable

import trio

from lungfish.supervision.handover import STOP_SIGNALS
from lungfish.supervision.worker import Worker


def run(worker: Worker, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serves until a signal comes. Its runners end with it, and the server resumes their streams elsewhere."""

    async def serve() -> None:
        listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
        with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
            async with trio.open_nursery() as nursery:
                await nursery.start(trio.serve_listeners, worker.serve, listeners)
                on_ready()
                await anext(signals)
                nursery.cancel_scope.cancel()

    trio.run(serve)
