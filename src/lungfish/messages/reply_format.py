"""What the front must know to take one reply apart. The default is plain text."""

from typing import Any, Literal

from pydantic import Field

from lungfish.message import Message


class ThoughtMarkers(Message):
    open: str
    close: str


class CallMarkers(Message):
    syntax: Literal["json", "bare_json", "xml", "glm", "gemma", "harmony", "whole"]
    open: str
    close: str
    parser: str | None = None  # The module of mlx-lm that reads a call of the syntax "whole".


class Signature(Message):
    parameters: dict[str, Any]
    enforced: bool = False  # A grammar holds the arguments to the schema.


class ReplyFormat(Message):
    thought: ThoughtMarkers | None = None
    calls: CallMarkers | None = None
    begins_in: Literal["opening", "thought", "answer"] = "opening"  # Where the prompt left off.
    opens_with_thought: bool = False  # What to expect. The model may do otherwise.
    tools: dict[str, Signature] = Field(default_factory=dict)  # Without any, what looks like a call is text.
    parallel_calls: bool = True
    structured: bool = False  # The answer is JSON, whose strings may spell markers.
    drops_first_space: bool = False  # SentencePiece starts a turn with a space that is no part of it.
