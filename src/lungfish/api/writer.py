"""What each dialect provides in order to answer. A writer is pure: it turns a reply's updates into frames."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, Protocol

from lungfish.api.errors import ApiError, Json
from lungfish.api.transcript import Change, Transcript
from lungfish.front.stream import Progress, Score, TokenUsage, Update

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.

# In ASCII, since some clients also split lines at U+2028 and its kin.
dumps = json.JSONEncoder(separators=(",", ":"), ensure_ascii=True).encode


class Source(Protocol):
    """What a writer knows of the reply besides its updates."""

    id: str
    model: str

    @property
    def opens_with_thought(self) -> bool: ...

    @property
    def usage(self) -> TokenUsage: ...


class Writer(ABC):
    named_events: ClassVar[bool] = True  # Each frame's `type` is also its event's name.
    last_line: ClassVar[str] = ""
    streams_overflow: ClassVar[bool] = False  # A prompt that is too long goes to `failure`, and is no HTTP error.

    def __init__(self, source: Source, created: int, progress: bool) -> None:
        self.source = source
        self.created = created
        self.transcript = Transcript()
        self.scores: list[Score] = []
        self._progress = progress
        self._scores_sent = 0

    def feed(self, updates: Iterable[Update]) -> Iterator[Json]:
        for update in updates:
            match update:
                case Score():
                    self.scores.append(update)
                case Progress(computed=computed):
                    if self._progress:
                        usage = self.source.usage
                        progress = {"total": usage.prompt, "cache": usage.cached, "processed": computed}
                        yield self.nothing() | {"prompt_progress": progress}
                case _:
                    for change in self.transcript.add(update):
                        yield from self.change(change)

    def encode(self, frames: Iterable[Json]) -> str:
        """As server-sent events."""
        return "".join(
            (f"event: {frame['type']}\n" if self.named_events else "") + f"data: {dumps(frame)}\n\n" for frame in frames
        )

    def new_scores(self) -> list[Score]:
        scores = self.scores[self._scores_sent :]
        self._scores_sent = len(self.scores)
        return scores

    def keep_alive(self, silence: float) -> Iterator[Json]:
        """`silence` is the seconds since the reply last grew."""
        yield self.nothing()

    @abstractmethod
    def start(self) -> Iterator[Json]: ...

    @abstractmethod
    def change(self, change: Change) -> Iterator[Json]: ...

    @abstractmethod
    def nothing(self) -> Json:
        """A frame that adds nothing to the reply."""

    @abstractmethod
    def failure(self, error: ApiError) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self) -> Json:
        """The answer to a request that is not streamed, once the reply has ended."""


def token_text(score: Score) -> str:
    return score.token.decode(errors="replace")


def logprob(score: Score) -> float:
    return score.logprob if score.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def scored_tokens(scores: Iterable[Score]) -> list[Json]:
    def entry(score: Score) -> Json:
        return {"token": token_text(score), "logprob": logprob(score), "bytes": list(score.token)}

    return [entry(score) | {"top_logprobs": [entry(other) for other in score.top]} for score in scores]
