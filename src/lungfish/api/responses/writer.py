"""A reply as a response object, or as its stream of events. Each part of the reply is one output item."""

import base64
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from lungfish.api.errors import ApiError
from lungfish.api.responses.tools import CustomInput, Origin
from lungfish.api.writer import Change, PartClosed, PartGrew, PartOpened, ReplyPart, Writer, scored_tokens
from lungfish.chat.events import Ended
from lungfish.message import Json
from lungfish.messages.job import Sampling

_ItemEvents = Iterator[tuple[str, Json]]  # Types and fields. The writer adds the number and the item's id.
_SEAL_VERSION = "lungfish1."
ECHOED_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_LONG_LEFT_OUT: Json = {"instructions": None, "text": {"format": {"type": "text"}}, "tools": []}


def seal(thought: str) -> str:
    """A thought's `encrypted_content`, which is all that some clients send back. It is only encoded."""
    return _SEAL_VERSION + base64.b64encode(thought.encode()).decode()


def unseal(sealed: str) -> str:
    """Empty for what another server sealed."""
    if not sealed.startswith(_SEAL_VERSION):
        return ""
    try:
        return base64.b64decode(sealed.removeprefix(_SEAL_VERSION)).decode()
    except ValueError:
        return ""


class OutputItem(ABC):
    prefix: str

    def __init__(self, part: ReplyPart, suffix: str) -> None:
        self.part = part
        self.id = f"{self.prefix}_{suffix}"

    def opened(self) -> _ItemEvents:
        yield from ()

    @abstractmethod
    def grew(self, text: str, logprobs: list[Json]) -> _ItemEvents: ...

    @abstractmethod
    def closed(self) -> _ItemEvents: ...

    @abstractmethod
    def fields(self, done: bool) -> Json: ...

    def json(self, done: bool) -> Json:
        status = "in_progress" if not done else "completed" if self.part.complete else "incomplete"
        return {"id": self.id, "status": status, **self.fields(done)}


class OutputMessage(OutputItem):
    prefix = "msg"

    def __init__(self, part: ReplyPart, suffix: str) -> None:
        super().__init__(part, suffix)
        self._logprobs: list[Json] = []

    def opened(self) -> _ItemEvents:
        yield "content_part.added", {"content_index": 0, "part": self._content("")}

    def grew(self, text: str, logprobs: list[Json]) -> _ItemEvents:
        self._logprobs += logprobs
        yield "output_text.delta", {"content_index": 0, "delta": text, "logprobs": logprobs}

    def closed(self) -> _ItemEvents:
        yield "output_text.done", {"content_index": 0, "text": self.part.text, "logprobs": self._logprobs}
        yield "content_part.done", {"content_index": 0, "part": self._content(self.part.text)}

    def fields(self, done: bool) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._content(self.part.text)] if done else []}

    def _content(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": [*self._logprobs]}


class OutputReasoning(OutputItem):
    """The whole thought is given as its summary, which is the part that clients show."""

    prefix = "rs"

    def opened(self) -> _ItemEvents:
        yield "reasoning_summary_part.added", {"summary_index": 0, "part": _summary("")}

    def grew(self, text: str, logprobs: list[Json]) -> _ItemEvents:
        yield "reasoning_summary_text.delta", {"summary_index": 0, "delta": text}

    def closed(self) -> _ItemEvents:
        yield "reasoning_summary_text.done", {"summary_index": 0, "text": self.part.text}
        yield "reasoning_summary_part.done", {"summary_index": 0, "part": _summary(self.part.text)}

    def fields(self, done: bool) -> Json:
        if not done:
            return {"type": "reasoning", "summary": []}
        return {"type": "reasoning", "summary": [_summary(self.part.text)], "encrypted_content": seal(self.part.text)}


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}


class OutputCall(OutputItem):
    prefix = "fc"

    def __init__(self, part: ReplyPart, suffix: str, origin: Origin) -> None:
        super().__init__(part, suffix)
        self._call = {"call_id": f"call_{suffix}", "name": origin.name}
        if origin.namespace:
            self._call["namespace"] = origin.namespace

    def grew(self, text: str, logprobs: list[Json]) -> _ItemEvents:
        yield "function_call_arguments.delta", {"delta": text}

    def closed(self) -> _ItemEvents:
        yield "function_call_arguments.done", {"name": self._call["name"], "arguments": self.part.text}

    def fields(self, done: bool) -> Json:
        return {"type": "function_call", **self._call, "arguments": self.part.text if done else ""}


class OutputCustomCall(OutputCall):
    prefix = "ctc"

    def __init__(self, part: ReplyPart, suffix: str, origin: Origin) -> None:
        super().__init__(part, suffix, origin)
        self._reader = CustomInput()
        self._pieces: list[str] = []

    def grew(self, text: str, logprobs: list[Json]) -> _ItemEvents:
        if piece := self._reader.feed(text):
            self._pieces.append(piece)
            yield "custom_tool_call_input.delta", {"delta": piece}

    def closed(self) -> _ItemEvents:
        yield "custom_tool_call_input.done", {"input": self._input()}

    def fields(self, done: bool) -> Json:
        return {"type": "custom_tool_call", **self._call, "input": self._input() if done else ""}

    def _input(self) -> str:
        """Half of a free text may look whole, so a broken call keeps its JSON, which the tool will reject."""
        return "".join(self._pieces) if self._reader.found and self.part.complete else self.part.text


@dataclass(frozen=True)
class Echo:
    """The settings of its request that a response repeats."""

    short: Json
    long: Json  # These may be as long as the prompt, so keep-alives leave them out.
    sampling: Json  # What the request set. The model's defaults are known only once it is accepted.


@dataclass
class ResponseWriter(Writer):
    last_line = "data: [DONE]\n\n"

    origins: dict[str, Origin]
    echo: Echo
    _items: list[OutputItem] = field(default_factory=list)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def start(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, {"response": self._response("in_progress")})

    def change(self, change: Change) -> Iterator[Json]:
        match change:
            case PartOpened(part=part):
                item = self._new_item(part)
                self._items.append(item)
                yield self._event("output_item.added", {"output_index": part.index, "item": item.json(done=False)})
                yield from self._of_item(item.opened())
            case PartGrew(text=text):
                yield from self._of_item(self._items[-1].grew(text, scored_tokens(self.new_scores())))
            case PartClosed(part=part):
                item = self._items[-1]
                yield from self._of_item(item.closed())
                yield self._event("output_item.done", {"output_index": part.index, "item": item.json(done=True)})
            case Ended(reason=reason):
                # Codex cannot go on after `response.incomplete`, so only a client that set a limit is sent one.
                limited = reason == "length" and self.echo.short["max_output_tokens"] == self.stream.usage.reply
                yield self._event("incomplete" if limited else "completed", {"response": self.whole()})

    def nothing(self) -> Json:
        return self._event("in_progress", {"response": self._response("in_progress") | _LONG_LEFT_OUT})

    def failure(self, error: ApiError) -> Iterator[Json]:
        """The open item gets no `output_item.done`, on which a client would act."""
        output = [item.json(done=True) for item in self._items]
        if self.transcript.current:
            output[-1]["status"] = "incomplete"
        yield self._event("failed", {"response": self._response("failed") | {"output": output} | error.openai()})

    def whole(self) -> Json:
        cut_off = self.transcript.ended == Ended("length")
        usage = self.stream.usage
        return self._response("incomplete" if cut_off else "completed") | {
            "output": [item.json(done=True) for item in self._items],
            "completed_at": None if cut_off else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.reply,
                "output_tokens_details": {"reasoning_tokens": usage.thought},
                "total_tokens": usage.prompt + usage.reply,
            },
        }

    def _new_item(self, part: ReplyPart) -> OutputItem:
        suffix = f"{self.stream.id}{part.index}"
        match part.kind:
            case "text":
                return OutputMessage(part, suffix)
            case "thought":
                return OutputReasoning(part, suffix)
            case "call":
                origin = self.origins.get(part.name, Origin(part.name))
                return (OutputCustomCall if origin.custom else OutputCall)(part, suffix, origin)

    def _of_item(self, events: _ItemEvents) -> Iterator[Json]:
        item = self._items[-1]
        for kind, fields in events:
            yield self._event(kind, {"item_id": item.id, "output_index": item.part.index, **fields})

    def _event(self, kind: str, fields: Json) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        sampling = self.stream.sampling or Sampling(seed=0, **self.echo.sampling)
        return {
            "id": f"resp_{self.stream.id}",
            "object": "response",
            "created_at": self.stream.created,
            "completed_at": None,
            "model": self.stream.model,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "service_tier": "default",
            "truncation": "disabled",
            **{name: getattr(sampling, name) for name in ECHOED_SAMPLING},
            **self.echo.short,
            **self.echo.long,
        }
