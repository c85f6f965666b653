"""Responses for a Codex that `lungfish launch` has started, which can then recover from a full context.

Codex compacts only when the usage that it was last told, plus its guess for what it has added since, passes its limit.
A refusal ends its turn and, in a long session, sets that count to zero, so each later prompt is refused too. So the
overflow is told as usage instead: in a response that holds an empty thought and does not end the turn.
"""

import json
from collections.abc import Iterator
from dataclasses import replace

from lungfish.api.errors import TOO_LONG, ApiError
from lungfish.api.responses.request import ReasoningItem, ResponsesBody, is_reply
from lungfish.api.responses.writer import ResponseWriter, seal
from lungfish.chat.events import Ended
from lungfish.front.stream import GenerationRequest, Stream
from lungfish.message import Json

# Codex drops its oldest items until its request for a summary is accepted, which could leave no room to write one.
SUMMARY_ROOM = 2048
_LONGEST_METADATA = 1 << 20  # It is JSON inside a string, which the limits of the body do not see into.


class CodexBody(ResponsesBody):
    client_metadata: Json = {}

    def request(self) -> GenerationRequest:
        room = min(SUMMARY_ROOM, self.max_output_tokens or SUMMARY_ROOM)
        return replace(super().request(), least_room=room) if self._purpose == "compaction" else super().request()

    def writer(self, stream: Stream) -> ResponseWriter:
        replies = list(filter(is_reply, self.input))
        # Compacting cannot help before the first reply, nor if Codex was told to compact and asked again instead.
        told = replies and isinstance(replies[-1], ReasoningItem) and replies[-1].encrypted_content == seal("")
        kind = _CompactingWriter if self._purpose == "turn" and replies and not told else ResponseWriter
        return kind(stream, self.return_progress, self._origins(), self._echo())

    @property
    def _purpose(self) -> object:
        try:
            metadata = self.client_metadata["x-codex-turn-metadata"]
            return json.loads(metadata)["request_kind"] if len(metadata) <= _LONGEST_METADATA else None
        except (KeyError, TypeError, ValueError, RecursionError):
            return None


class _CompactingWriter(ResponseWriter):
    streams_overflow = True

    def failure(self, error: ApiError) -> Iterator[Json]:
        if error.code != TOO_LONG:
            yield from super().failure(error)
            return
        changes = self.transcript.open("thought") + self.transcript.add(Ended("length"))
        for change in changes[:-1]:  # The last is the end, which is written below with other usage.
            yield from self.change(change)
        response, tokens = self.whole(), error.details["prompt_tokens"]
        usage = response["usage"] | {"input_tokens": tokens, "total_tokens": tokens}
        yield self._event("completed", {"response": response | {"usage": usage, "end_turn": False}})
