"""The one internal stream of a reply, from which each dialect writes its own."""

from dataclasses import dataclass
from typing import Literal

# What a model got wrong in a call that still had only one reading.
Slip = Literal["tag", "quote", "bracket", "separator", "missing separator", "escape", "notation", "repeated argument"]
EndReason = Literal["end_turn", "tool_use", "stop_string", "length"]


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class CallStarted:
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of the open call's arguments. The pieces of a complete call join to one JSON object."""

    json: str


@dataclass(frozen=True)
class CallEnded:
    complete: bool  # False for a call that is malformed or cut off.
    mended: tuple[Slip, ...] = ()


@dataclass(frozen=True)
class Ended:
    reason: EndReason
    stop_string: str | None = None


Event = Text | Thought | CallStarted | CallArguments | CallEnded | Ended
