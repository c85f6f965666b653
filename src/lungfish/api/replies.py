"""Drives a writer from a reply, to one answer or to a stream that is never silent for long."""

from collections.abc import AsyncGenerator, Callable

import trio

from lungfish.api.errors import ApiError
from lungfish.api.writer import Writer, dumps
from lungfish.front.reply import Progress, Reply
from lungfish.front.request import RefusedError

KEEP_ALIVE = 5.0
# Clients give up after 300 s of silence. Until this long, an answer that is not streamed keeps its choice of status.
WHOLE_PATIENCE = 240.0
# The first frame holds the usage, which is exact only once the request runs. It waits this long for that.
_START_PATIENCE = 0.5

Explain = Callable[[Exception], ApiError]


async def whole(reply: Reply, writer: Writer, explain: Explain) -> str | AsyncGenerator[str]:
    """The answer's JSON; if it is very long in coming, after a trickle of blanks."""

    async def padded() -> AsyncGenerator[str]:
        try:
            while not await _finish(reply, writer, KEEP_ALIVE):
                yield " "
        except RefusedError as error:
            # The status has been sent. Only a broken connection can still tell that this is no answer.
            raise explain(error) from None
        yield dumps(writer.whole())

    return dumps(writer.whole()) if await _finish(reply, writer, WHOLE_PATIENCE) else padded()


async def _finish(reply: Reply, writer: Writer, seconds: float) -> bool:
    with trio.move_on_after(seconds):
        while writer.transcript.ended is None:
            await reply.wait()
            for _ in writer.feed(reply.take()):
                pass
    return writer.transcript.ended is not None


async def stream(reply: Reply, writer: Writer, explain: Explain) -> AsyncGenerator[str]:
    with trio.move_on_after(_START_PATIENCE):
        await reply.wait()
    yield writer.encode(writer.start())
    wrote = grew = trio.current_time()
    try:
        while writer.transcript.ended is None:
            with trio.move_on_at(wrote + KEEP_ALIVE):
                await reply.wait()
            now = trio.current_time()
            updates = reply.take()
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
        yield writer.encode([writer.failure(explain(error))])
    yield writer.last_line
