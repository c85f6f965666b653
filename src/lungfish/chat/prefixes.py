"""Notices when a conversation's prompt stops extending its last one, and works out why. It keeps no text."""

import threading
from array import array
from collections import OrderedDict
from dataclasses import dataclass
from typing import Self

from lungfish.chat.template import Json
from lungfish.messages.conversation import Conversation, SystemTurn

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
class Outline:
    opening: int  # The first turn after the system prompt, which tells one conversation from another.
    turns: tuple[tuple[str, int], ...]
    tools: int
    arguments: int
    tokens: "array[int]"
    history_end: int

    @classmethod
    def of(cls, conversation: Conversation, arguments: Json, tokens: "array[int]", history_end: int) -> Self:
        turns = tuple((turn.role, _digest(turn)) for turn in conversation.turns)
        opening = next((turn for turn in conversation.turns if not isinstance(turn, SystemTurn)), None)
        tools = [tool for tool in conversation.tools if not tool.deferred]
        return cls(_digest(opening), turns, _digest(tools), _digest(arguments), tokens, history_end)


@dataclass(frozen=True)
class Break:
    at_token: int
    previous_tokens: int
    cause: str


class Prefixes:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: OrderedDict[int, Outline] = OrderedDict()

    def follow(self, now: Outline) -> Break | None:
        with self._lock:
            before = self._latest.pop(now.opening, None)
            self._latest[now.opening] = now
            if len(self._latest) > REMEMBERED:
                self._latest.popitem(last=False)
        if before is None or len(now.turns) < len(before.turns):
            return None  # A fresh start, perhaps with the same words.
        shared = shared_length(before.tokens, now.tokens)
        return Break(shared, len(before.tokens), _cause(before, now, shared)) if shared < len(before.tokens) else None


def _cause(before: Outline, now: Outline, shared: int) -> str:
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
