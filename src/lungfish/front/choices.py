"""A request for several replies: `n` for each of its prompts. Each is a stream with a job of its own."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import trio

from lungfish import tokens
from lungfish.front.stream import GenerationRequest, RefusedError, Stream, TokenUsage
from lungfish.front.waiters import Waiters
from lungfish.messages.admission import Admitted
from lungfish.messages.refusal import Invalid, TooLong

MAX_ECHOED = 2**19  # Tokens and their alternatives. The front holds them all, and writes each prompt's at once.

Generate = Callable[[Stream, GenerationRequest, Admitted, bool], Awaitable[None]]


class Choices:
    """The streams are in the order of the answer. The first of each prompt computes it, and scores it, for the rest."""

    def __init__(self, id: str, streams: list[Stream], n: int, waiters: Waiters) -> None:
        self.id = id
        self.streams = streams
        self._n = n
        self._waiters = waiters
        self._unended = {0: streams[0]}  # Of those that have begun. The first also carries the request's refusal.

    @property
    def usage(self) -> TokenUsage:
        """Each prompt counts once."""
        each = [stream.usage for stream in self.streams]
        return TokenUsage(
            prompt=sum(usage.prompt for usage in each[:: self._n]),
            cached=sum(usage.cached for usage in each[:: self._n]),
            reply=sum(usage.reply for usage in each),
            thought=sum(usage.thought for usage in each),
        )

    def first_of(self, index: int) -> Stream:
        """The first choice for the same prompt."""
        return self.streams[index - index % self._n]

    async def run(
        self, requests: Sequence[GenerationRequest], admitted: Sequence[Admitted], at_once: int, generate: Generate
    ) -> None:
        places = trio.Semaphore(at_once)

        async def choose(index: int) -> None:
            stream, prompt, nth = self.streams[index], *divmod(index, self._n)
            if nth:
                await self.first_of(index).replying()  # By then the prompt's state is in the cache.
            self._unended[index] = stream
            await generate(stream, *_nth(requests[prompt], admitted[prompt], stream.id, nth), index > 0)
            places.release()

        async with trio.open_nursery() as nursery:
            for index in range(len(self.streams)):
                await places.acquire()
                nursery.start_soon(choose, index)
                try:
                    await self.accepted()  # The others skip the queue's bound.
                except Exception:  # The client gets it from the first stream.
                    return

    async def accepted(self) -> None:
        await self.streams[0].accepted()

    async def wait(self) -> None:
        await self._waiters.until(self.ready)

    def ready(self) -> list[int]:
        """The choices that have something to give, or to raise."""
        self._unended = {index: stream for index, stream in self._unended.items() if not stream.ended}
        return [index for index, stream in self._unended.items() if stream.ready]


def _nth(request: GenerationRequest, admitted: Admitted, id: str, nth: int) -> tuple[GenerationRequest, Admitted]:
    """A prompt's choices have consecutive seeds."""
    job = admitted.job
    request = replace(request, seed=(job.sampling.seed + nth) % 2**64, repeats=nth > 0)
    sampling = job.sampling.model_copy(update={"seed": request.seed})
    job = job.model_copy(update={"id": id, "sampling": sampling, "scores_prompt": request.scores_prompt})
    return request, admitted.model_copy(update={"job": job})


def check_echo(request: GenerationRequest, admitted: Sequence[Admitted], n: int) -> None:
    """A plain echo of each prompt once is no larger than the request, so it has no limit."""
    if not (request.scores_prompt or (request.echo and n > 1)):
        return
    size = n * (1 + (request.logprobs or 0)) * sum(tokens.count(each.job.prompt) for each in admitted)
    if size > MAX_ECHOED:
        message = (
            f"would repeat {size} tokens and alternatives, and the limit is {MAX_ECHOED}. "
            "Lower `logprobs` or `n`, or send fewer or shorter prompts."
        )
        raise RefusedError(Invalid(field="echo", message=message))


@contextmanager
def of_prompt(index: int | None) -> Iterator[None]:
    """Has a refusal name one of several prompts."""
    try:
        yield
    except RefusedError as error:
        match error.refusal:
            case Invalid(field="prompt") as refusal if index is not None:
                raise RefusedError(refusal.model_copy(update={"field": f"prompt.{index}"})) from None
            case TooLong() as refusal:
                raise RefusedError(refusal.model_copy(update={"index": index})) from None
        raise
