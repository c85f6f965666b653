"""Keeps what was read from each model's folder, so that it goes with the weights that are loaded."""

from collections import defaultdict
from collections.abc import Callable
from typing import Generic, TypeVar

import trio

from lungfish.settings import ModelSpec

T = TypeVar("T")


class PerModel(Generic[T]):
    def __init__(self, read: Callable[[ModelSpec], T]) -> None:
        self._read = read
        self._values: dict[str, T] = {}
        self._stamps: dict[str, str] = {}
        self._locks: dict[str, trio.Lock] = defaultdict(trio.Lock)

    async def get(self, spec: ModelSpec, stamp: str | None = None) -> T:
        """`stamp` is that of the loaded weights, if known. Only a change of it has the folder read again."""
        async with self._locks[key := spec.model_dump_json()]:
            if stamp and self._stamps.setdefault(key, stamp) != stamp:
                self._stamps[key] = stamp
                self._values.pop(key, None)
            if key not in self._values:
                self._values[key] = await trio.to_thread.run_sync(self._read, spec)
            return self._values[key]
