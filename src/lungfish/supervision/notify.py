"""systemd's notification protocol. Under any other manager it does nothing."""

import os
import socket
import time
from contextlib import suppress

import trio


class Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, since only the supervisor may speak for the unit.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        watchdog = os.environ.pop("WATCHDOG_USEC", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog_seconds = int(watchdog) / 1e6 if watchdog.isdecimal() else 0.0

    def send(self, state: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
                connection.setblocking(False)
                connection.sendto(state.encode(), self._address)

    def reloading(self) -> None:
        self.send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def feed_watchdog(self) -> None:
        if self._watchdog_seconds:
            self.send("WATCHDOG=1")

    async def keep_feeding_watchdog(self) -> None:
        while self._watchdog_seconds:
            self.feed_watchdog()
            await trio.sleep(self._watchdog_seconds / 3)
