"""Which of a model's caches hold what, found by tracing the model and not by its name."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import mlx.core as mx
import structlog
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, QuantizedKVCache, RotatingKVCache, make_prompt_cache

from lungfish.cache.entry import BLOCK
from lungfish.engine.state import pages
from lungfish.engine.state.live import State
from lungfish.engine.state.pages import Cache
from lungfish.engine.state.snapshot import OpaqueError

log = structlog.get_logger()

_GROUP_SIZES = (64, 32)
# Models take different paths for one token and for several.
_TRACE = ([[1, 2]], [[3]])
_TRACED_TOKENS = 3


class Layout:
    """Make it once the model has its final dtype. Caches are numbered in order, with each `CacheList` opened up."""

    def __init__(self, model: Any, kv_bits: int = 16) -> None:
        self._model = model
        self.kv_bits = kv_bits
        plain = self._trace({})
        # A subclass may carry more state, and a layer that shares another's KV may leave its own cache unused.
        self._paged = [n for n, cache in enumerate(plain) if type(cache) is KVCache and cache.offset == _TRACED_TOKENS]
        self._group_sizes = self._quantisable(plain) if kv_bits < 16 else {}
        traced = self._trace(self._group_sizes) if self._group_sizes else plain
        # One paged layer after another: its arrays, with no tokens in them.
        self.shapes = [pages.blank(pages.pages_of(traced[number]), 0) for number in self._paged]
        self.kv_per_token = sum(pages.nbytes(pages.blank(shapes, BLOCK)) for shapes in self.shapes) // BLOCK
        other = {type(cache) for number, cache in enumerate(traced) if number not in self._paged}
        self.trims = other <= {RotatingKVCache}  # Whether all but one token of a step can always be taken back.
        self.reuse: Literal["anywhere", "checkpoints", "never"] = "checkpoints" if other else "anywhere"
        if not other <= {RotatingKVCache, ArraysCache} and not self._survives_a_snapshot():
            self.reuse = "never"
            log.warning(
                "the prompt cache is off: this model's state cannot be copied",
                caches=sorted(kind.__name__ for kind in other),
            )

    @property
    def quantised_layers(self) -> int:
        return len(self._group_sizes)

    def describe(self) -> str:
        """All that decides whether one runner's entries fit another's caches."""
        arrays = [[(str(page.dtype), page.shape) for page in shapes] for shapes in self.shapes]
        return repr((self._paged, arrays, self._group_sizes, self.kv_bits if self._group_sizes else 16))

    def new_state(self) -> State:
        caches = self._make_caches(self._group_sizes)
        leaves = list(_leaves(caches))
        paged = set(self._paged)
        other = [cache for number, cache in enumerate(leaves) if number not in paged]
        return State(caches, [leaves[number] for number in self._paged], other, self.shapes)

    def _make_caches(self, group_sizes: Mapping[int, int]) -> list[Cache]:
        caches = list(make_prompt_cache(self._model))
        swaps = {
            id(cache): QuantizedKVCache(group_sizes[number], self.kv_bits)
            for number, cache in enumerate(_leaves(caches))
            if number in group_sizes
        }
        return [_swapped(cache, swaps) for cache in caches]

    def _trace(self, group_sizes: Mapping[int, int]) -> list[Cache]:
        """Builds two steps' graphs and evaluates neither, which is enough for shapes and for refusals."""
        caches = self._make_caches(group_sizes)
        for tokens in _TRACE:
            self._model(mx.array(tokens), cache=caches)
        return list(_leaves(caches))

    def _quantisable(self, plain: list[Cache]) -> dict[int, int]:
        """The group size of each layer whose attention takes quantised KV."""
        chosen = {number: size for number in self._paged if (size := _group_size(plain[number]))}
        if not self._takes(chosen):
            chosen = {number: size for number, size in chosen.items() if self._takes({number: size})}
            chosen = chosen if self._takes(chosen) else {}
        if not chosen or len(chosen) < len(self._paged):
            log.warning(
                f"--kv-bits {self.kv_bits} applies to {len(chosen)} of {len(self._paged)} full-attention layers."
                " The others keep their precision: their attention cannot read quantised KV, or their head size is"
                f" not a multiple of {_GROUP_SIZES[-1]}."
            )
        return chosen

    def _takes(self, group_sizes: Mapping[int, int]) -> bool:
        try:
            self._trace(group_sizes)
        except (AttributeError, IndexError, NotImplementedError, TypeError, ValueError):
            return False
        return True

    def _survives_a_snapshot(self) -> bool:
        """Whether a copy of the state goes on exactly as the original does."""
        original, copy = self.new_state(), self.new_state()
        first, second = (mx.array(tokens) for tokens in _TRACE)
        self._model(first, cache=original.caches)
        original.computed = first.size
        try:
            copy.rewind(original.mark())
        except OpaqueError:
            return False
        for source, target in zip(original.paged, copy.paged, strict=True):
            pages.install(target, pages.join([pages.pages_of(source)]))
        return all(
            mx.array_equal(self._model(tokens, cache=original.caches), self._model(tokens, cache=copy.caches)).item()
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
    features = [page.shape[-1] for page in pages.pages_of(cache)]
    return next((size for size in _GROUP_SIZES if all(count and count % size == 0 for count in features)), None)
