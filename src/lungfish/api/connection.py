"""A client's connection, as Hypercorn sees it.

Hypercorn shields its writes from cancellation and gives them no deadline, so a client that stops reading would keep
its request for ever. It also holds a closed connection's descriptor until the idle timeout. This stream mends both.
"""

from contextlib import suppress

import trio

STALL_TIMEOUT = 30.0  # A client that takes no bytes for this long is dropped.
_PIECE = 1 << 14
_LINGER = 2.0


class Connection:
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
        for start in range(0, len(data), _PIECE):
            if self.scope.cancel_called:
                return
            try:
                with trio.fail_after(STALL_TIMEOUT):
                    await self._stream.send_all(data[start : start + _PIECE])
            except (trio.TooSlowError, trio.BrokenResourceError):
                self.scope.cancel()

    async def send_eof(self) -> None:
        self.scope.cancel()

    async def aclose(self) -> None:
        self.scope.cancel()

    async def linger(self) -> None:
        """Closing on unread bytes would reset the connection, and lose the refusal of a body that is still coming."""
        with trio.move_on_after(_LINGER), suppress(trio.BrokenResourceError):
            await self._stream.send_eof()
            while await self._stream.receive_some():
                pass
