"""What the prompt cache holds, and how it is named.

A key is a hash chained over all tokens so far. Files on disk are named by it, so it is part of their format.
"""

from hashlib import blake2b
from typing import Literal

from lungfish.messages.base import TOKEN_BYTES, Message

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


def key_of(kind: Literal["block", "checkpoint"], parent: str, tokens: bytes | bytearray) -> str:
    return blake2b(parent.encode() + b"/" + tokens, digest_size=16, person=kind.encode()).hexdigest()


class Chain:
    """The entries that a growing run of tokens can give. Each block is hashed once."""

    def __init__(self, tokens: bytes, system_end: int = 0) -> None:
        self.tokens = bytearray()
        self.blocks: list[Entry] = []
        self._system_end = system_end
        self.extend(tokens)

    def __len__(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    def extend(self, tokens: bytes) -> None:
        self.tokens += tokens
        while (start := len(self.blocks) * BLOCK) + BLOCK <= len(self):
            self.blocks.append(self._entry("block", start, start + BLOCK))

    def checkpoint(self, end: int) -> Entry:
        return self._entry("checkpoint", end - end % BLOCK, end)

    def _entry(self, kind: Literal["block", "checkpoint"], start: int, end: int) -> Entry:
        parent = self.blocks[start // BLOCK - 1].key if start else ROOT
        key = key_of(kind, parent, self.tokens[start * TOKEN_BYTES : end * TOKEN_BYTES])
        return Entry(kind=kind, key=key, parent=parent, start=start, end=end, system=end <= self._system_end)
