"""A request in the front, from its arrival to its last event."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, get_args

import structlog
import trio

from lungfish import tokens
from lungfish.chat.events import CallEnded, Ended, EndReason, Event, Thought
from lungfish.chat.reader import ReplyReader
from lungfish.chat.vocabulary import Vocabulary
from lungfish.front.waiters import Waiters
from lungfish.messages.admission import Admitted
from lungfish.messages.conversation import Prompt
from lungfish.messages.job import Logprobs, Sampling
from lungfish.messages.refusal import Broken, OverBudget, Refusal, TooLong, WeightsChanged
from lungfish.messages.retries import Retries
from lungfish.messages.scheduler import (
    Accepted,
    Cancel,
    Failed,
    FromFront,
    Generated,
    Interrupted,
    News,
    Pause,
    Prefilled,
    Resubmit,
    Submit,
)
from lungfish.metrics import ReplyMeter
from lungfish.settings import SamplingWishes

log = structlog.get_logger()

MAX_UNREAD = 256  # A client this many tokens behind is paused until it has caught up.
_MAX_TAKEN = 64  # Tokens parsed at once, so that a client that catches up does not hold up the event loop.


@dataclass(frozen=True)
class GenerationRequest:
    """What a client asks for, in any dialect."""

    model: str | None
    prompt: Prompt
    max_tokens: int | None = None
    sampling: SamplingWishes = field(default_factory=SamplingWishes)
    seed: int | None = None
    logprobs: int | None = None
    stop_strings: tuple[str, ...] = ()
    least_room: int = 1  # A prompt that leaves the reply fewer tokens is too long.
    keep_alive: float | None = None  # Seconds for which its model stays loaded afterwards, while idle.
    echo: bool = False  # The answer repeats the prompt, with its scores if there are `logprobs`.
    repeats: bool = False  # It is a later choice, so the first has scored the prompt.

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None and not self.repeats


@dataclass(frozen=True)
class Stopping:
    """The server is shutting down."""

    kind: Literal["stopping"] = "stopping"


class RefusedError(Exception):
    """Turns a request away, or ends its reply early."""

    def __init__(self, refusal: Refusal | Stopping) -> None:
        super().__init__(refusal.kind)
        self.refusal = refusal


@dataclass(frozen=True)
class Progress:
    computed: int  # Tokens of the prompt.


@dataclass(frozen=True)
class Score:
    token: bytes
    logprob: float
    top: tuple["Score", ...] = ()


Update = Event | Progress | Score


@dataclass(frozen=True)
class TokenUsage:
    prompt: int = 0  # With the cached ones.
    cached: int = 0
    reply: int = 0  # With the thought and the stop token.
    thought: int = 0


@dataclass(frozen=True)
class Timing:
    """In seconds. Together they are the time since the request arrived."""

    waiting: float  # For its model, for admission and in the queue.
    prefill: float
    decode: float


class Stream:
    """Holds the job and every token that has come, so that any scheduler can go on from them.

    The scheduler's messages go in through `receive`, and the client's updates come out through `take`.
    """

    def __init__(
        self,
        id: str,
        model: str,
        arrival: int,
        meter: ReplyMeter,
        send: Callable[[FromFront], None],
        group: Waiters | None = None,
    ) -> None:
        """One of several choices also wakes those who wait for its `group`."""
        self.id = id
        self.model = model
        self.arrival = arrival  # Its place in the queue.
        self.created = int(time.time())
        self.room: int | None = None  # What memory was left beside the weights, if its images did not fit in that.
        self._meter = meter
        self._send = send
        self._log = log.bind(request=id, model=model)
        self._waiters = Waiters(group)
        # The scheduler's side.
        self._scheduled = False
        self._accepted = False
        self._follows = False
        self._outdated = False
        self._left = trio.Event()  # Set when its job no longer needs the scheduler.
        self._paused = False
        self._retries = Retries()
        self._cached: int | None = None  # None until it first runs.
        self._waited = 0.0  # Seconds until then.
        self._computed = 0
        self._prompt_logprobs: list[Logprobs] = []
        self._reply: list[int] = []
        self._error: Exception | None = None
        # The client's side.
        self._unread: deque[tuple[int, Logprobs | None]] = deque()
        self._reported: int | None = None  # The last `Progress` that was taken.
        self._thought_tokens = 0
        self._last_event_at = 0  # How many tokens had been read when one last gave an event.
        self._stopping = False
        self._outcome: str | None = None  # Why it ended, as its client was told.

    @property
    def scheduled(self) -> bool:
        """Whether it still needs the scheduler."""
        return self._scheduled

    @property
    def ready(self) -> bool:
        """Whether `take` has something to give, or to raise."""
        return bool(self._unread or self._progressed or self._error or self._stopping)

    @property
    def ended(self) -> bool:
        """Whether its `Ended` has been taken."""
        return self._outcome in get_args(EndReason)

    @property
    def opens_with_thought(self) -> bool:
        return self._accepted and self._format.opens_with_thought

    @property
    def sampling(self) -> Sampling | None:
        return self._job.sampling if self._accepted else None

    @property
    def usage(self) -> TokenUsage:
        if not self._accepted:
            return TokenUsage()
        return TokenUsage(self._prompt_tokens, self._cached or 0, self._tokens_read, self._thought_tokens)

    @property
    def timing(self) -> Timing:
        now = self._meter.elapsed()
        first_token = self._meter.first_token or now
        return Timing(self._waited, first_token - self._waited, now - first_token)

    def spelled_prompt(self) -> list[bytes]:
        return [self._vocabulary.token_bytes(token) for token in tokens.unpack(self._job.prompt)]

    def prompt_scores(self) -> list[Score]:
        """For each token of the prompt but the first. They are all there once the reply has begun."""
        return list(map(self._score, tokens.unpack(self._job.prompt)[1:], self._prompt_logprobs))

    def start(
        self, request: GenerationRequest, admitted: Admitted, vocabulary: Vocabulary, follows: bool = False
    ) -> None:
        """Takes the job that admission made. Until then, the stream has nothing to give and can only end.

        It `follows` a choice of the same request, which the queue's bound has let in.
        """
        self._request, self._follows, self._outdated, self._left = request, follows, False, trio.Event()
        self._job, self._format, self._vocabulary = admitted.job, admitted.reply_format, vocabulary
        self._prompt_tokens = prompt = tokens.count(self._job.prompt)
        if self._job.max_tokens < request.least_room:
            raise RefusedError(TooLong(tokens=prompt + request.least_room, context=prompt + self._job.max_tokens))
        self._reader = ReplyReader(vocabulary, self._job, self._format, request.stop_strings)

    def submit(self) -> None:
        """Tells a scheduler, the first or a later one, all that it needs to go on."""
        self._scheduled = True
        if self._accepted:
            reply, scored = tokens.pack(self._reply), len(self._prompt_logprobs)
            self._send(Resubmit(job=self._job, arrival=self.arrival, reply=reply, retries=self._retries, scored=scored))
        else:
            self._send(Submit(job=self._job, arrival=self.arrival, follows=self._follows))
        if self._paused:
            self._send(Pause(id=self.id, paused=True))

    def receive(self, message: News) -> None:
        if not self._scheduled:
            return
        match message:
            case Accepted() if not self._accepted:
                self._accepted = True
                self._log.debug("accepted", prompt_tokens=self._prompt_tokens, max_tokens=self._job.max_tokens)
            case Prefilled(cached=cached, computed=computed, logprobs=logprobs):
                self._prompt_logprobs += logprobs
                # A resume finds the request's own work in the cache, which does not count as a hit.
                if self._cached is None:
                    self._cached, self._waited = min(cached, self._prompt_tokens), self._meter.elapsed()
                self._computed = max(self._computed, min(computed, self._prompt_tokens))
                self._retries = self._retries.reached(computed)
            case Generated():
                self._append(message)
            case Interrupted(retries=retries):
                self._retries = retries
            case Failed(refusal=WeightsChanged()) if not self._reply:
                self._outdate()
            case Failed(refusal=OverBudget(available=room)) if (
                self._job.images and not self._reply and self.room is None
            ):
                self.room = room
                self._outdate()
            case Failed(refusal=refusal):
                self._leave()
                self.fail(RefusedError(refusal))
        self._waiters.wake()

    async def accepted(self) -> None:
        """Returns once the scheduler has accepted the request, or raises what kept it from that."""
        await self._waiters.until(lambda: self._accepted or self._error or self._stopping)
        if not self._accepted:
            self._raise_if_failed()

    async def replying(self) -> None:
        """Returns once it has a token."""
        await self._waiters.until(lambda: self._reply)

    async def outdated(self) -> bool:
        """Waits for its job's end. True if that has no token, and its weights or its `room` are gone."""
        await self._left.wait()
        return self._outdated

    async def wait(self) -> None:
        await self._waiters.until(lambda: self.ready)

    def take(self) -> list[Update]:
        """What has happened since the last call. An `Ended` is the last of all."""
        self._raise_if_failed()
        updates: list[Update] = []
        if self._progressed:
            self._reported = self._computed
            updates.append(Progress(self._computed))
        for _ in range(min(len(self._unread), _MAX_TAKEN)):
            updates += self._read_token()
            if self._outcome:
                self._cancel()  # After a stop string, the scheduler would go on.
                break
        self._pause_or_resume()
        return updates

    def fail(self, error: Exception) -> None:
        """Ends it with an error, which follows the tokens that have come."""
        self._error = error
        self._cancel()
        self._waiters.wake()

    def stop(self) -> None:
        """Ends it at once with `Stopping`, unless all its tokens have come."""
        self._stopping = True
        self._waiters.wake()

    def close(self) -> None:
        """The answer has been sent, or the client has left."""
        self._cancel()
        if self._accepted:
            first_token = self._meter.first_token
            self._log.info(
                "replied",
                reason=self._outcome or "client_left",
                prompt_tokens=self._prompt_tokens,
                cached_tokens=self._cached or 0,
                reply_tokens=self._tokens_read,
                first_token_seconds=None if first_token is None else round(first_token, 3),
                seconds=round(self._meter.elapsed(), 3),
            )

    @property
    def _complete(self) -> bool:
        return bool(self._reply) and self._job.ends_at(len(self._reply), self._reply[-1])

    @property
    def _progressed(self) -> bool:
        return self._cached is not None and self._computed != self._reported

    @property
    def _tokens_read(self) -> int:
        return len(self._reply) - len(self._unread) if self._request.max_tokens != 0 else 0

    def _leave(self) -> None:
        self._scheduled = False
        self._left.set()

    def _outdate(self) -> None:
        self._outdated, self._retries, self._cached, self._computed = True, Retries(), None, 0
        self._prompt_logprobs = []
        self._leave()

    def _append(self, message: Generated) -> None:
        """Takes only the tokens that are new, since a resumed sequence may repeat some."""
        known = len(self._reply)
        if message.position > known:
            lost = f"Tokens {known} to {message.position - 1} of the reply were lost inside the server."
            self.fail(RefusedError(Broken(message=f"{lost} Please report this, with the server's log.")))
            return
        self._computed = self._prompt_tokens  # The step that ends the prompt reports only its token.
        for index, token in enumerate(tokens.unpack(message.tokens)):
            if message.position + index >= known and not self._complete:
                self._reply.append(token)
                self._unread.append((token, message.logprobs[index] if message.logprobs else None))
        self._retries = self._retries.reached(self._prompt_tokens + len(self._reply) - 1)
        self._meter.tokens(len(self._reply) - known)
        if self._complete:
            self._leave()
        self._pause_or_resume()

    def _read_token(self) -> list[Update]:
        token, logprobs = self._unread.popleft()
        if self._request.max_tokens == 0:
            self._outcome = "length"
            return [Ended("length")]
        events = self._reader.feed(token)
        for event in events:
            match event:
                case Thought():
                    # Tokens that gave no event, such as a tag, count towards the event that follows them.
                    self._thought_tokens += self._tokens_read - self._last_event_at
                case CallEnded(complete=complete, mended=slips):
                    self._meter.call_ended(complete, bool(slips))
                    if slips:
                        self._log.info("mended a tool call", slips=", ".join(slips))
                    elif not complete:
                        self._log.warning("a tool call is malformed or cut off")
                case Ended(reason=reason):
                    self._outcome = reason
            self._last_event_at = self._tokens_read
        # Evaluation harnesses ask for one token after an echo, and cut off the last score whatever it is.
        if logprobs is None or (token in self._job.stop_tokens and not self._request.echo):
            return [*events]
        return [self._score(token, logprobs), *events]

    def _score(self, token: int, logprobs: Logprobs) -> Score:
        spell = self._vocabulary.token_bytes
        top = tuple(Score(spell(other), logprob) for other, logprob in logprobs.top)
        return Score(spell(token), logprobs.chosen, top)

    def _raise_if_failed(self) -> None:
        if self._error and not self._unread:
            error = self._error
        elif self._stopping and not self._complete:
            error = RefusedError(Stopping())
        else:
            return
        if isinstance(error, RefusedError):
            self._outcome = error.refusal.kind
        raise error

    def _pause_or_resume(self) -> None:
        behind = len(self._unread) >= (1 if self._paused else MAX_UNREAD)
        if self._scheduled and behind != self._paused:
            self._paused = behind
            self._send(Pause(id=self.id, paused=behind))

    def _cancel(self) -> None:
        if self._scheduled:
            self._leave()
            self._send(Cancel(id=self.id))
