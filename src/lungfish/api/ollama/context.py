"""The `context` with which a client of `/api/generate` goes on from an earlier reply.

Clients treat it as opaque. It holds the turns' text, not tokens, so the next prompt goes through the chat template like
any other, on any model. With three bytes in a number, its length is near a count of tokens all the same.
"""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from lungfish.api.body import MAX_ITEMS
from lungfish.api.errors import invalid
from lungfish.message import Message

_WIDTH = 3


class Context(Message):
    system: str = ""
    exchanges: Annotated[tuple[tuple[str, str], ...], Field(max_length=MAX_ITEMS, fail_fast=True)] = ()

    @classmethod
    def read(cls, numbers: Sequence[int]) -> "Context":
        try:
            return cls.model_validate_json(b"".join(number.to_bytes(_WIDTH) for number in numbers) or b"{}")
        except (ValueError, OverflowError):
            message = "is not one that this server gave. Send that of the last reply unchanged, or leave it out."
            raise invalid("context", message) from None

    def after(self, prompt: str, reply: str) -> list[int]:
        text = self.model_copy(update={"exchanges": (*self.exchanges, (prompt, reply))}).model_dump_json().encode()
        return [int.from_bytes(text[start : start + _WIDTH].ljust(_WIDTH)) for start in range(0, len(text), _WIDTH)]
