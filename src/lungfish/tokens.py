"""Token ids packed as bytes, as links carry them and cache keys hash them."""

from array import array
from collections.abc import Iterable

TOKEN_BYTES = 4


def pack(tokens: Iterable[int]) -> bytes:
    return array("I", tokens).tobytes()


def unpack(packed: bytes) -> list[int]:
    return array("I", packed).tolist()


def count(packed: bytes) -> int:
    return len(packed) // TOKEN_BYTES
