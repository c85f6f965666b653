"""What the front must know to take one reply apart. The default is plain text."""

from typing import Any, Literal

from pydantic import Field

from lungfish.message import Message

# Of the thought: the model may open one, the prompt has opened one, there is to be none, or the answer has begun.
Stage = Literal["optional", "opened", "skipped", "answering"]


class ThoughtMarkers(Message):
    open: str
    close: str


class Signature(Message):
    parameters: dict[str, Any]
    enforced: bool = False  # A grammar holds the arguments to the schema.


class ReplyFormat(Message):
    syntax: str | None = None  # The name and variant of one in `chat/formats/`.
    variant: str = ""
    thought: ThoughtMarkers | None = None
    stage: Stage = "optional"  # Where the prompt left off.
    opens_with_thought: bool = False  # What to expect. The model may do otherwise.
    tools: dict[str, Signature] = Field(default_factory=dict)  # Without any, what looks like a call is text.
    parallel_calls: bool = True
    constrained: bool = False  # By a grammar.
    structured: bool = False  # The answer is JSON, whose strings may spell markers.
