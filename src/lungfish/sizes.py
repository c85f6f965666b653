"""Sizes and numbers of tokens, as people write them."""

import re
from decimal import Decimal

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]*)")


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().lower())
    if not match or match[2] not in _UNITS:
        raise ValueError(f"{text!r} is not a size. Write it like 600MiB, 20GB or 1.5GiB.")
    return int(Decimal(match[1]) * _UNITS[match[2]])


def expand_tokens(text: str) -> int | None:
    """A number with k or m. Contexts are powers of two, so 32k is 32768. None for any other text."""
    match = _SIZE.fullmatch(text.strip().lower())
    return int(Decimal(match[1]) * _UNITS[f"{match[2]}i"]) if match and match[2] in ("k", "m") else None


def format_size(size: int) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size) >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
