"""Which of a model's caches hold what, found by tracing the model and not by its name."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

import mlx.core as mx
import structlog
from mlx_lm.models.cache import CacheList, KVCache, QuantizedKVCache, make_prompt_cache

from lungfish.engine.state import kv
from lungfish.engine.state.kinds import FullKV, kind_of
from lungfish.engine.state.kv import Cache
from lungfish.engine.state.sequence import State
from lungfish.engine.state.snapshot import OpaqueError

log = structlog.get_logger()

_GROUP_SIZES = (64, 32)
# Models take different paths for one token and for several.
_TRACE = ([[1, 2]], [[3]])
_TRACED_TOKENS = 3


class Layout:
    """Make it once the model has its final dtype. Caches are numbered in order, with each `CacheList` opened up.

    `positions` is the most tokens that a sequence can have, for a model that looks its positions up in a table.
    """

    def __init__(self, model: Any, kv_bits: int = 16, positions: int | None = None) -> None:
        self._model = model
        self.kv_bits = kv_bits
        self.positions = positions
        plain = self._trace({})
        self._kinds = kinds = [kind_of(cache, _TRACED_TOKENS) for cache in plain]
        self._full_attention = [number for number, kind in enumerate(kinds) if issubclass(kind, FullKV)]
        self.group_sizes = self._quantisable(plain) if kv_bits < 16 else {}
        traced = self._trace(self.group_sizes) if self.group_sizes else plain
        self._likes = [kind.shapes_in(cache) for kind, cache in zip(kinds, traced, strict=True)]
        self.kv_shapes = [self._likes[number] for number in self._full_attention]  # With no tokens in them.

        state = self.new_state()
        self.kv_per_token = sum(layer.size().per_token for layer in state.full_attention)
        self.widest_window = max((layer.size().window or 0 for layer in state.layers), default=0)
        self.commits_part = all(kind.commits_part for kind in kinds)
        self.opaque = any(kind.opaque for kind in kinds)
        self.reuse: Literal["anywhere", "checkpoints", "never"] = "checkpoints" if state.needs_snapshots else "anywhere"
        if self.opaque and not self._survives_a_snapshot():
            self.reuse = "never"
            classes = {type(layer.cache).__name__ for layer in state.layers if layer.opaque}
            log.warning("the prompt cache is off: this model's state cannot be copied", caches=sorted(classes))

    def describe(self) -> str:
        """The form of the KV. Setups are named by this text, so a change to it makes every stored entry a miss."""
        arrays = [[(str(array.dtype), array.shape) for array in shapes] for shapes in self.kv_shapes]
        return repr((self._full_attention, arrays, self.group_sizes, self.kv_bits if self.group_sizes else 16))

    def new_state(self) -> State:
        caches = self._make_caches(self.group_sizes)
        layers = zip(self._kinds, _leaves(caches), self._likes, strict=True)
        return State(caches, [kind(cache, like) for kind, cache, like in layers], self.positions)

    def _make_caches(self, group_sizes: Mapping[int, int]) -> list[Cache]:
        caches = list(make_prompt_cache(self._model))
        swaps = {
            id(cache): QuantizedKVCache(group_sizes[number], self.kv_bits)
            for number, cache in enumerate(_leaves(caches))
            if number in group_sizes
        }
        return [_swapped(cache, swaps) for cache in caches]

    def _trace(self, group_sizes: Mapping[int, int]) -> list[Cache]:
        """Builds two steps' graphs and evaluates neither, which is enough to find shapes and errors."""
        caches = self._make_caches(group_sizes)
        for tokens in _TRACE:
            self._model(mx.array(tokens), cache=caches)
        return list(_leaves(caches))

    def _quantisable(self, plain: list[Cache]) -> dict[int, int]:
        """The group size of each layer whose attention takes quantised KV."""
        chosen = {number: size for number in self._full_attention if (size := _group_size(plain[number]))}
        if not self._runs_with(chosen):
            chosen = {number: size for number, size in chosen.items() if self._runs_with({number: size})}
            chosen = chosen if self._runs_with(chosen) else {}
        if not chosen or len(chosen) < len(self._full_attention):
            log.warning(
                f"--kv-bits {self.kv_bits} applies to {len(chosen)} of {len(self._full_attention)} full-attention"
                " layers. The others keep their precision: their attention cannot read quantised KV, or their head"
                f" size is not a multiple of {_GROUP_SIZES[-1]}."
            )
        return chosen

    def _runs_with(self, group_sizes: Mapping[int, int]) -> bool:
        try:
            self._trace(group_sizes)
        except (AttributeError, IndexError, NotImplementedError, TypeError, ValueError):
            return False
        return True

    def _survives_a_snapshot(self) -> bool:
        """Whether a copy of the state goes on exactly as the original does."""
        original, copy = self.new_state(), self.new_state()
        first, second = (mx.array(tokens) for tokens in _TRACE)
        original.begin(first.size)
        self._model(first, cache=original.caches())
        original.commit(first.size)
        for source, target in zip(original.full_attention, copy.full_attention, strict=True):
            target.fill([source.arrays()], spare=0)
        try:
            copy.resume(original.computed, original.capture())
        except OpaqueError:
            return False
        return all(
            mx.array_equal(*(self._model(tokens, cache=state.caches()) for state in (original, copy))).item()
            for tokens in (second, first)
        )


def _leaves(caches: list[Cache]) -> Iterator[Cache]:
    for cache in caches:
        if type(cache) is CacheList:
            yield from _leaves(list(cache.caches))
        elif cache is not None:
            yield cache


def _swapped(cache: Cache, swaps: Mapping[int, Cache]) -> Cache:
    if type(cache) is CacheList:
        return CacheList(*(_swapped(inner, swaps) for inner in cache.caches))
    return swaps.get(id(cache), cache)


def _group_size(cache: Cache) -> int | None:
    if type(cache) is not KVCache:  # `QuantizedKVCache` stands in for no other class.
        return None
    features = [array.shape[-1] for array in kv.of(cache)]
    return kv_group_size(features)


def kv_group_size(features: Collection[int]) -> int | None:
    """For quantising arrays of those widths."""
    return next((size for size in _GROUP_SIZES if all(count and count % size == 0 for count in features)), None)
