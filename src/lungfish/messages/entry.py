"""What the prompt cache holds."""

from typing import Literal

from lungfish.message import Message

BLOCK = 256
ROOT = ""


class Entry(Message):
    """A block is the attention KV of `BLOCK` tokens.

    A checkpoint is the KV since the last block boundary, which may be none, and all state that cannot be cut back.
    A model with no attention KV has empty blocks, so every chain has the same shape.
    """

    kind: Literal["block", "checkpoint"]
    key: str
    parent: str  # The block that ends at `start`, or ROOT.
    start: int
    end: int
    system: bool = False  # Part of a system prompt, so kept longest.


def whole_blocks(tokens: int) -> int:
    """That many tokens, rounded up to a block boundary."""
    return -(-tokens // BLOCK) * BLOCK
