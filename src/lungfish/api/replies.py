"""Drives a writer from a reply, to one answer or to a stream that is never silent for long."""

from collections.abc import AsyncGenerator, Callable

import trio

from lungfish.api.errors import ApiError
from lungfish.api.writer import Writer, dumps
from lungfish.front.stream import Progress, RefusedError, Stream
from lungfish.messages.refusal import TooLong

KEEP_ALIVE = 5.0
# Clients give up after 300 s of silence. Until this long, the headers may wait, so that an error has its status.
STATUS_PATIENCE = 240.0
# The first frame holds the usage, which is exact only once the request runs. It waits this long for that.
_START_PATIENCE = 0.5

Explain = Callable[[Exception], ApiError]


async def whole(ticket: Stream, writer: Writer, explain: Explain) -> str | AsyncGenerator[str]:
    """The answer's JSON; if it is very long in coming, after a trickle of blanks."""

    async def padded() -> AsyncGenerator[str]:
        try:
            while not await _finish(ticket, writer, KEEP_ALIVE):
                yield " "
        except RefusedError as error:
            # The status has been sent. Only a broken connection can still tell that this is no answer.
            raise explain(error) from None
        yield dumps(writer.whole())

    return dumps(writer.whole()) if await _finish(ticket, writer, STATUS_PATIENCE) else padded()


async def _finish(ticket: Stream, writer: Writer, seconds: float) -> bool:
    with trio.move_on_after(seconds):
        while writer.transcript.ended is None:
            await ticket.wait()
            for _ in writer.feed(ticket.take()):
                pass
    return writer.transcript.ended is not None


async def stream(ticket: Stream, writer: Writer, explain: Explain) -> AsyncGenerator[str]:
    """The answer's frames, once the request is accepted or has waited long for that, as for its model to load."""
    try:
        with trio.move_on_after(STATUS_PATIENCE):
            await ticket.accepted()
    except RefusedError as error:
        if not (writer.streams_overflow and isinstance(error.refusal, TooLong)):
            raise
    return _frames(ticket, writer, explain)


async def _frames(ticket: Stream, writer: Writer, explain: Explain) -> AsyncGenerator[str]:
    with trio.move_on_after(_START_PATIENCE):
        await ticket.wait()
    yield writer.encode(writer.start())
    wrote = grew = trio.current_time()
    try:
        while writer.transcript.ended is None:
            with trio.move_on_at(wrote + KEEP_ALIVE):
                await ticket.wait()
            now = trio.current_time()
            updates = ticket.take()
            if not all(isinstance(update, Progress) for update in updates):
                grew = now
            text = writer.encode(writer.feed(updates))
            # Progress is no sign of life to a client that does not know of it.
            if now >= wrote + KEEP_ALIVE and writer.transcript.ended is None:
                text += writer.encode(writer.keep_alive(now - grew))
                wrote = now
            elif text and grew == now:
                wrote = now
            if text:
                yield text
    except Exception as error:
        yield writer.encode(writer.failure(explain(error)))
    yield writer.last_line
