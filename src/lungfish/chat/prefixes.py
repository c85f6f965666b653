"""Logs when a conversation's prompt stops extending its last one, and why. It keeps no text."""

import threading
from array import array
from collections import OrderedDict
from dataclasses import dataclass

import structlog

from lungfish.message import Json
from lungfish.messages.conversation import Conversation, SystemTurn

log = structlog.get_logger()

REMEMBERED = 64  # Conversations.


def shared_length(one: "array[int]", other: "array[int]") -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def _digest(value: object) -> int:
    return hash(repr(value))


@dataclass(frozen=True)
class _Outline:
    turns: tuple[tuple[str, int], ...]
    tools: int
    arguments: int
    tokens: "array[int]"
    history_end: int


class Prefixes:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: OrderedDict[int, _Outline] = OrderedDict()

    def follow(
        self, request: str, conversation: Conversation, arguments: Json, tokens: "array[int]", history_end: int
    ) -> None:
        turns = tuple((turn.role, _digest(turn)) for turn in conversation.turns)
        tools = [tool for tool in conversation.tools if not tool.deferred]
        now = _Outline(turns, _digest(tools), _digest(arguments), tokens, history_end)
        # The first turn after the system prompt tells one conversation from another.
        opening = _digest(next((turn for turn in conversation.turns if not isinstance(turn, SystemTurn)), None))
        with self._lock:
            before = self._latest.pop(opening, None)
            self._latest[opening] = now
            if len(self._latest) > REMEMBERED:
                self._latest.popitem(last=False)
        if before is None or len(now.turns) < len(before.turns):
            return  # A fresh start, perhaps with the same words.
        if (shared := shared_length(before.tokens, tokens)) < len(before.tokens):
            cause = _cause(before, now, shared)
            log.info("prefix broke", request=request, at_token=shared, previous_tokens=len(before.tokens), cause=cause)


def _cause(before: _Outline, now: _Outline, shared: int) -> str:
    if before.tools != now.tools:
        return "the client changed the tools"
    for place, (old, new) in enumerate(zip(before.turns, now.turns, strict=False)):
        if old != new:
            return f"the client changed turn {place + 1} ({old[0]})"
    if before.arguments != now.arguments:
        return "the client changed the thinking settings or template arguments"
    if shared >= before.history_end:
        return "the template renders the last reply unlike its prompt, or the client left out its thought"
    return "the template renders earlier turns differently now, as when it drops old thoughts or the date changes"
