"""Drives a writer from a reply, to one answer or to a stream that is never silent for long."""

from collections.abc import AsyncGenerator, Callable

import trio

from lungfish.api.errors import ApiError, Json
from lungfish.api.writer import Writer
from lungfish.front.reply import Progress, Reply

KEEP_ALIVE = 5.0
# The first frame holds the usage, which is exact only once the request runs. It waits this long for that.
_START_PATIENCE = 0.5


async def whole(reply: Reply, writer: Writer) -> Json:
    while writer.transcript.ended is None:
        await reply.wait()
        for _ in writer.feed(reply.take()):
            pass
        await trio.lowlevel.checkpoint()
    return writer.whole()


async def stream(reply: Reply, writer: Writer, explain: Callable[[Exception], ApiError]) -> AsyncGenerator[str]:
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
