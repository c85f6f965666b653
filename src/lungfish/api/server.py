"""Hypercorn on the supervisor's socket: accepting connections, dropping stalled ones, and draining."""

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

from lungfish.api.routes import NURSERY, App
from lungfish.front.front import Front
from lungfish.front.waiters import Waiters
from lungfish.supervision.listener import is_loopback

log = structlog.get_logger()

SPARE_CONNECTIONS = 1024  # Besides one for each place in the queue.
STALL_TIMEOUT = 30.0  # A client that takes no bytes for this long is dropped.
_SEND_BYTES = 1 << 14
_LINGER_TIMEOUT = 2.0
# Longer than clients keep an idle connection, so that the server never closes one as a request arrives.
_IDLE_TIMEOUT = 95
_STOP_TIMEOUT = 1.0  # Seconds for replies that are cut short to send their error.


class HttpServer:
    def __init__(self, front: Front, listener: socket.socket, worked: Callable[[], None]) -> None:
        self._front = front
        self._listener = trio.SocketListener(trio.socket.from_stdlib_socket(listener))
        self._worked = worked  # Called after each answer.
        self._app = App(front, loopback=is_loopback(listener))
        self._config = _config()
        self._context = WorkerContext(max_requests=None)
        connections = front.settings.max_queued_requests + SPARE_CONNECTIONS
        self._free_connections = trio.Semaphore(connections)
        _allow_descriptors(connections + 64)
        self._answering = 0
        self._answered = Waiters()

    async def run(self) -> None:
        """Connections past the limit wait in the socket's backlog."""
        async with trio.open_nursery() as nursery:
            while True:
                await self._free_connections.acquire()
                try:
                    nursery.start_soon(self._serve, await self._listener.accept())
                except OSError as error:
                    log.warning("cannot accept a connection", error=str(error))
                    self._free_connections.release()
                    await trio.sleep(0.1)

    async def drain(self) -> None:
        """Refuses new work, and returns once each reply has finished or, after the timeout, has sent an error."""
        self._front.drain()
        await self._until_idle(self._front.settings.drain_timeout)
        self._front.stop()
        await self._until_idle(_STOP_TIMEOUT)

    async def _until_idle(self, seconds: float) -> None:
        with trio.move_on_after(seconds):
            await self._answered.until(lambda: not self._answering)

    async def _serve(self, stream: trio.SocketStream) -> None:
        connection = _Connection(stream)
        try:
            with connection.scope:
                await TCPServer(ASGIWrapper(self._answer), self._config, self._context, {}, cast(Any, connection)).run()
            await connection.linger()
        except Exception as error:
            # Hypercorn raises when a client leaves just as the headers are written.
            (log.debug if connection.scope.cancel_called else log.warning)("connection failed", exc_info=error)
        finally:
            stream.socket.close()
            self._free_connections.release()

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


class _Connection:
    """A client's connection, as Hypercorn sees it.

    Hypercorn shields its writes from cancellation and gives them no deadline, so a client that stops reading would keep
    its request for ever. It also holds a closed connection's descriptor until the idle timeout. This fixes both.
    """

    def __init__(self, stream: trio.SocketStream) -> None:
        self.socket = stream.socket
        self.scope = trio.CancelScope()  # Around all that serves it. Cancelled when either side is done.
        self._stream = stream

    async def receive_some(self, max_bytes: int) -> bytes:
        with suppress(trio.BrokenResourceError):
            if data := await self._stream.receive_some(max_bytes):
                return bytes(data)
        self.scope.cancel()
        await trio.lowlevel.checkpoint()
        return b""

    async def send_all(self, data: bytes) -> None:
        for start in range(0, len(data), _SEND_BYTES):
            if self.scope.cancel_called:
                return
            try:
                with trio.fail_after(STALL_TIMEOUT):
                    await self._stream.send_all(data[start : start + _SEND_BYTES])
            except (trio.TooSlowError, trio.BrokenResourceError):
                self.scope.cancel()

    async def send_eof(self) -> None:
        self.scope.cancel()

    async def aclose(self) -> None:
        self.scope.cancel()

    async def linger(self) -> None:
        """Closing on unread bytes would reset the connection, and lose the refusal of a body that is still coming."""
        with trio.move_on_after(_LINGER_TIMEOUT), suppress(trio.BrokenResourceError):
            await self._stream.send_eof()
            while await self._stream.receive_some():
                pass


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
