"""A reply as a response object, or as its stream of events."""

import itertools
from collections.abc import Iterator

from lungfish.api.errors import ApiError, Json
from lungfish.api.responses.items import CustomCall, FunctionCall, Item, ItemEvents, Message, Reasoning
from lungfish.api.responses.tools import Origin
from lungfish.api.transcript import Change, Closed, Grew, Opened, Part
from lungfish.api.writer import Source, Writer, scored_tokens
from lungfish.chat.events import Ended


class ResponseWriter(Writer):
    def __init__(self, source: Source, created: int, progress: bool, origins: dict[str, Origin], echo: Json) -> None:
        super().__init__(source, created, progress)
        self._origins = origins
        self._echo = echo
        self._items: list[Item] = []
        self._numbers = itertools.count()

    def start(self) -> Iterator[Json]:
        yield self._event("created", {"response": self._response("in_progress")})
        yield self.nothing()

    def change(self, change: Change) -> Iterator[Json]:
        match change:
            case Opened(part=part):
                item = self._new_item(part)
                self._items.append(item)
                yield self._event("output_item.added", {"output_index": part.index, "item": item.json(done=False)})
                yield from self._of_item(item.opened())
            case Grew(text=text):
                yield from self._of_item(self._items[-1].grew(text, scored_tokens(self.new_scores())))
            case Closed(part=part):
                item = self._items[-1]
                yield from self._of_item(item.closed())
                yield self._event("output_item.done", {"output_index": part.index, "item": item.json(done=True)})
            case Ended(reason=reason):
                # Codex cannot go on after `response.incomplete`, so only a client that set a limit is sent one.
                limited = reason == "length" and self._echo["max_output_tokens"] == self.source.usage.reply
                yield self._event("incomplete" if limited else "completed", {"response": self.whole()})

    def nothing(self) -> Json:
        return self._event("in_progress", {"response": self._response("in_progress")})

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield self._event("failed", {"response": self._response("failed") | error.openai()})

    def whole(self) -> Json:
        cut_off = self.transcript.ended == Ended("length")
        usage = self.source.usage
        return self._response("incomplete" if cut_off else "completed") | {
            "output": [item.json(done=True) for item in self._items],
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.reply,
                "output_tokens_details": {"reasoning_tokens": usage.thought},
                "total_tokens": usage.prompt + usage.reply,
            },
        }

    def _new_item(self, part: Part) -> Item:
        suffix = f"{self.source.id}{part.index}"
        match part.kind:
            case "text":
                return Message(part, suffix)
            case "thought":
                return Reasoning(part, suffix)
            case "call":
                origin = self._origins.get(part.name, Origin(part.name))
                return (CustomCall if origin.custom else FunctionCall)(part, suffix, origin)

    def _of_item(self, events: ItemEvents) -> Iterator[Json]:
        item = self._items[-1]
        for kind, fields in events:
            yield self._event(kind, {"item_id": item.id, "output_index": item.part.index, **fields})

    def _event(self, kind: str, fields: Json) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.source.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.source.model,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            **self._echo,
        }
