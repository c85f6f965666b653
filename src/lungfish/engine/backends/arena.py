"""Allocates a step's activations within one block of scratch memory."""

from math import ceil


class Arena:
    def __init__(self, alignment: int) -> None:
        self.size = 0  # What the block must hold.
        self._alignment = alignment
        self._kept = self._next = 0

    def borrow(self, size: int) -> int:
        """The offset of room that lasts only until the next call."""
        self.size = max(self.size, self._next + size)
        return self._next

    def take(self, size: int) -> int:
        """The offset of room that lasts until `release`."""
        offset = self.borrow(size)
        self._next += ceil(size / self._alignment) * self._alignment
        return offset

    def keep(self) -> None:
        """All that has been taken so far outlasts `release`."""
        self._kept = self._next

    def release(self) -> None:
        self._next = self._kept
