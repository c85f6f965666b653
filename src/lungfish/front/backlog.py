"""Lets in the requests that waited through a restart no faster than the queue takes them, so none is refused."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from lungfish.front.waiters import Waiters

_READING_SECONDS = 1.0  # A request this soon after the first is taken to have waited through the restart too.


class Backlog:
    def __init__(self) -> None:
        self._until = -math.inf
        self._waiting = 0
        self._let_in = 0  # And not yet finished.
        self._finished = Waiters()

    def open(self) -> None:
        self._until = math.inf  # The time runs from the first request, which a new front may be slow to read.

    @asynccontextmanager
    async def turn(self, places: int) -> AsyncIterator[None]:
        """`places` counts the slots and the queue. Once the backlog is gone, nobody waits here."""
        self._until = min(self._until, trio.current_time() + _READING_SECONDS)
        if not self._waiting and trio.current_time() > self._until:
            yield
            return
        self._waiting += 1
        try:
            await self._finished.until(lambda: self._let_in < places)
        finally:
            self._waiting -= 1
        self._let_in += 1
        try:
            yield
        finally:
            self._let_in -= 1
            self._finished.wake()
