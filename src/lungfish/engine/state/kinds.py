"""The kinds of state that a layer can keep. Each wraps one of mlx-lm's caches, so that the plain model can run on it.

A back end's own step writes state in place, where MLX does not see it. It gets the arrays from `writable`, which never
gives one whose changing would be seen elsewhere.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

from lungfish.engine import patches
from lungfish.engine.arrays import materialise, nbytes, on_cpu
from lungfish.engine.state import kv
from lungfish.engine.state.kv import KV, Cache, Make
from lungfish.engine.state.snapshot import OpaqueError, arrays_in, filled, outline_of


@dataclass(frozen=True)
class Size:
    """In bytes."""

    fixed: int = 0
    per_token: int = 0
    window: int | None = None  # The most tokens that are kept.


class LayerState:
    """`like` are arrays of the shapes and types that the cache holds. They are never evaluated."""

    needs_snapshots: ClassVar[bool] = True  # Whether an earlier position can be had only from a snapshot taken there.
    commits_part: ClassVar[bool] = False  # Whether `commit` can keep only the first tokens of a step.

    def __init__(self, cache: Cache, like: list[Any]) -> None:
        self.cache = cache
        self.like = like

    @classmethod
    def shapes_in(cls, traced: Cache) -> list[Any]:
        """What `like` is, given a cache that the model has been traced on."""
        return [mx.zeros(array.shape, array.dtype) for array in cls(traced, []).arrays()]

    def arrays(self) -> list[mx.array]:
        return list(arrays_in(vars(self.cache) if hasattr(self.cache, "__dict__") else self.cache.state))

    def size(self) -> Size:
        return Size(fixed=nbytes(arrays_in(self.like)))

    def reserve(self, capacity: int) -> None:
        """Makes room for that many tokens in all, if the kind grows by design."""

    def commit(self, position: int) -> None:
        """Ends a step, with the state of the tokens before `position`."""

    def snapshot(self, arrays: list[mx.array]) -> Any:
        """An outline for `restore`, whose arrays it adds to `arrays`. Raises OpaqueError."""
        return outline_of(self._attributes(), arrays)

    def restore(self, outline: Any, arrays: list[mx.array]) -> None:
        self.cache.__dict__.update(filled(outline, arrays))

    def shed(self) -> list[mx.array]:
        """Once these are evaluated it holds no more than a snapshot would. Raises OpaqueError."""
        arrays: list[mx.array] = []
        self.restore(self.snapshot(arrays), arrays)
        return arrays

    def invent(self, position: int, make: Make) -> None:
        """Takes on made-up values, as if that many tokens had been computed."""
        raise NotImplementedError

    def writable(self) -> list[mx.array]:
        raise NotImplementedError

    def disown(self) -> None:
        """Says that its arrays may be shared from now on."""

    def _attributes(self) -> dict[str, Any]:
        return dict(vars(self.cache))


class FullKV(LayerState):
    """Keys and values of every token, plain or quantised. A step writes only past those that anyone else can see."""

    needs_snapshots = False
    commits_part = True

    @classmethod
    def shapes_in(cls, traced: Cache) -> list[Any]:
        return kv.blank(kv.of(traced), 0)

    def arrays(self) -> list[mx.array]:
        return kv.of(self.cache)

    def size(self) -> Size:
        return Size(per_token=nbytes(kv.blank(self.like, 1)))

    def reserve(self, capacity: int) -> None:
        old = self.arrays()
        if (missing := capacity - kv.length(old)) > 0:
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
        self.cache.offset = position

    def invent(self, position: int, make: Make) -> None:
        kv.install(self.cache, kv.blank(self.like, kv.length(self.arrays()), make))

    def writable(self) -> list[mx.array]:
        return self.arrays()


class Window(LayerState):
    """Keys and values of the last few tokens."""

    commits_part = True

    @classmethod
    def shapes_in(cls, traced: Cache) -> list[Any]:
        return kv.blank(kv.of(traced), 0)

    def size(self) -> Size:
        return Size(per_token=nbytes(kv.blank(self.like, 1)), window=self.cache.max_size)

    def commit(self, position: int) -> None:
        if self.cache.offset > position:
            patches.trim_window(self.cache, position)

    def invent(self, position: int, make: Make) -> None:
        if self.like:
            keys, values = kv.blank(self.like, min(position, self.cache.max_size), make)
            patches.fill_window(self.cache, keys, values, position)

    def _attributes(self) -> dict[str, Any]:
        return super()._attributes() | ({} if self.cache.keys is None else patches.window_attributes(self.cache))


class Recurrent(LayerState):
    """Arrays of a fixed size that change at every token. Before the first there are none, which means zeros."""

    _owned = False

    @classmethod
    def shapes_in(cls, traced: Cache) -> list[Any]:
        return [None if array is None else mx.zeros(array.shape, array.dtype) for array in traced.cache]

    def invent(self, position: int, make: Make) -> None:
        self.cache.cache = [None if like is None else make(like.shape, like.dtype) for like in self.like]

    def shed(self) -> list[mx.array]:
        return [] if self._owned else super().shed()

    def writable(self) -> list[mx.array]:
        if not self._owned:
            self.cache.cache = [
                mx.zeros(like.shape, like.dtype) if array is None else mx.asarray(array, copy=True)
                for array, like in zip(self.cache.cache, self.like, strict=True)
            ]
            self._owned = True
        return list(self.cache.cache)

    def disown(self) -> None:
        self._owned = False


class Opaque(LayerState):
    """A cache of any other class. It can be copied if it holds only arrays and plain values, and nothing more."""

    def _attributes(self) -> dict[str, Any]:
        kind = type(self.cache)
        if not hasattr(self.cache, "__dict__") or any(getattr(base, "__slots__", ()) for base in kind.__mro__):
            raise OpaqueError(f"{kind.__name__} hides its attributes")
        return super()._attributes()


def kind_of(traced: Cache, tokens: int) -> type[LayerState]:
    """Of a cache that has been traced on that many tokens. It goes by exact class, since a subclass may hold more."""
    # A layer that shares another's KV may leave its own cache unused.
    if type(traced) is KVCache and traced.offset == tokens:
        return FullKV
    return {RotatingKVCache: Window, ArraysCache: Recurrent}.get(type(traced), Opaque)
