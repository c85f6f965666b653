"""A request from its arrival on. Until it is accepted, it reads as a reply that has nothing to say yet."""

import trio

from lungfish.front.reply import Reply, Update, Usage


class Ticket:
    def __init__(self, id: str, model: str) -> None:
        self.id = id
        self.model = model
        self._verdict: Reply | Exception | None = None
        self._settled = trio.Event()

    @property
    def usage(self) -> Usage:
        return self._verdict.usage if isinstance(self._verdict, Reply) else Usage(0, 0, 0, 0)

    @property
    def opens_with_thought(self) -> bool:
        return isinstance(self._verdict, Reply) and self._verdict.opens_with_thought

    def settle(self, verdict: Reply | Exception) -> None:
        self._verdict = verdict
        self._settled.set()

    async def accepted(self) -> None:
        """Raises what kept it from being accepted."""
        await self._settled.wait()
        if isinstance(self._verdict, Exception):
            raise self._verdict

    async def wait(self) -> None:
        """Returns once `take` has something to give, or to raise."""
        await self._settled.wait()
        if isinstance(self._verdict, Reply):
            await self._verdict.wait()

    def take(self) -> list[Update]:
        if isinstance(self._verdict, Exception):
            raise self._verdict
        return self._verdict.take() if self._verdict else []
