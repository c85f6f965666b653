"""A socket that carries length-prefixed, tagged messages.

A frame is two lengths, then `Tag{json}`, then the payload of a `Bulk` message.
"""

import mmap
import socket
import struct
import threading
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Generic, Self, cast, get_args

import trio

from lungfish.message import Bulk
from lungfish.messages.ends import ActorName, End, In, Out

_LENGTHS = struct.Struct("<IQ")
_READ_SIZE = 1 << 16
_SOCKET_BUFFER = 1 << 20
# A frozen peer is replaced long before this fills. Senders of bulk messages bound their own payloads.
MAX_BACKLOG = 1 << 30


class BacklogError(Exception):
    """The peer has stopped reading and nobody has replaced it."""


class Link(Generic[Out, In]):
    """Iterating gives the peer's messages, and ends when the peer is gone."""

    def __init__(self, connection: socket.socket, peer: ActorName, receives: object) -> None:
        connection.setblocking(False)
        self.peer = peer
        self._socket = connection
        kinds = cast(tuple[type[In], ...], get_args(receives) or (receives,))
        self._kinds = {kind.__name__.encode(): kind for kind in kinds}
        self._received = bytearray()
        self._scratch = memoryview(bytearray(_READ_SIZE))
        self._lock = threading.Lock()
        self._unsent: deque[tuple[memoryview, bool]] = deque()  # With whether it counts towards the backlog.
        self._backlog = 0
        self._broken = False
        self._wake = trio.Event()
        self._trio = trio.lowlevel.current_trio_token()

    def send(self, message: Out) -> None:
        """Never blocks, and may be called from any thread. What is sent to a peer that is gone is dropped."""
        head = type(message).__name__.encode() + message.__pydantic_serializer__.to_json(message)
        payload = message.payload if isinstance(message, Bulk) else b""
        frame = _LENGTHS.pack(len(head), len(payload)) + head
        with self._lock:
            if self._broken:
                return
            if self._backlog > MAX_BACKLOG:
                raise BacklogError(f"{self.peer} has left {self._backlog} bytes unread")
            idle = not self._unsent
            self._backlog += len(frame)
            self._unsent.append((memoryview(frame), True))
            if payload:
                self._unsent.append((memoryview(payload), False))
            if idle and not self._write():
                self._trio.run_sync_soon(lambda: self._wake.set())

    def _write(self) -> bool:
        """Writes what the socket takes, and tells whether that was all."""
        while self._unsent:
            data, counted = self._unsent[0]
            try:
                sent = self._socket.send(data)
            except BlockingIOError:
                return False
            except OSError:
                self._broken = True
                self._unsent.clear()
                break
            if counted:
                self._backlog -= sent
            if sent < len(data):
                self._unsent[0] = data[sent:], counted
                return False
            self._unsent.popleft()
        return True

    async def _write_behind(self) -> None:
        while True:
            await self._wake.wait()
            self._wake = trio.Event()
            done = False
            while not done:
                await trio.lowlevel.wait_writable(self._socket)
                with self._lock:
                    done = self._write()

    def hang_up(self) -> None:
        """Ends the iteration at both ends, after what has already arrived."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _close(self) -> None:
        with self._lock:
            self._broken = True
            self._unsent.clear()
            self._socket.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> In:
        await trio.lowlevel.checkpoint_if_cancelled()
        head_size, payload_size = _LENGTHS.unpack(await self._read(_LENGTHS.size))
        head = await self._read(head_size)
        body = head.index(b"{")
        message = self._kinds[head[:body]].model_validate_json(head[body:])
        if not payload_size:
            return message
        return message.model_copy(update={"payload": await self._read_payload(payload_size)})

    async def _read(self, size: int) -> bytes:
        while len(self._received) < size:
            self._received += self._scratch[: await self._receive_into(self._scratch)]
        data = bytes(self._received[:size])
        del self._received[:size]
        return data

    async def _read_payload(self, size: int) -> memoryview:
        """Receives straight into pages of its own: one copy, and the system has them back once they are freed."""
        payload = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        filled = min(size, len(self._received))
        payload[:filled] = await self._read(filled)
        while filled < size:
            filled += await self._receive_into(payload[filled:])
        return payload

    async def _receive_into(self, buffer: memoryview) -> int:
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            try:
                received = self._socket.recv_into(buffer)
            except BlockingIOError:
                continue
            except OSError:
                received = 0
            if not received:
                raise StopAsyncIteration
            return received


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        # macOS gives 8 KiB, which would cut every bulk message into thousands of writes.
        for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            end.setsockopt(socket.SOL_SOCKET, buffer, _SOCKET_BUFFER)
    return pair


@asynccontextmanager
async def open_link(connection: socket.socket, peer: ActorName, end: End[Out, In]) -> AsyncIterator[Link[Out, In]]:
    """Takes over a connected socket, and closes it on the way out."""
    link: Link[Out, In] = Link(connection, peer, end.receives)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(link._write_behind)
            yield link
            nursery.cancel_scope.cancel()
    finally:
        link._close()
