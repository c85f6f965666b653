"""How many tokens the next chunk of prefill gets, from the time that earlier ones took."""

from collections.abc import Iterator
from itertools import chain
from math import isclose, log2

from lungfish.memory.chunks import MAX_CHUNK, MIN_CHUNK
from lungfish.scheduling.chunk_time import ChunkTime, Timing, fit_chunk_time

_FIRST_CHUNK = 256

# How long one chunk may keep a runner from its streams, and from a cancellation or a save.
_SECONDS_BESIDE_STREAMS = 0.4
_SECONDS_ALONE = 2.0
# Where the fixed cost leaves too little of that, a chunk may take this many times the fixed cost.
_FIXED_COSTS_BESIDE_STREAMS = 2
_FIXED_COSTS_ALONE = 4

_GROWTH = 2  # How far a chunk may outgrow those that were timed, on the fit's word alone.
_SHORT_CONTEXT = 4096  # Up to here the context adds little.
_SLOWED = 1.5
_NOISE = 0.12  # A timing this close to the fit is not worth a new one.
_KEPT_OF_A_KIND = 3
_KEPT_KINDS = 16
_FADING = 0.8  # A kind's weight beside the next newer one.


def round_chunk(tokens: float) -> int:
    """Down to a power of two, so that shapes recur."""
    return 1 << int(log2(min(MAX_CHUNK, max(MIN_CHUNK, tokens))))


class ChunkSizer:
    def __init__(self) -> None:
        # By kind, which is a band of context and a size, and the newest last. So one long prompt evicts few others.
        self._timings: dict[tuple[int, int], list[Timing]] = {}
        self._fit: ChunkTime | None = None

    def observe(self, timing: Timing) -> None:
        if any(timing.seconds > _SLOWED * _at_most(timing, given) for given in self._all):
            self._timings.clear()  # The device is hot or shared, which the fit would take for a cost of the context.
        kind = _band(timing.context), round_chunk(timing.tokens)
        expected = self._fit.seconds(timing.tokens, timing.context) if self._fit else 0.0
        if kind not in self._timings or not isclose(expected, timing.seconds, rel_tol=_NOISE):
            self._fit = None
        self._timings[kind] = [*self._timings.pop(kind, []), timing][-_KEPT_OF_A_KIND:]
        if len(self._timings) > _KEPT_KINDS:
            del self._timings[next(iter(self._timings))]

    def size(self, context: int, beside_streams: bool, known_rate: float = 0.0) -> int:
        """For a chunk that follows `context` tokens. Until one is timed, it goes by the `known_rate`, if any."""
        seconds = _SECONDS_BESIDE_STREAMS if beside_streams else _SECONDS_ALONE
        if not self._timings:
            return round_chunk((known_rate * seconds or _FIRST_CHUNK) * _discount(0, context))
        fit = self._fit = self._fit or self._refit()
        fixed_costs = _FIXED_COSTS_BESIDE_STREAMS if beside_streams else _FIXED_COSTS_ALONE
        allowed = max(seconds, fixed_costs * fit.seconds(0, context))
        size = round_chunk(self._proven(context, seconds))
        while size > MIN_CHUNK and fit.seconds(size, context) > allowed:
            size //= 2
        if size < MAX_CHUNK and [tokens for band, tokens in self._timings if band == _band(context)] == [size]:
            # Only a second size can tell whether the time goes to the fixed cost.
            return size // 2 if size > MIN_CHUNK else 2 * size
        return size

    def _refit(self) -> ChunkTime:
        aged = [(each, _FADING**age) for age, kind in enumerate(reversed(self._timings.values())) for each in kind]
        return fit_chunk_time([timing for timing, _ in aged], [weight for _, weight in aged])

    def _proven(self, context: int, seconds: float) -> float:
        """The most tokens that a timed chunk speaks for. macOS ends GPU work that runs for too long."""
        return max(
            each.tokens * max(_GROWTH, seconds / each.seconds) * _discount(each.end, context) for each in self._all
        )

    @property
    def _all(self) -> Iterator[Timing]:
        return chain.from_iterable(self._timings.values())


def _at_most(chunk: Timing, given: Timing) -> float:
    """The seconds that a chunk can take on a device that is as fast as it was for another."""
    return given.seconds * max(1, chunk.tokens / given.tokens) * max(1, chunk.end / given.end)


def _discount(timed_at: int, context: int) -> float:
    """At worst, a chunk's time grows in proportion to its context."""
    return min(1.0, max(timed_at, _SHORT_CONTEXT) / max(1, context))


def _band(context: int) -> int:
    """Contexts within a factor of two, and all the short ones."""
    return (context // _SHORT_CONTEXT).bit_length()
