"""A reply as Ollama writes it: one object, or a line of JSON for each piece."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from lungfish.api.errors import ApiError
from lungfish.api.ollama.values import answering_name, nanoseconds, timestamp
from lungfish.api.writer import Change, PartClosed, PartGrew, ReplyPart, Writer, dumps, scored_tokens
from lungfish.chat.events import Ended
from lungfish.front.stream import Score
from lungfish.message import Json


def without_reply(asked: str | None, model: str, reason: str) -> Json:
    """The answer to an empty request, on either route."""
    nothing = {"message": {"role": "assistant", "content": ""}, "response": ""}
    return _head(asked, model) | nothing | {"done": True, "done_reason": reason}


def _head(asked: str | None, model: str) -> Json:
    return {"model": answering_name(asked, model), "created_at": timestamp(time.time())}


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


@dataclass
class _LineWriter(Writer):
    content_type = "application/x-ndjson"

    asked: str | None  # The model's name in the request.
    only_loads: bool

    def encode(self, frames: Iterable[Json]) -> str:
        return "".join(f"{dumps(frame)}\n" for frame in frames)

    def start(self) -> Iterator[Json]:
        return iter(())

    def change(self, change: Change) -> Iterator[Json]:
        match change:
            case PartGrew(part=ReplyPart(kind="text"), text=text):
                yield self._piece(text=text)
            case PartGrew(part=ReplyPart(kind="thought"), text=text):
                yield self._piece(thought=text)
            case PartClosed(part=ReplyPart(kind="call") as call):  # A call is sent only whole.
                yield self._piece(calls=[call]) if call.complete else self._piece(text=call.as_text())
            case Ended():
                yield self._piece() | self._ending()

    def nothing(self) -> Json:
        return self._piece()

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error.ollama()

    def whole(self) -> Json:
        if self.only_loads:
            return without_reply(self.asked, self.stream.model, "load")
        parts = self.transcript.parts
        calls = [part for part in parts if part.kind == "call" and part.complete]
        text = "".join(part.as_text() for part in parts if part.kind != "thought" and part not in calls)
        return self._frame(self._fields(text, self.transcript.text("thought"), calls), self.scores) | self._ending()

    @abstractmethod
    def _fields(self, text: str, thought: str, calls: Sequence[ReplyPart]) -> Json: ...

    def _piece(self, text: str = "", thought: str = "", calls: Sequence[ReplyPart] = ()) -> Json:
        return self._frame(self._fields(text, thought, calls), self.new_scores())

    def _frame(self, fields: Json, scores: list[Score]) -> Json:
        return (
            _head(self.asked, self.stream.model) | fields | {"done": False} | _present(logprobs=scored_tokens(scores))
        )

    def _ending(self) -> Json:
        assert self.transcript.ended
        usage, timing = self.stream.usage, self.stream.timing
        return {
            "done": True,
            "done_reason": "length" if self.transcript.ended.reason == "length" else "stop",
            "total_duration": nanoseconds(timing.waiting + timing.prefill + timing.decode),
            "load_duration": nanoseconds(timing.waiting),
            "prompt_eval_count": usage.prompt,
            "prompt_eval_duration": nanoseconds(timing.prefill),
            "eval_count": usage.reply,
            "eval_duration": nanoseconds(timing.decode),
        }


class ChatWriter(_LineWriter):
    def _fields(self, text: str, thought: str, calls: Sequence[ReplyPart]) -> Json:
        others = _present(thinking=thought, tool_calls=[self._call(call) for call in calls])
        return {"message": {"role": "assistant", "content": text, **others}}

    def _call(self, call: ReplyPart) -> Json:
        index = sum(other.complete and other.index < call.index for other in self.transcript.of_kind("call"))
        function = {"index": index, "name": call.name, "arguments": call.arguments()}
        return {"id": f"call_{self.stream.id}{call.index}", "function": function}


@dataclass
class GenerateWriter(_LineWriter):
    context: Callable[[str], list[int]] | None  # Takes the reply's text.

    def _fields(self, text: str, thought: str, calls: Sequence[ReplyPart]) -> Json:
        return {"response": text, **_present(thinking=thought)}

    def _ending(self) -> Json:
        return super()._ending() | ({"context": self.context(self.transcript.text("text"))} if self.context else {})
