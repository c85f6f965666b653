"""The state of one running sequence."""

import mlx.core as mx
from mlx_lm.models.cache import RotatingKVCache

from lungfish.cache.entry import whole_blocks
from lungfish.engine.state import pages
from lungfish.engine.state.pages import Cache, Pages
from lungfish.engine.state.snapshot import Snapshot, apply, arrays_in, capture


class State:
    """Whoever runs the model on `caches` adds the number of tokens to `computed`."""

    def __init__(self, caches: list[Cache], paged: list[Cache], other: list[Cache], shapes: list[Pages]) -> None:
        self.caches = caches  # As the model takes them. `paged` and `other` are the same objects, sorted by kind.
        self.paged = paged
        self.other = other
        self.computed = 0
        self.snapshots: dict[int, Snapshot] = {}
        self._shapes = shapes

    def arrays(self) -> list[mx.array]:
        """Evaluate these on every step: an array left lazy keeps its whole history alive."""
        return [page for cache in self.paged for page in pages.pages_of(cache)] + self._other_arrays()

    def _other_arrays(self) -> list[mx.array]:
        return list(arrays_in([vars(cache) if hasattr(cache, "__dict__") else cache.state for cache in self.other]))

    @property
    def other_bytes(self) -> int:
        return pages.nbytes(self._other_arrays())

    @property
    def capacity(self) -> int:
        """The tokens that the KV buffers have room for."""
        return pages.length(pages.pages_of(self.paged[-1])) if self.paged else 0

    def reserve(self, tokens: int) -> None:
        """Grows the KV buffers to the first block boundary that holds `tokens`. Only one layer is ever held twice."""
        capacity = whole_blocks(tokens)
        if capacity <= self.capacity:
            return
        for cache, shapes in zip(self.paged, self._shapes, strict=True):
            # A GPU makes a sequence's first buffers as part of its first step.
            if _grow(cache, shapes, capacity) or pages.on_cpu():
                pages.settle(pages.pages_of(cache))

    def snapshot(self) -> None:
        """Copies the state that cannot be cut back, for a checkpoint that will end at `computed`."""
        if self.other:
            self.snapshots[self.computed] = snapshot = self.mark()
            mx.eval(snapshot.arrays)

    def forget(self, position: int) -> None:
        self.snapshots.pop(position, None)

    def mark(self) -> Snapshot:
        """A point that `rewind` can go back to, in any kind of state that can be reused."""
        return capture(self.other, self.computed)

    def rewind(self, mark: Snapshot) -> None:
        apply(mark, self.other)
        self._go_back_to(mark.position)

    def can_trim(self, tokens: int) -> bool:
        """A full window can give back all but one of the tokens of its last step, and recurrent state none."""
        return tokens == 0 or (tokens <= self.computed and all(_can_trim(cache, tokens) for cache in self.other))

    def trim(self, tokens: int) -> None:
        if not self.can_trim(tokens):
            raise ValueError(f"this state cannot be cut back by {tokens} tokens")
        if tokens:
            for window in self.other:
                window.trim(tokens)
                pages.install(window, pages.view(pages.pages_of(window), 0, window._idx))
            self._go_back_to(self.computed - tokens)

    def _go_back_to(self, position: int) -> None:
        self.computed = position
        for cache in self.paged:
            cache.offset = position
        self.snapshots = {at: snapshot for at, snapshot in self.snapshots.items() if at <= position}

    def free(self) -> None:
        """Lets go of every buffer, even if someone still refers to this object."""
        for held in (self.caches, self.paged, self.other, self.snapshots):
            held.clear()


def _grow(cache: Cache, shapes: Pages, capacity: int) -> bool:
    """Tells whether there are old buffers, which evaluating the new ones will free."""
    old = pages.pages_of(cache)
    if (missing := capacity - pages.length(old)) > 0:
        pages.install_with_room(cache, [old] if old else [], old or shapes, missing)
    return bool(old)


def _can_trim(cache: Cache, tokens: int) -> bool:
    return type(cache) is RotatingKVCache and cache._idx - tokens >= min(cache.offset - tokens, cache.max_size)
