"""A stock of memory that a runner shares with other programs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pool:
    name: str
    total: int
    available: int
