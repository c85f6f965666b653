"""What a client asks for, in any dialect, and the ways in which it may be refused."""

from dataclasses import dataclass, field
from typing import Literal

from lungfish.messages.conversation import Prompt
from lungfish.messages.refusal import Refusal
from lungfish.settings import SamplingWishes


@dataclass(frozen=True)
class Request:
    model: str | None
    prompt: Prompt
    max_tokens: int | None = None
    sampling: SamplingWishes = field(default_factory=SamplingWishes)
    seed: int | None = None
    logprobs: int | None = None
    stop_strings: tuple[str, ...] = ()
    least_room: int = 1  # A prompt that leaves the reply fewer tokens is too long.


@dataclass(frozen=True)
class Stopping:
    """The server is shutting down."""

    kind: Literal["stopping"] = "stopping"


class RefusedError(Exception):
    """Turns a request away, or ends its reply early."""

    def __init__(self, refusal: Refusal | Stopping) -> None:
        super().__init__(refusal.kind)
        self.refusal = refusal
