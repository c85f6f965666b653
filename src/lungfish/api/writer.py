"""From a `Stream` to its answer, whole or as frames that are never silent for long."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Protocol

import trio

from lungfish.api.errors import ApiError
from lungfish.chat.events import CallArguments, CallEnded, CallStarted, Ended, Event, Text, Thought
from lungfish.front.choices import Choices
from lungfish.front.stream import Progress, RefusedError, Score, Stream, Update
from lungfish.message import Json
from lungfish.messages.refusal import TooLong

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.

# In ASCII, since some clients also split lines at characters such as U+2028.
dumps = json.JSONEncoder(separators=(",", ":"), ensure_ascii=True).encode

KEEP_ALIVE = 5.0
# Clients give up after 300 s of silence. Until this long, the headers may wait, so that an error has its status.
STATUS_PATIENCE = 240.0
# The first frame holds the usage, which is exact only once the request runs. It waits this long for that.
_START_PATIENCE = 0.5

Explain = Callable[[Exception], ApiError]
PartKind = Literal["text", "thought", "call"]


@dataclass
class ReplyPart:
    kind: PartKind
    index: int
    name: str = ""  # Of a call's tool.
    complete: bool = True
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)

    def arguments(self) -> Json:
        """Of a complete call."""
        return dict(json.loads(self.text, parse_float=_finite))

    def as_text(self) -> str:
        """Where arguments must be an object, an incomplete call becomes text, since any object would look whole."""
        return f"[Incomplete call to {self.name}: {self.text}]" if self.kind == "call" else self.text


def _finite(number: str) -> float:
    """A model may write 1e999, which would be sent on as `Infinity`, and that is not JSON."""
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


@dataclass(frozen=True)
class PartOpened:
    part: ReplyPart


@dataclass(frozen=True)
class PartGrew:
    part: ReplyPart
    text: str


@dataclass(frozen=True)
class PartClosed:
    part: ReplyPart


Change = PartOpened | PartGrew | PartClosed | Ended


class Transcript:
    """A reply as a list of parts, of which at most the last is open. Every answer is written from it."""

    def __init__(self) -> None:
        self.parts: list[ReplyPart] = []
        self.current: ReplyPart | None = None
        self.ended: Ended | None = None
        self._held = ""

    def of_kind(self, kind: PartKind) -> list[ReplyPart]:
        return [part for part in self.parts if part.kind == kind]

    def text(self, kind: PartKind) -> str:
        return "".join(part.text for part in self.of_kind(kind))

    def add(self, event: Event) -> list[Change]:
        match event:
            case Text(text=text):
                return self._write("text", text)
            case Thought(text=text):
                return self._write("thought", text)
            case CallStarted(name=name):
                return self.open("call", name)
            case CallArguments(json=piece):
                return self._write_arguments(piece)
            case CallEnded(complete=complete):
                return self._end_call(complete)
            case Ended(reason=reason):
                if reason == "length" and self.current:
                    self.current.complete = False
                changes = self._close()
                self.ended = event
                return [*changes, event]

    def open(self, kind: PartKind, name: str = "") -> list[Change]:
        changes = self._close()
        self.current = ReplyPart(kind, len(self.parts), name, complete=kind != "call")
        self.parts.append(self.current)
        return [*changes, PartOpened(self.current)]

    def _write(self, kind: PartKind, text: str) -> list[Change]:
        if not text:
            return []
        changes = [] if self.current and self.current.kind == kind else self.open(kind)
        return changes + self._grow(text)

    def _write_arguments(self, piece: str) -> list[Change]:
        """Holds back a brace that may be the last, so that only a complete call's arguments ever parse."""
        text = self._held + piece
        body = text.rstrip()
        cut = len(body) - 1 if body.endswith("}") else len(text)
        self._held = text[cut:]
        return self._grow(text[:cut])

    def _end_call(self, complete: bool) -> list[Change]:
        call = self.current
        assert call is not None
        held, self._held = self._held, ""
        call.complete = complete
        # A client would read no text at all as an empty object, even in a call that was cut off.
        changes = [] if call.pieces else self._grow("{")
        if complete and (held or call.pieces == ["{"]):
            changes += self._grow(held or "}")
        self.current = None
        return [*changes, PartClosed(call)]

    def _grow(self, text: str) -> list[Change]:
        assert self.current is not None
        if not text:
            return []
        self.current.pieces.append(text)
        return [PartGrew(self.current, text)]

    def _close(self) -> list[Change]:
        part = self.current
        if part is None:
            return []
        if part.kind == "call":
            return self._end_call(complete=False)
        self.current = None
        return [PartClosed(part)]


class Answer(Protocol):
    """What an answer is sent from: the `Writer` of one stream, or that of several choices."""

    content_type: ClassVar[str]
    streams_overflow: ClassVar[bool]
    last_line: ClassVar[str]

    @property
    def stream(self) -> Stream | Choices: ...

    @property
    def ended(self) -> bool: ...

    def start(self) -> Iterator[Json]: ...

    def advance(self) -> tuple[list[Json], bool]:
        """The frames for what has happened since the last call, and whether that was more than progress."""

    def keep_alive(self, silence: float) -> Iterator[Json]: ...

    def failure(self, error: ApiError) -> Iterator[Json]: ...

    def encode(self, frames: Iterable[Json]) -> str: ...

    def whole(self) -> Json: ...


@dataclass
class Writer(ABC):
    """What each dialect provides. It does no I/O: it turns a stream's updates into frames."""

    content_type: ClassVar[str] = "text/event-stream; charset=utf-8"  # Of a stream.
    named_events: ClassVar[bool] = True  # Each frame's `type` is also its event's name.
    last_line: ClassVar[str] = ""
    streams_overflow: ClassVar[bool] = False  # A prompt that is too long goes to `failure`, and is no HTTP error.

    stream: Stream
    sends_progress: bool

    def __post_init__(self) -> None:
        self.transcript = Transcript()
        self.scores: list[Score] = []
        self._scores_sent = 0

    @property
    def ended(self) -> bool:
        return self.transcript.ended is not None

    def advance(self) -> tuple[list[Json], bool]:
        updates = self.stream.take()
        return list(self.feed(updates)), not all(isinstance(update, Progress) for update in updates)

    def feed(self, updates: Iterable[Update]) -> Iterator[Json]:
        for update in updates:
            match update:
                case Score():
                    self.scores.append(update)
                case Progress(computed=computed):
                    if self.sends_progress:
                        usage = self.stream.usage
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


async def whole_answer(writer: Answer, explain: Explain) -> str | AsyncGenerator[str]:
    """The answer's JSON; if that takes very long, with spaces before it to keep the connection alive."""

    async def padded() -> AsyncGenerator[str]:
        try:
            while not await _finish(writer, KEEP_ALIVE):
                yield " "
        except RefusedError as error:
            # The status has been sent. Only breaking the connection can still tell the client that it failed.
            raise explain(error) from None
        yield dumps(writer.whole())

    return dumps(writer.whole()) if await _finish(writer, STATUS_PATIENCE) else padded()


async def _finish(writer: Answer, seconds: float) -> bool:
    with trio.move_on_after(seconds):
        while not writer.ended:
            await writer.stream.wait()
            writer.advance()
    return writer.ended


async def streamed_answer(writer: Answer, explain: Explain) -> AsyncGenerator[str]:
    """The answer's frames, once the request is accepted, or after a long wait such as for its model to load."""
    try:
        with trio.move_on_after(STATUS_PATIENCE):
            await writer.stream.accepted()
    except RefusedError as error:
        if not (writer.streams_overflow and isinstance(error.refusal, TooLong)):
            raise
    return _frames(writer, explain)


async def _frames(writer: Answer, explain: Explain) -> AsyncGenerator[str]:
    with trio.move_on_after(_START_PATIENCE):
        await writer.stream.wait()
    yield writer.encode(writer.start())
    wrote = grew = trio.current_time()
    try:
        while not writer.ended:
            with trio.move_on_at(wrote + KEEP_ALIVE):
                await writer.stream.wait()
            now = trio.current_time()
            frames, grown = writer.advance()
            if grown:
                grew = now
            text = writer.encode(frames)
            # A client that does not know progress frames ignores them, so they do not put off the keep-alive.
            if now >= wrote + KEEP_ALIVE and not writer.ended:
                text += writer.encode(writer.keep_alive(now - grew))
                wrote = now
            elif text and grew == now:
                wrote = now
            if text:
                yield text
    except Exception as error:
        yield writer.encode(writer.failure(explain(error)))
    yield writer.last_line
