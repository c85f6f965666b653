"""Hypercorn on the supervisor's socket, and the way to stop."""

import logging
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import structlog
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext

from lungfish.api.app import NURSERY, create_app
from lungfish.api.connection import Connection
from lungfish.front.front import Front
from lungfish.front.waiters import Waiters
from lungfish.supervision.listener import is_loopback

log = structlog.get_logger()

SPARE_CONNECTIONS = 1024  # Besides one for each place in the queue.
# Longer than clients keep an idle connection, so that it is they who close it, and never under a new request.
_IDLE_TIMEOUT = 95
_LAST_WORDS = 1.0  # Seconds in which replies that are cut short can say so.


class Server:
    def __init__(self, front: Front, listener: socket.socket, worked: Callable[[], None]) -> None:
        self._front = front
        self._listener = trio.SocketListener(trio.socket.from_stdlib_socket(listener))
        self._worked = worked
        self._app = create_app(front, loopback=is_loopback(listener))
        self._config = _config()
        self._context = WorkerContext(max_requests=None)
        connections = front.settings.max_queued_requests + SPARE_CONNECTIONS
        self._room = trio.Semaphore(connections)
        _allow_descriptors(connections + 64)
        self._answering = 0
        self._answered = Waiters()

    async def run(self) -> None:
        """Connections past the limit wait in the socket's backlog."""
        async with trio.open_nursery() as nursery:
            while True:
                await self._room.acquire()
                try:
                    nursery.start_soon(self._serve, await self._listener.accept())
                except OSError as error:
                    log.warning("cannot accept a connection", error=str(error))
                    self._room.release()
                    await trio.sleep(0.1)

    async def drain(self) -> None:
        """Refuses new work, and returns when the rest has finished or has been told that it will not."""
        self._front.drain()
        await self._until_idle(self._front.settings.drain_timeout)
        self._front.stop()
        await self._until_idle(_LAST_WORDS)

    async def _until_idle(self, seconds: float) -> None:
        with trio.move_on_after(seconds):
            await self._answered.until(lambda: not self._answering)

    async def _serve(self, stream: trio.SocketStream) -> None:
        connection = Connection(stream)
        try:
            with connection.scope:
                await TCPServer(ASGIWrapper(self._answer), self._config, self._context, {}, cast(Any, connection)).run()
            await connection.linger()
        except Exception as error:
            # Hypercorn trips over its own state when a client leaves just as the headers are written.
            (log.debug if connection.scope.cancel_called else log.warning)("connection failed", exc_info=error)
        finally:
            stream.socket.close()
            self._room.release()

    async def _answer(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            # No route is a WebSocket.
            await send({"type": "websocket.http.response.start", "status": 404, "headers": []})
            await send({"type": "websocket.http.response.body", "body": b""})
            return
        exchange = _Exchange(dict(scope["headers"]), receive, send)
        self._answering += 1
        try:
            async with trio.open_nursery() as nursery:
                await self._app(scope | {NURSERY: nursery}, exchange.receive, exchange.send)
                nursery.cancel_scope.cancel()
        finally:
            self._worked()
            self._answering -= 1
            self._answered.wake()


class _Exchange:
    """Hypercorn closes a connection whose request was answered before its body was read, and does not say so.

    A client would send its next request down that connection, and get nothing.
    """

    def __init__(self, headers: dict[bytes, bytes], receive: Any, send: Any) -> None:
        self._receive = receive
        self._send = send
        self._body_read = headers.get(b"content-length", b"0") == b"0" and b"transfer-encoding" not in headers

    async def receive(self) -> Any:
        message = await self._receive()
        self._body_read |= not message.get("more_body")
        return message

    async def send(self, message: Any) -> None:
        if message["type"] == "http.response.start" and not self._body_read:
            message = message | {"headers": [*message["headers"], (b"connection", b"close")]}
        await self._send(message)


class _ToStructlog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.warning(record.getMessage(), exc_info=record.exc_info)


def _config() -> Config:
    config = Config()
    config.keep_alive_timeout = _IDLE_TIMEOUT
    config.include_server_header = False
    config.errorlog = logging.Logger("hypercorn", logging.WARNING)
    config.errorlog.addHandler(_ToStructlog())
    return config


def _allow_descriptors(wanted: int) -> None:
    """macOS starts a process with 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
