"""The items of a response's output, one for each part of the reply."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from lungfish.api.errors import Json
from lungfish.api.responses.thoughts import seal
from lungfish.api.responses.tools import CustomInput, Origin
from lungfish.api.transcript import Part

ItemEvents = Iterator[tuple[str, Json]]  # Types and fields, which the writer numbers and addresses.


class Item(ABC):
    prefix: str

    def __init__(self, part: Part, suffix: str) -> None:
        self.part = part
        self.id = f"{self.prefix}_{suffix}"

    def opened(self) -> ItemEvents:
        yield from ()

    @abstractmethod
    def grew(self, text: str, logprobs: list[Json]) -> ItemEvents: ...

    @abstractmethod
    def closed(self) -> ItemEvents: ...

    @abstractmethod
    def fields(self, done: bool) -> Json: ...

    def json(self, done: bool) -> Json:
        status = "in_progress" if not done else "completed" if self.part.complete else "incomplete"
        return {"id": self.id, "status": status, **self.fields(done)}


class Message(Item):
    prefix = "msg"

    def __init__(self, part: Part, suffix: str) -> None:
        super().__init__(part, suffix)
        self._logprobs: list[Json] = []

    def opened(self) -> ItemEvents:
        yield "content_part.added", {"content_index": 0, "part": self._content("")}

    def grew(self, text: str, logprobs: list[Json]) -> ItemEvents:
        self._logprobs += logprobs
        yield "output_text.delta", {"content_index": 0, "delta": text, "logprobs": logprobs}

    def closed(self) -> ItemEvents:
        yield "output_text.done", {"content_index": 0, "text": self.part.text, "logprobs": self._logprobs}
        yield "content_part.done", {"content_index": 0, "part": self._content(self.part.text)}

    def fields(self, done: bool) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._content(self.part.text)] if done else []}

    def _content(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": [*self._logprobs]}


class Reasoning(Item):
    """The whole thought is given as its summary, which is the part that clients show."""

    prefix = "rs"

    def opened(self) -> ItemEvents:
        yield "reasoning_summary_part.added", {"summary_index": 0, "part": _summary("")}

    def grew(self, text: str, logprobs: list[Json]) -> ItemEvents:
        yield "reasoning_summary_text.delta", {"summary_index": 0, "delta": text}

    def closed(self) -> ItemEvents:
        yield "reasoning_summary_text.done", {"summary_index": 0, "text": self.part.text}
        yield "reasoning_summary_part.done", {"summary_index": 0, "part": _summary(self.part.text)}

    def fields(self, done: bool) -> Json:
        if not done:
            return {"type": "reasoning", "summary": []}
        return {"type": "reasoning", "summary": [_summary(self.part.text)], "encrypted_content": seal(self.part.text)}


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}


class FunctionCall(Item):
    prefix = "fc"

    def __init__(self, part: Part, suffix: str, origin: Origin) -> None:
        super().__init__(part, suffix)
        self._call = {"call_id": f"call_{suffix}", "name": origin.name}
        if origin.namespace:
            self._call["namespace"] = origin.namespace

    def grew(self, text: str, logprobs: list[Json]) -> ItemEvents:
        yield "function_call_arguments.delta", {"delta": text}

    def closed(self) -> ItemEvents:
        yield "function_call_arguments.done", {"name": self._call["name"], "arguments": self.part.text}

    def fields(self, done: bool) -> Json:
        return {"type": "function_call", **self._call, "arguments": self.part.text if done else ""}


class CustomCall(FunctionCall):
    prefix = "ctc"

    def __init__(self, part: Part, suffix: str, origin: Origin) -> None:
        super().__init__(part, suffix, origin)
        self._reader = CustomInput()
        self._pieces: list[str] = []

    def grew(self, text: str, logprobs: list[Json]) -> ItemEvents:
        if piece := self._reader.feed(text):
            self._pieces.append(piece)
            yield "custom_tool_call_input.delta", {"delta": piece}

    def closed(self) -> ItemEvents:
        yield "custom_tool_call_input.done", {"input": self._input()}

    def fields(self, done: bool) -> Json:
        return {"type": "custom_tool_call", **self._call, "input": self._input() if done else ""}

    def _input(self) -> str:
        """Half of a free text may look whole, so a broken call keeps its JSON, which the tool will reject."""
        return "".join(self._pieces) if self._reader.found and self.part.complete else self.part.text
