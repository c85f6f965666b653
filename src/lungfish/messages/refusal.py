"""Why a request is turned away or ends early. Each dialect words these in its own shape."""

from typing import Annotated, Literal

from pydantic import Field

from lungfish.message import Message


class Invalid(Message):
    kind: Literal["invalid"] = "invalid"
    field: str
    message: str


class TooLong(Message):
    kind: Literal["too_long"] = "too_long"
    tokens: int
    context: int
    index: int | None = None  # Which of several prompts it is.


class InputTooLong(Message):
    """One of the texts for a pooling model."""

    kind: Literal["input_too_long"] = "input_too_long"
    index: int
    tokens: int
    context: int
    truncatable: bool  # Not if a reranker's query leaves no room for it.


class OverBudget(Message):
    """It cannot fit even alone, with the caches emptied."""

    kind: Literal["over_budget"] = "over_budget"
    estimated: int
    available: int
    limit: int


class QueueFull(Message):
    kind: Literal["queue_full"] = "queue_full"
    limit: int


class WeightsChanged(Message):
    """Its model was loaded again, from other files."""

    kind: Literal["weights_changed"] = "weights_changed"
    model: str


class Broken(Message):
    """The server's own failure. Sending the same request again would not help."""

    kind: Literal["broken"] = "broken"
    message: str


Refusal = Annotated[
    Invalid | TooLong | InputTooLong | OverBudget | QueueFull | WeightsChanged | Broken, Field(discriminator="kind")
]
