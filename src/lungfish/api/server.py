"""Hypercorn on the supervisor's socket: accepting connections, dropping stalled ones, draining and handing over."""

import logging
import os
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, cast

import h11
import structlog
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext

from lungfish.api.routes import NURSERY, App
from lungfish.front.front import Front
from lungfish.front.waiters import Waiters
from lungfish.supervision.listener import allow_connections, is_loopback

log = structlog.get_logger()

STALL_TIMEOUT = 30.0  # A client that takes no bytes for this long is dropped.
_SEND_BYTES = 1 << 14
_LINGER_TIMEOUT = 2.0
# Longer than clients keep an idle connection, so that the server never closes one as a request arrives.
_IDLE_TIMEOUT = 95
_STOP_TIMEOUT = 1.0  # Seconds for replies that are cut short to send their error.
_POLL_SECONDS = 0.01


class HttpServer:
    def __init__(self, front: Front, listener: socket.socket, worked: Callable[[], None]) -> None:
        self._front = front
        self._listener = trio.SocketListener(trio.socket.from_stdlib_socket(listener))
        self._worked = worked  # Called after each answer.
        self._app = App(front, loopback=is_loopback(listener))
        self._config = _config()
        self._most_connections = allow_connections(front.settings)
        self._connections: set[_Connection] = set()
        self._closed = Waiters()
        self._accepting = trio.CancelScope()
        self._stopped_accepting = trio.Event()
        self._answering = 0
        self._answered = Waiters()

    async def run(self, inherited: Iterable[socket.socket] = ()) -> None:
        """Connections past the limit wait in the socket's backlog."""

        def serve(stream: trio.SocketStream) -> None:
            connection = _Connection(stream, ASGIWrapper(self._answer), self._config)
            self._connections.add(connection)
            nursery.start_soon(self._serve, connection)

        async with trio.open_nursery() as nursery:
            for each in inherited:
                serve(trio.SocketStream(trio.socket.from_stdlib_socket(each)))
            with self._accepting:
                while True:
                    await self._closed.until(lambda: len(self._connections) < self._most_connections)
                    try:
                        serve(await self._listener.accept())
                    except OSError as error:
                        log.warning("cannot accept a connection", error=str(error))
                        await trio.sleep(0.1)
            self._stopped_accepting.set()

    async def hand_over(self, keep: Callable[[int], None]) -> None:
        """Gives up each connection between two requests. Closing one could lose a request that is on its way.

        New requests are served until those now live have finished, so that one long reply does not hold them up.
        `keep` becomes the owner of each descriptor.
        """
        for connection, begun in [(each, each.begun) for each in self._connections]:
            while connection in self._connections and not connection.idle and connection.begun == begun:  # noqa: ASYNC110
                await trio.sleep(_POLL_SECONDS)
        log.info("new requests wait for the restart")
        self._accepting.cancel()
        await self._stopped_accepting.wait()  # A connection may just have been accepted.
        while self._connections:
            for connection in list(self._connections):
                await connection.hand_over(keep)
            await trio.sleep(_POLL_SECONDS)

    async def drain(self) -> None:
        """Refuses new work, and returns once each reply has finished or, after the timeout, has sent an error."""
        self._front.drain()
        await self._until_idle(self._front.settings.drain_timeout)
        self._front.stop()
        await self._until_idle(_STOP_TIMEOUT)

    async def _until_idle(self, seconds: float) -> None:
        with trio.move_on_after(seconds):
            await self._answered.until(lambda: not self._answering)

    async def _serve(self, connection: "_Connection") -> None:
        try:
            await connection.serve()
        except Exception as error:
            # Hypercorn raises when a client leaves just as the headers are written.
            (log.debug if connection.scope.cancel_called else log.warning)("connection failed", exc_info=error)
        finally:
            connection.socket.close()
            self._connections.remove(connection)
            self._closed.wake()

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

    def __init__(self, stream: trio.SocketStream, app: ASGIWrapper, config: Config) -> None:
        self.socket = stream.socket
        self.scope = trio.CancelScope()  # Around all that serves it. Cancelled when either side is done.
        self.begun = 0  # Requests.
        self._stream = stream
        self._context = WorkerContext(max_requests=None)
        self._server = TCPServer(app, config, self._context, {}, cast(Any, self))
        self._held = False  # It begins no further request.
        self._keep: Callable[[int], None] | None = None  # Takes the descriptor, once Hypercorn has let go.

    @property
    def idle(self) -> bool:
        """Every request that has been read, even in part, is answered."""
        if parser := self._parser:
            return parser.our_state is parser.their_state is h11.IDLE and not parser.trailing_data[0]
        return self._protocol is None or getattr(self._protocol, "idle", True)

    @property
    def _protocol(self) -> object:
        """None until Hypercorn has started on it."""
        return self._server.protocol.protocol if hasattr(self._server, "protocol") else None

    @property
    def _parser(self) -> h11.Connection | None:
        """Only HTTP/1 has one."""
        parser = getattr(self._protocol, "connection", None)
        return parser if isinstance(parser, h11.Connection) else None

    async def serve(self) -> None:
        with self.scope:
            await self._server.run()
        if self._keep:
            self._keep(self.socket.detach())
        else:
            await self._linger()

    async def hand_over(self, keep: Callable[[int], None]) -> None:
        """Leaves the next request unread. To be called again until the present one is answered."""
        self._held = True
        if self._protocol and not self._parser:
            await self._context.terminated.set()  # HTTP/2 has state that cannot move, so Hypercorn winds it down.
        elif self._parser and self.idle and not self.scope.cancel_called:
            self._keep = keep
            self.scope.cancel()

    async def receive_some(self, max_bytes: int) -> bytes:
        with suppress(OSError):
            if await self.socket.recv(1, socket.MSG_PEEK):
                parser = self._parser
                if self.idle or (parser and parser.their_state is h11.DONE):
                    if self._held and parser:
                        await trio.sleep_forever()
                    self.begun += 1
                # With no checkpoint from here to the parser, a byte is always either in the socket or known to `idle`.
                return os.read(self.socket.fileno(), max_bytes)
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

    async def _linger(self) -> None:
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
