"""Runs any mlx-lm model on a batch of sequences that each keep their own caches.

The model is called once, so projections, MLPs and experts read their weights once. In place of each layer's cache it
gets a stand-in for the whole batch, and attention is rebound to run row by row. Nothing is padded, and no KV is copied
when a sequence joins or leaves. A model that does more with its cache than the stand-ins offer raises an exception.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models.cache import ArraysCache, CacheList

from lungfish.engine import patches
from lungfish.engine.arrays import joined
from lungfish.engine.forward.batch import Batch, Output, Tap
from lungfish.engine.forward.plain import PlainForward, with_images

_NO_KEYS = mx.array(0)


class BatchedForward(PlainForward):
    """Rows share a call if each has one token or, if it is `wide`, the same number of tokens."""

    steps = "batched"

    def __init__(self, model: nn.Module, wide: bool, replays: bool = False) -> None:
        super().__init__(model, replays)
        self._wide = wide
        self._latent = any("embed_q" in module for module in model.modules())
        self._members: list[list[Any]] = []
        self._stacks: dict[int, _RecurrentRows] = {}  # By the identity of the first sequence's cache.
        patches.route_attention(model)

    def compute(self, batch: Batch, tap: Tap | None) -> Output:
        length = batch.rows[0].length if self._wide else 1
        if len(batch.rows) == 1 or not all(row.length == length and row.wants_logits for row in batch.rows):
            return super().compute(batch, tap)
        caches = [row.state.caches() for row in batch.rows]
        if list(map(id, caches)) != list(map(id, self._members)):
            self.separate()
            self._members = caches
            for states in zip(*(row.state.layers for row in batch.rows), strict=True):
                if states[0].recurrent:
                    self._stacks[id(states[0].cache)] = _RecurrentRows([state.cache for state in states])
        offsets = cache(mx.array)  # Most layers ask for the same ones.
        latent = self._latent and (length == 1 or self.most_absorbed is None)  # The patch attends as others do.
        layers = [self._stand_in(rows, offsets, latent) for rows in zip(*caches, strict=True)]
        recording = self._recording(batch, batch.rows)
        with with_images(self._model, batch.rows), recording.running():
            logits, hidden = self._call(mx.unflatten(self._inputs(batch), 0, (len(caches), length)), layers, tap)
        for stack in self._stacks.values():
            stack.hand_out()
        state = [array for row in batch.rows for array in row.state.side_arrays()]
        return Output(batch.asked(logits), joined(hidden) if hidden else None, state, recording.replay)

    def separate(self) -> None:
        """Gives each sequence its own recurrent state, where it had a view that keeps the whole batch's alive."""
        self._members = []
        while self._stacks:
            self._stacks.popitem()[1].separate()

    def _stand_in(self, rows: Sequence[Any], offsets: Callable[[tuple[int, ...]], mx.array], latent: bool) -> Any:
        if isinstance(rows[0], CacheList):
            parts = zip(*(row.caches for row in rows), strict=True)
            return CacheList(*(self._stand_in(part, offsets, latent) for part in parts))
        if stack := self._stacks.get(id(rows[0])):
            return stack.gathered()
        return _AttentionRows(rows, offsets(tuple(row.offset for row in rows)), latent, _NO_KEYS)


@dataclass(frozen=True)
class _Masks:
    rows: list[Any]


@dataclass(frozen=True)
class _Fetched(patches.RaggedKeys):
    """Stands in for keys and values of unequal lengths, on their way from the cache to attention."""

    rows: list[tuple[Any, Any]]
    caches: Sequence[Any]
    latent: bool

    def attend(
        self, attend: patches.Attend, queries: mx.array, values: Any, cache: Any, scale: float, mask: Any, **rest: Any
    ) -> mx.array:
        pairs = self.rows
        if self.latent:
            masks = [rotary @ pair[1].swapaxes(-1, -2) for rotary, pair in zip(_rows(mask), pairs, strict=True)]
            pairs = [(latent, latent) for latent, _ in pairs]
        else:
            masks = [None] * len(pairs) if mask is None else mask.rows
        rows = zip(_rows(queries), pairs, self.caches, masks, strict=True)
        return mx.concatenate([attend(query, *pair, own, scale, mask, **rest) for query, pair, own, mask in rows])


@dataclass(slots=True)
class _AttentionRows:
    caches: Sequence[Any]
    offset: mx.array
    latent: bool
    keys: mx.array  # A pipeline stage makes these depend on its output, so that evaluating the cache sends it.

    def make_mask(self, *args: Any, **options: Any) -> _Masks | None:
        masks = [row.make_mask(*args, **options) for row in self.caches]
        return _Masks(masks) if any(mask is not None for mask in masks) else None

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[_Fetched, _Fetched | mx.array]:
        rows = zip(self.caches, _rows(keys), _rows(values), strict=True)
        fetched = _Fetched([row.update_and_fetch(*new) for row, *new in rows], self.caches, self.latent)
        # Latent attention multiplies its rotary queries by the second array itself, and passes the product as a mask.
        # An identity brings those queries through to `_Fetched.attend`, which has each row's real array.
        return fetched, mx.eye(values.shape[-1], dtype=values.dtype) if self.latent else fetched


class _RecurrentRows:
    """One layer's recurrent state, stacked. It stays so between steps, and each sequence holds a view of its row."""

    def __init__(self, caches: Sequence[Any]) -> None:
        self._caches = caches
        self._stacked = ArraysCache(len(caches[0].cache))
        self._handed_out: list[list[mx.array]] = [[] for _ in self._stacked.cache]

    def gathered(self) -> Any:
        for slot, handed_out in enumerate(self._handed_out):
            held = [row[slot] for row in self._caches]
            if list(map(id, held)) != list(map(id, handed_out)):
                self._stacked[slot] = _stack(held)
        return self._stacked

    def hand_out(self) -> None:
        for slot, stacked in enumerate(self._stacked.cache):
            if stacked is not None:
                self._handed_out[slot] = _rows(stacked)
                for row, view in zip(self._caches, self._handed_out[slot], strict=True):
                    row[slot] = view

    def separate(self) -> None:
        for row in self._caches:
            row.cache[:] = [array if array is None else mx.contiguous(array) for array in row.cache]
        mx.eval([row.cache for row in self._caches])


def _rows(array: mx.array) -> list[mx.array]:
    return list(mx.split(array, len(array)))


def _stack(rows: list[mx.array | None]) -> mx.array | None:
    """A sequence that has computed nothing has no arrays yet, which means zeros."""
    example = next((row for row in rows if row is not None), None)
    if example is None:
        return None
    return mx.concatenate([mx.zeros_like(example) if row is None else row for row in rows])
