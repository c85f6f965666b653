"""A reply as an Anthropic message, or as its stream of events."""

from collections.abc import Iterator

from lungfish.api.errors import ApiError
from lungfish.api.writer import Change, PartClosed, PartGrew, PartOpened, ReplyPart, Writer
from lungfish.chat.events import Ended
from lungfish.message import Json

# Claude Code counts only deltas as signs of life, and a delta needs a block. A block opened before the model has
# written anything may stay empty, so pings alone cover a wait shorter than this.
_PINGS_SUFFICE = 30.0
# Some clients drop a thought that has no signature. It is never checked.
_SIGNATURE = "bHVuZ2Zpc2g="

_STOP_REASONS = {"end_turn": "end_turn", "tool_use": "tool_use", "stop_string": "stop_sequence", "length": "max_tokens"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thought": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(Writer):
    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message([])}

    def change(self, change: Change) -> Iterator[Json]:
        match change:
            case PartOpened(part=part):
                yield {"type": "content_block_start", "index": part.index, "content_block": self._empty_block(part)}
            case PartGrew(part=part, text=text):
                kind, field = _DELTAS[part.kind]
                yield _delta(part, {"type": kind, field: text})
            case PartClosed(part=part):
                if part.kind == "thought":
                    yield _delta(part, {"type": "signature_delta", "signature": _SIGNATURE})
                yield {"type": "content_block_stop", "index": part.index}
            case Ended():
                yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
                yield {"type": "message_stop"}

    def keep_alive(self, silence: float) -> Iterator[Json]:
        yield self.nothing()
        transcript = self.transcript
        if transcript.current is None and silence >= _PINGS_SUFFICE:
            thought_is_next = self.stream.opens_with_thought and not transcript.parts
            for change in transcript.open("thought" if thought_is_next else "text"):
                yield from self.change(change)
        if transcript.current is not None:
            yield from self.change(PartGrew(transcript.current, ""))

    def nothing(self) -> Json:
        return {"type": "ping"}

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic()

    def whole(self) -> Json:
        return self._message([self._block(part) for part in self.transcript.parts])

    def _message(self, content: list[Json]) -> Json:
        head = {"id": f"msg_{self.stream.id}", "type": "message", "role": "assistant", "model": self.stream.model}
        return {**head, "content": content, **self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        ended = self.transcript.ended
        return {"stop_reason": ended and _STOP_REASONS[ended.reason], "stop_sequence": ended and ended.stop_string}

    def _usage(self) -> Json:
        usage = self.stream.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.reply,
        }

    def _empty_block(self, part: ReplyPart) -> Json:
        match part.kind:
            case "text":
                return {"type": "text", "text": ""}
            case "thought":
                return {"type": "thinking", "thinking": "", "signature": ""}
            case "call":
                return {"type": "tool_use", "id": f"toolu_{self.stream.id}{part.index}", "name": part.name, "input": {}}

    def _block(self, part: ReplyPart) -> Json:
        match part.kind:
            case "text":
                return {"type": "text", "text": part.text}
            case "thought":
                return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE}
            case "call" if part.complete:
                return self._empty_block(part) | {"input": part.arguments()}
            case "call":
                return {"type": "text", "text": part.as_text()}


def _delta(part: ReplyPart, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": delta}
