"""Keeps what was read from each model's folder, so that it goes with the weights that are loaded."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import trio

from lungfish import model_files
from lungfish.errors import StartupError
from lungfish.settings import ModelSpec

T = TypeVar("T")


@dataclass
class _Reading(Generic[T]):
    value: T
    files: object  # As they were when it was read.
    stamp: str | None  # Of the last weights that it was checked against.


class PerModel(Generic[T]):
    def __init__(self, read: Callable[[ModelSpec], T]) -> None:
        self._read = read
        self._readings: dict[str, _Reading[T]] = {}
        self._locks: dict[str, trio.Lock] = defaultdict(trio.Lock)

    async def get(self, spec: ModelSpec, stamp: str | None = None) -> T:
        """`stamp` is that of the loaded weights, if known. Only a new one has the folder looked at again."""
        async with self._locks[key := spec.model_dump_json()]:
            known = self._readings.get(key)
            if not known or (stamp and stamp != known.stamp):
                self._readings[key] = await trio.to_thread.run_sync(self._refresh, spec, stamp, known)
            return self._readings[key].value

    def _refresh(self, spec: ModelSpec, stamp: str | None, known: _Reading[T] | None) -> _Reading[T]:
        if known and not _replaced(spec, known.files, stamp):
            return _Reading(known.value, known.files, stamp)
        files = model_files.last_writes(spec)
        return _Reading(self._read(spec), files, stamp)


def _replaced(spec: ModelSpec, files: object, stamp: str | None) -> bool:
    """Whether the folder holds other files than those, and a runner has loaded them."""
    with suppress(StartupError, OSError):
        return model_files.last_writes(spec) != files and model_files.stamp(spec) == stamp
    return False
