"""An accepted request, as a stream of events that ends exactly where the reply does."""

from dataclasses import dataclass

from lungfish.chat.events import Ended, Event, Thought
from lungfish.chat.reader import ReplyReader
from lungfish.chat.vocabulary import Vocabulary
from lungfish.front.live import Live
from lungfish.front.request import RefusedError, Stopping
from lungfish.front.scheduler import SchedulerClient
from lungfish.front.signal import Signal
from lungfish.messages.job import Logprobs

_BATCH = 64  # Tokens read at once, so that a client that catches up does not hold up the loop.


@dataclass(frozen=True)
class Progress:
    """Through the prompt, in tokens."""

    computed: int


@dataclass(frozen=True)
class Score:
    token: bytes
    logprob: float
    top: tuple["Score", ...] = ()


Update = Event | Progress | Score


@dataclass(frozen=True)
class Usage:
    prompt: int  # With the cached ones.
    cached: int
    reply: int  # With the thought and the stop token.
    thought: int


class Reply:
    def __init__(
        self,
        live: Live,
        changed: Signal,
        scheduler: SchedulerClient,
        vocabulary: Vocabulary,
        reader: ReplyReader,
        opens_with_thought: bool,
    ) -> None:
        self.opens_with_thought = opens_with_thought
        self.outcome: str | None = None  # Why it ended.
        self._live = live
        self._changed = changed
        self._scheduler = scheduler
        self._vocabulary = vocabulary
        self._reader = reader
        self._stopping = False
        self._reported: int | None = None  # The last progress that was given out.
        self._read = 0
        self._thought = 0
        self._silent = 0  # Tokens read since the last event.

    @property
    def usage(self) -> Usage:
        return Usage(self._live.prompt_tokens, self._live.cached or 0, self._read, self._thought)

    async def wait(self) -> None:
        """Returns once `take` has something to give, or to raise."""
        live = self._live
        await self._changed.until(lambda: live.unread or live.refusal or self._stopping or self._progressed)

    def take(self) -> list[Update]:
        """What has happened since the last call. An `Ended` is the last of all."""
        live = self._live
        if not live.unread and live.refusal:
            self.outcome = live.refusal.kind
            raise RefusedError(live.refusal)
        if self._stopping and not live.complete:
            self.outcome = "stopping"
            raise RefusedError(Stopping())
        updates: list[Update] = []
        if self._progressed:
            self._reported = live.computed
            updates.append(Progress(live.computed))
        for _ in range(min(len(live.unread), _BATCH)):
            updates += self._feed(*live.unread.popleft())
            if self.outcome:
                self._scheduler.cancel(live)
                break
        self._scheduler.pace(live)
        return updates

    def stop(self) -> None:
        self._stopping = True
        self._changed.notify()

    @property
    def _progressed(self) -> bool:
        return self._live.cached is not None and self._live.computed != self._reported

    def _feed(self, token: int, logprobs: Logprobs | None) -> list[Update]:
        self._read += 1
        self._silent += 1
        events = self._reader.feed(token)
        for event in events:
            match event:
                case Thought():
                    self._thought += self._silent
                case Ended(reason=reason):
                    self.outcome = reason
            self._silent = 0
        if logprobs is None or token in self._live.job.stop_tokens:
            return [*events]
        spell = self._vocabulary.token_bytes
        top = tuple(Score(spell(other), logprob) for other, logprob in logprobs.top)
        return [Score(spell(token), logprobs.chosen, top), *events]
