"""The entries that a run of tokens gives, and their keys.

A key is a hash chained over all tokens so far. Files on disk are named by it, so it is part of their format.
"""

from hashlib import blake2b
from typing import Literal

from lungfish.messages.entry import BLOCK, ROOT, Entry
from lungfish.tokens import TOKEN_BYTES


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
