"""A reply as a chat completion or a completion, whole or in chunks."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

from lungfish.api.errors import ApiError
from lungfish.api.writer import Change, PartGrew, PartOpened, ReplyPart, Writer, logprob, scored_tokens, token_text
from lungfish.chat.events import Ended
from lungfish.front.stream import Score
from lungfish.message import Json

_FINISH_REASONS = {"end_turn": "stop", "tool_use": "tool_calls", "stop_string": "stop", "length": "length"}


@dataclass
class _ChoiceWriter(Writer):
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
            yield chunk | {"choices": [], "usage": self._usage()}

    def _whole(self, kind: str, fields: Json) -> Json:
        logprobs = self._logprobs(self.scores, streamed=False) if self.sends_logprobs else None
        return self._answer(kind, fields, self.transcript.ended, logprobs) | {"usage": self._usage()}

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

    def _usage(self) -> Json:
        usage = self.stream.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.reply,
            "total_tokens": usage.prompt + usage.reply,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.thought},
        }


class ChatWriter(_ChoiceWriter):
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


@dataclass
class CompletionWriter(_ChoiceWriter):
    id_prefix = "cmpl"
    chunk_object = "text_completion"

    echo: str
    _offset = 0  # In the streamed text, of the next scored token.

    def start(self) -> Iterator[Json]:
        if self.echo:
            yield self._chunk({"text": self.echo})

    def change(self, change: Change) -> Iterator[Json]:
        match change:
            case PartGrew(text=text):
                yield self._chunk({"text": text})
            case Ended():
                yield from self._last_chunks({"text": ""}, change)

    def nothing(self) -> Json:
        return self._chunk({"text": ""})

    def whole(self) -> Json:
        return self._whole("text_completion", {"text": self.echo + self.transcript.text("text")})

    def _logprobs(self, scores: list[Score], streamed: bool) -> Json:
        tokens = [token_text(score) for score in scores]
        *offsets, self._offset = accumulate(map(len, tokens), initial=self._offset if streamed else 0)
        return {
            "tokens": tokens,
            "token_logprobs": [logprob(score) for score in scores],
            "top_logprobs": [_alternatives(score) for score in scores],
            "text_offset": offsets,
        }


def _alternatives(score: Score) -> dict[str, float]:
    """Tokens that are not whole characters share a spelling, which the likeliest keeps."""
    alternatives: dict[str, float] = {}
    for other in score.top:
        alternatives.setdefault(token_text(other), logprob(other))
    return alternatives
