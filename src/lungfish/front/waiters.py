"""Waiting for state that synchronous code changes."""

from collections.abc import Callable

import trio


class Waiters:
    def __init__(self, also: "Waiters | None" = None) -> None:
        self._also = also  # Those who wait for this or any of its like.
        self._lot = trio.lowlevel.ParkingLot()

    def wake(self) -> None:
        self._lot.unpark_all()
        if self._also:
            self._also.wake()

    async def until(self, condition: Callable[[], object]) -> None:
        await trio.lowlevel.checkpoint()
        while not condition():
            await self._lot.park()
