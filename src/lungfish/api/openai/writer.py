"""A reply as a chat completion or a completion, whole or in chunks."""

import codecs
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from lungfish.api.errors import ApiError
from lungfish.api.writer import Change, PartGrew, PartOpened, ReplyPart, Writer, logprob, scored_tokens, token_text
from lungfish.chat.events import Ended
from lungfish.front.stream import Progress, Score, Stream, TokenUsage, Update
from lungfish.message import Json

_FINISH_REASONS = {"end_turn": "stop", "tool_use": "tool_calls", "stop_string": "stop", "length": "length"}


@dataclass
class ChoiceWriter(Writer):
    named_events = False
    last_line = "data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]

    sends_usage: bool  # In the last chunk of a stream.
    sends_logprobs: bool

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error.openai()

    @abstractmethod
    def _logprobs(self, scores: list[Score], streamed: bool) -> Json: ...

    def _chunk(self, fields: Json, ended: Ended | None = None) -> Json:
        scores = self.new_scores()
        logprobs = self._logprobs(scores, streamed=True) if scores else None
        chunk = self._answer(self.chunk_object, fields, ended, logprobs)
        return chunk | {"usage": None} if self.sends_usage else chunk

    def _last_chunks(self, fields: Json, ended: Ended) -> Iterator[Json]:
        chunk = self._chunk(fields, ended)
        yield chunk
        if self.sends_usage:
            yield chunk | {"choices": [], "usage": usage_of(self.stream.usage)}

    def _whole(self, kind: str, fields: Json) -> Json:
        logprobs = self._logprobs(self.scores, streamed=False) if self.sends_logprobs else None
        return self._answer(kind, fields, self.transcript.ended, logprobs) | {"usage": usage_of(self.stream.usage)}

    def _answer(self, kind: str, fields: Json, ended: Ended | None, logprobs: Json | None) -> Json:
        choice = {"index": 0, **fields, "logprobs": logprobs, "finish_reason": ended and _FINISH_REASONS[ended.reason]}
        id = f"{self.id_prefix}-{self.stream.id}"
        return {
            "id": id,
            "object": kind,
            "created": self.stream.created,
            "model": self.stream.model,
            "choices": [choice],
        }


def usage_of(usage: TokenUsage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.reply,
        "total_tokens": usage.prompt + usage.reply,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.thought},
    }


class ChatWriter(ChoiceWriter):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    _last_call = -1

    def start(self) -> Iterator[Json]:
        yield self._chunk({"delta": {"role": "assistant", "content": ""}})

    def change(self, change: Change) -> Iterator[Json]:
        match change:
            case PartOpened(part=ReplyPart(kind="call") as part):
                self._last_call += 1
                yield self._call_chunk(self._call(part, ""))
            case PartGrew(part=ReplyPart(kind="call"), text=text):
                yield self._call_chunk({"function": {"arguments": text}})
            case PartGrew(part=part, text=text):
                yield self._chunk({"delta": {"content" if part.kind == "text" else "reasoning_content": text}})
            case Ended():
                yield from self._last_chunks({"delta": {}}, change)

    def nothing(self) -> Json:
        return self._chunk({"delta": {}})

    def whole(self) -> Json:
        calls = [self._call(part, part.text) for part in self.transcript.of_kind("call")]
        message: Json = {"role": "assistant", "content": self.transcript.text("text") or (None if calls else "")}
        if thought := self.transcript.text("thought"):
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = calls
        return self._whole("chat.completion", {"message": message})

    def _call(self, part: ReplyPart, arguments: str) -> Json:
        function = {"name": part.name, "arguments": arguments}
        return {"id": f"call_{self.stream.id}{part.index}", "type": "function", "function": function}

    def _call_chunk(self, call: Json) -> Json:
        return self._chunk({"delta": {"tool_calls": [{"index": self._last_call, **call}]}})

    def _logprobs(self, scores: list[Score], streamed: bool) -> Json:
        return {"content": scored_tokens(scores)}


@dataclass(frozen=True)
class Echo:
    """A prompt that its answer repeats."""

    text: str | None  # None for token ids.
    source: Stream  # The choice that scores it.


@dataclass
class CompletionWriter(ChoiceWriter):
    id_prefix = "cmpl"
    chunk_object = "text_completion"

    echo: Echo | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._echoed: Json | None = None  # The prompt's `text` and `logprobs`, from the reply's first token on.
        self._offsets = _Offsets()  # In the streamed text.

    def start(self) -> Iterator[Json]:
        yield from ()

    def feed(self, updates: Iterable[Update]) -> Iterator[Json]:
        for update in updates:
            if self.echo and self._echoed is None and not isinstance(update, Progress):
                self._echoed = _echoed(self.echo, self.sends_logprobs)
                self._offsets = _Offsets(len(self._echoed["text"]))
                chunk = self.nothing()
                yield chunk | {"choices": [chunk["choices"][0] | self._echoed]}
            yield from super().feed([update])

    def change(self, change: Change) -> Iterator[Json]:
        match change:
            case PartGrew(text=text):
                yield self._chunk({"text": text})
            case Ended():
                yield from self._last_chunks({"text": ""}, change)

    def nothing(self) -> Json:
        return self._chunk({"text": ""})

    def whole(self) -> Json:
        return self._whole("text_completion", {"text": self._echoed_text + self.transcript.text("text")})

    @property
    def _echoed_text(self) -> str:
        return self._echoed["text"] if self._echoed else ""

    def _logprobs(self, scores: list[Score], streamed: bool) -> Json:
        own = _listed(scores, self._offsets if streamed else _Offsets(len(self._echoed_text)))
        if streamed or not self._echoed:
            return own
        return {name: values + own[name] for name, values in self._echoed["logprobs"].items()}


class _Offsets:
    """Where each token starts in the text, in characters. Those that share a character start together."""

    def __init__(self, start: int = 0) -> None:
        self._next = start
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of(self, token: bytes) -> int:
        offset = self._next
        self._next += len(self._decoder.decode(token))
        return max(0, offset)


def _listed(scores: list[Score], offsets: _Offsets) -> Json:
    return {
        "tokens": [token_text(score) for score in scores],
        "token_logprobs": [logprob(score) for score in scores],
        "top_logprobs": [_alternatives(score) for score in scores],
        "text_offset": [offsets.of(score.token) for score in scores],
    }


def _echoed(echo: Echo, scored: bool) -> Json:
    if echo.text is not None and not scored:
        return {"text": echo.text}
    pieces = echo.source.spelled_prompt()
    spelled = b"".join(pieces).decode(errors="replace")
    text = spelled if echo.text is None else echo.text
    if not scored:
        return {"text": text}
    # A tokenizer may put a token or a space before the text. Those get the offset 0.
    listed = _listed([Score(pieces[0], 0), *echo.source.prompt_scores()], _Offsets(len(text) - len(spelled)))
    listed["token_logprobs"][0] = listed["top_logprobs"][0] = None  # Nothing comes before the first.
    listed["text_offset"][0] = 0
    return {"text": text, "logprobs": listed}


def _alternatives(score: Score) -> dict[str, float]:
    """Tokens that are not whole characters share a spelling, which the likeliest keeps."""
    alternatives: dict[str, float] = {}
    for other in score.top:
        alternatives.setdefault(token_text(other), logprob(other))
    return alternatives
