"""The kinds of state that a layer can keep. Each wraps one of mlx-lm's caches, so that the plain model can run on it.

A cache that no kind wraps runs as `Opaque`. A kind of its own gives it an exact size and smaller snapshots. To add one,
subclass `KVState` or `LayerState`, set `cache_class`, write `size` and `invent`, and list it in `KINDS`. Subclass
`FullKV` only if the cache keeps every token, since that is stored block by block and all others as snapshots.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

from lungfish.engine import patches
from lungfish.engine.arrays import materialise, nbytes, on_cpu
from lungfish.engine.state import kv
from lungfish.engine.state.kv import KV, Cache, Make
from lungfish.engine.state.snapshot import OpaqueError, arrays_in, from_outline, outline_of


@dataclass(frozen=True)
class Size:
    """In bytes."""

    fixed: int = 0
    per_token: int = 0
    window: int | None = None  # The most tokens that are kept.


class Borrower(Protocol):
    """What holds a layer's arrays in its place, as a `Stack` does."""

    def hand_out(self) -> None:
        """Has the layer `hold` views of them."""

    def separate(self) -> None:
        """Has it `hold` arrays of its own."""


class LayerState:
    """`like` are arrays of the shapes and types that the cache holds. They are never evaluated."""

    cache_class: ClassVar[type]
    commits_part: ClassVar[bool] = False  # Whether `commit` can keep only the first tokens of a step.
    opaque: ClassVar[bool] = False  # If so it cannot `invent`, and its growth and its snapshots are tested at start-up.

    def __init__(self, cache: Cache, like: list[Any]) -> None:
        self._cache = cache
        self.like = like
        self._borrower: Borrower | None = None

    @property
    def cache(self) -> Cache:
        if self._borrower:
            self._borrower.hand_out()
        return self._cache

    @classmethod
    def wraps(cls, traced: Cache, tokens: int) -> bool:
        """Given a cache that the model has been traced on, with that many tokens."""
        return type(traced) is cls.cache_class  # A subclass may hold more.

    @classmethod
    def shapes_in(cls, traced: Cache) -> list[Any]:
        """What `like` is, given a cache that the model has been traced on."""
        return [mx.zeros(array.shape, array.dtype) for array in cls(traced, []).arrays()]

    @property
    def needs_snapshots(self) -> bool:
        """Whether an earlier position can be had only from a snapshot taken there."""
        return not isinstance(self, FullKV)

    @property
    def recurrent(self) -> bool:
        """If so, a batch stacks the sequences' arrays, and the layer's scratch does not grow with the context."""
        return isinstance(self._cache, ArraysCache)

    def arrays(self) -> list[mx.array]:
        return list(arrays_in(vars(self.cache) if hasattr(self.cache, "__dict__") else self.cache.state))

    def size(self) -> Size:
        return Size(fixed=nbytes(arrays_in(self.like)))

    def commit(self, position: int) -> None:
        """Ends a step, with the state of the tokens before `position`."""

    def snapshot(self, arrays: list[mx.array]) -> Any:
        """An outline for `restore`, whose arrays it adds to `arrays`. Raises OpaqueError."""
        return outline_of(self._attributes(), arrays)

    def restore(self, outline: Any, arrays: list[mx.array]) -> None:
        self.cache.__dict__.update(from_outline(outline, arrays))

    def compact(self) -> list[mx.array]:
        """Once these are evaluated it holds no more than a snapshot would.

        A chunk leaves all its tokens in a window, and behind a convolution's view of its last few inputs.
        """
        arrays: list[mx.array] = []
        try:
            self.restore(self.snapshot(arrays), arrays)
        except OpaqueError:
            return []
        return arrays

    def invent(self, position: int, make: Make) -> None:
        """Takes on made-up values, as if that many tokens had been computed."""
        raise NotImplementedError

    def writable(self) -> list[mx.array]:
        """Needed only for a back end's own op, which writes in place unseen by MLX. No write may show elsewhere."""
        raise NotImplementedError

    def mark_shared(self) -> None:
        """Others may refer to its arrays from now on."""

    def held(self) -> list[mx.array]:
        """Needed only for a step on MLX's ops, which gives their successors to `hold`."""
        raise NotImplementedError

    def hold(self, arrays: list[mx.array]) -> None:
        raise NotImplementedError

    def lend(self, borrower: Borrower) -> None:
        """Lets go of its arrays. It asks the borrower for them whenever its cache is used."""
        self._borrower = borrower
        self.hold([])

    def end_loan(self) -> None:
        self._borrower = None

    def recall(self) -> None:
        """Afterwards its arrays are its own."""
        if self._borrower:
            self._borrower.separate()

    def _attributes(self) -> dict[str, Any]:
        """What a snapshot holds. Override it to leave out what the model will not read again."""
        return dict(vars(self.cache))


class KVState(LayerState):
    """What the kinds that hold keys and values have in common."""

    @classmethod
    def shapes_in(cls, traced: Cache) -> list[Any]:
        return kv.blank(kv.of(traced), 0)

    def size(self) -> Size:
        return Size(per_token=nbytes(kv.blank(self.like, 1)))


class FullKV(KVState):
    """Keys and values of every token, plain or quantised. A step only appends, so shared arrays need no copy."""

    cache_class = KVCache
    commits_part = True

    @classmethod
    def wraps(cls, traced: Cache, tokens: int) -> bool:
        # A layer that shares another's KV may leave its own cache unused.
        return super().wraps(traced, tokens) and traced.offset == tokens

    def arrays(self) -> list[mx.array]:
        return kv.of(self.cache)

    def reserve(self, capacity: int) -> None:
        """Makes room for that many tokens in all."""
        if (missing := capacity - kv.length(self.arrays())) > 0:
            self.recall()
            old = self.arrays()
            self.fill([old] if old else [], missing)
            # Waiting frees the old buffers before the next layer grows. A GPU makes the first ones in the first step.
            wait = bool(old) or on_cpu()
            del old
            if wait:
                materialise(self.arrays())

    def fill(self, parts: list[KV], spare: int) -> None:
        """Takes those runs of tokens, joined, with room for `spare` more."""
        kv.install(self.cache, kv.join([*parts, kv.blank(self.like, spare)] if spare else parts))

    def commit(self, position: int) -> None:
        self._cache.offset = position

    def invent(self, position: int, make: Make) -> None:
        kv.install(self.cache, kv.blank(self.like, kv.length(self.arrays()), make))

    def writable(self) -> list[mx.array]:
        return self.arrays()

    def held(self) -> list[mx.array]:
        return self.arrays()

    def hold(self, arrays: list[mx.array]) -> None:
        if arrays:
            kv.install(self._cache, arrays)
        else:
            self._cache.keys = self._cache.values = None


class Window(KVState):
    """Keys and values of the last few tokens.

    mlx-lm keeps them in a ring. A back end's own op gets them in order with room after them, and appends as to full KV.
    """

    cache_class = RotatingKVCache
    commits_part = True
    span: range | None = None  # The positions that those buffers have a place for, while it has any.

    def __init__(self, cache: Cache, like: list[Any]) -> None:
        super().__init__(cache, like)
        self._buffers: KV = []
        self._end = 0

    @property
    def cache(self) -> Cache:
        if self.span is not None:
            patches.fill_window(self._cache, kv.view(self._buffers, 0, self._end - self.span.start), self._end)
        return self._cache

    def arrays(self) -> list[mx.array]:
        return self._buffers or super().arrays()

    def size(self) -> Size:
        return replace(super().size(), window=self._cache.max_size)

    def slide(self, position: int, room: int) -> None:
        """Moves the window that ends there into new buffers, with room for that many tokens more."""
        start = max(0, position - self._cache.max_size)
        if self.span is not None:
            kept = kv.view(self._buffers, start - self.span.start, position - self.span.start)
        else:
            kept = patches.ordered_window(self._cache) if position else []
        self._buffers = kv.join([*filter(None, [kept]), kv.blank(self.like, room)])
        self.span, self._end = range(start, position + room), position
        self._cache.keys = self._cache.values = None
        del kept
        materialise(self._buffers)  # Waiting frees the old buffers before the next layer moves.

    def reaches(self, position: int) -> bool:
        """Whether its buffers still hold the window that ends there."""
        return self.span is not None and max(0, position - self._cache.max_size) >= self.span.start

    def commit(self, position: int) -> None:
        if self.span is not None:
            if not self.reaches(position):
                raise ValueError(f"this window cannot be cut back to {position} tokens")
            self._end = position
        elif self._cache.offset > position:
            patches.trim_window(self._cache, position)

    def restore(self, outline: Any, arrays: list[mx.array]) -> None:
        self.recall()
        super().restore(outline, arrays)

    def compact(self) -> list[mx.array]:
        return super().compact() if self.span is None else []

    def invent(self, position: int, make: Make) -> None:
        self.recall()
        if self.like:
            patches.fill_window(self._cache, kv.blank(self.like, min(position, self._cache.max_size), make), position)

    def writable(self) -> list[mx.array]:
        return self._buffers

    def recall(self) -> None:
        self._cache, self.span, self._buffers = self.cache, None, []

    def _attributes(self) -> dict[str, Any]:
        return super()._attributes() | ({} if self._cache.keys is None else patches.window_attributes(self._cache))


class Recurrent(LayerState):
    """Arrays of a fixed size that change at every token. Before the first there are none, which means zeros."""

    cache_class = ArraysCache
    _shared = True

    @classmethod
    def shapes_in(cls, traced: Cache) -> list[Any]:
        return [None if array is None else mx.zeros(array.shape, array.dtype) for array in traced.cache]

    def invent(self, position: int, make: Make) -> None:
        self.cache.cache = [None if like is None else make(like.shape, like.dtype) for like in self.like]

    def compact(self) -> list[mx.array]:
        return super().compact() if self._shared else []

    def writable(self) -> list[mx.array]:
        if self._shared:
            self.cache.cache = [
                mx.zeros(like.shape, like.dtype) if array is None else mx.asarray(array, copy=True)
                for array, like in zip(self.cache.cache, self.like, strict=True)
            ]
            self._shared = False
        return list(self.cache.cache)

    def mark_shared(self) -> None:
        self._shared = True

    def held(self) -> list[mx.array]:
        pairs = zip(self.cache.cache, self.like, strict=True)
        return [mx.zeros(like.shape, like.dtype) if array is None else array for array, like in pairs]

    def hold(self, arrays: list[mx.array]) -> None:
        self._cache.cache = list(arrays) or [None] * len(self.like)


class Opaque(LayerState):
    """A cache of any other class. It can be copied if it holds only arrays and plain values."""

    opaque = True

    def _attributes(self) -> dict[str, Any]:
        kind = type(self.cache)
        if not hasattr(self.cache, "__dict__") or any(getattr(base, "__slots__", ()) for base in kind.__mro__):
            raise OpaqueError(f"{kind.__name__} hides its attributes")
        return super()._attributes()


KINDS: list[type[LayerState]] = [FullKV, Window, Recurrent]


def kind_of(traced: Cache, tokens: int) -> type[LayerState]:
    return next((kind for kind in KINDS if kind.wraps(traced, tokens)), Opaque)
