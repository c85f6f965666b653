"""Chooses how much each sequence drafts, from how often drafts are right and what steps have cost. Pure.

This is the engine's only choice that depends on timing.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import log2
from statistics import median_low
from typing import NamedTuple

from lungfish.memory.chunks import MIN_CHUNK, MOST_DEPTH

DEPTHS = (0, 1, 2, 3, 4, 5, MOST_DEPTH)  # Passes of the drafter in one round.
COPIES = (0, 1, 3, 7, 15)  # Tokens from prompt lookup.
_LEAST_CHANCE = 0.1  # Of a drafted token being reached and right.
_LEAST_SPEEDUP = 1.05
_CONTEXT_STEP = 4096  # Costs are learnt anew when a batch's tokens pass this, and each time that they double.
_PROBE_SHARE = 0.01  # Of the time, that may go to trying again what did not pay.
_PROBE_STEPS = 16, 512
_HOPE = 0.9


class Odds(NamedTuple):
    """One sequence's prospects. Each chance is that of one more drafted token being right."""

    lookup: float
    drafter: float
    room: int  # The widest step that it may take.
    weight: int = 1  # The memory that each drafted token takes, in plain ones.


@dataclass(frozen=True)
class Choice:
    """Each sequence's tokens from prompt lookup, or else from the drafter."""

    copied: tuple[int, ...]
    drafted: tuple[int, ...]
    widths: tuple[int, ...]  # With the last known token, and any padding.
    probe: bool = False

    @property
    def depth(self) -> int:
        return max(self.drafted)

    @property
    def lengths(self) -> list[int]:
        return list(map(max, self.copied, self.drafted))

    def cut_to(self, depth: int) -> "Choice":
        """Where rows are not padded."""
        drafted = tuple(min(depth, length) for length in self.drafted)
        return replace(
            self, drafted=drafted, widths=tuple(1 + max(pair) for pair in zip(self.copied, drafted, strict=True))
        )


class _Size(NamedTuple):
    """What the cost of a step depends on."""

    depth: int = 0
    extra: float = 0  # Tokens beyond one for each sequence, to the nearest half of a doubling.

    @classmethod
    def of(cls, choice: Choice | None) -> "_Size":
        if not choice:
            return cls()
        return cls(choice.depth, 2 ** (round(2 * log2(sum(choice.widths) - len(choice.widths))) / 2))


@dataclass
class _Timing:
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    expires: int = 0
    life: int = 64  # Steps. It doubles each time that it is timed anew, so a busy moment is soon forgotten.


class _Costs:
    """What steps have cost at one size of batch and of context."""

    _LONGEST_LIFE = 2048

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._timings: dict[_Size, _Timing] = {}
        self._known: dict[_Size, float] = {}
        self._step = 0

    @property
    def plain(self) -> float | None:
        return self._known.get(_Size())

    @property
    def depths(self) -> Sequence[int]:
        """A drafter may be slow, so it is tried only a little deeper than is known."""
        return _up_to(DEPTHS, 1 + max(size.depth for size in self._known))

    def record(self, size: _Size, seconds: float) -> None:
        self._step += 1
        timing = self._timings.setdefault(size, _Timing())
        if timing.expires < self._step:
            timing.seconds.clear()
            timing.life = min(2 * timing.life, self._LONGEST_LIFE)
        timing.seconds.append(seconds)
        excess = median_low(timing.seconds) / self.plain - 1 if self.plain else 0
        timing.expires = self._step + max(timing.life, round(2 * min(excess, 10) / _PROBE_SHARE))
        # A size's first step may compile kernels. A plain step's first may have been timed only in part.
        if len(timing.seconds) >= (2 if size.extra else 3):
            self._known[size] = median_low(timing.seconds)
        self._known = {size: it for size, it in self._known.items() if self._timings[size].expires > self._step}

    def relative(self, size: _Size) -> float:
        """In plain steps. An untried size is hoped to cost little more than the smaller ones suggest."""
        assert self.plain
        if size in self._known:
            return max(1, self._known[size] / self.plain)
        guess = 1 + 0.04 * size.depth + 0.02 * size.extra / self._batch
        for (depth, extra), seconds in self._known.items():
            if depth <= size.depth and 0 < extra <= size.extra:  # Most of its excess is taken to grow with the size.
                guess = max(guess, 1 + (seconds / self.plain - 1) * (1 + 2 * size.extra / extra) / 3)
        return guess


class Payoff:
    def __init__(self, pads: bool, redoes: bool) -> None:
        """If it `pads`, all rows of a step have one width. If it `redoes`, a wrong draft costs the step again."""
        self._pads = pads
        self._redoes = redoes
        self._loads: dict[tuple[int, int], _Costs] = {}
        self._until_probe = self._patience = _PROBE_STEPS[0]

    def choose(self, odds: Sequence[Odds], context: int) -> Choice | None:
        """What promises the most tokens a second. None is a plain step."""
        costs = self._costs(len(odds), context)
        if not costs.plain or len(odds) >= MIN_CHUNK:
            return None
        if self._pads:
            room = min(it.room for it in odds)
            odds = [it._replace(room=room) for it in odds]
        if (best := self._best(odds, costs, costs.depths)) or self._until_probe > 0:
            return best
        hopes = [it._replace(lookup=0, drafter=_HOPE if it.drafter else 0) for it in odds]
        probe = self._best(hopes, costs, DEPTHS[:2])
        return probe and replace(probe, probe=True)

    def record(self, choice: Choice | None, batch: int, context: int, seconds: float, hit: bool = False) -> None:
        """`hit` is whether most of the drafter's first tokens were right."""
        costs = self._costs(batch, context)
        self._until_probe -= 1
        if choice and choice.probe and costs.plain:  # Its time includes catching up, so it is no measure of a step.
            self._patience = min(2 * self._patience, _PROBE_STEPS[1])
            self._until_probe = 0 if hit else max(self._patience, round((seconds / costs.plain - 1) / _PROBE_SHARE))
            return
        if choice and choice.depth:
            self._until_probe = self._patience = _PROBE_STEPS[0]
        costs.record(_Size.of(choice), seconds)

    def _costs(self, batch: int, context: int) -> _Costs:
        if (load := (batch, (context // _CONTEXT_STEP).bit_length())) not in self._loads:
            self._loads[load] = _Costs(batch)
        return self._loads[load]

    def _best(self, odds: Sequence[Odds], costs: _Costs, depths: Sequence[int]) -> Choice | None:
        best, most = None, _LEAST_SPEEDUP
        for choice in self._choices(odds, depths):
            tokens = misses = 0.0
            for it, copied, drafted in zip(odds, choice.copied, choice.drafted, strict=True):
                chance, length = (it.lookup, copied) if copied else (it.drafter, drafted)
                tokens += _expected(chance, length)
                misses += self._redoes and 1 - chance**length
            if (gain := tokens / len(odds) / costs.relative(_Size.of(choice)) / (1 + misses)) > most:
                best, most = choice, gain
        return best

    def _choices(self, odds: Sequence[Odds], depths: Sequence[int]) -> Iterator[Choice]:
        reaches = [(_reach(it.lookup, it.room), _reach(it.drafter, it.room)) for it in odds]
        longest, deepest = map(max, zip(*reaches, strict=True))
        for copy in _up_to(COPIES, longest):
            for depth in _up_to(depths, deepest):
                rows = [_source(it, min(copy, a), min(depth, b)) for it, (a, b) in zip(odds, reaches, strict=True)]
                lengths = [max(row) for row in rows]
                lengths = [max(lengths)] * len(rows) if self._pads else lengths
                if len(odds) + sum(length * it.weight for length, it in zip(lengths, odds, strict=True)) > MIN_CHUNK:
                    break
                if any(lengths):
                    copied, drafted = zip(*rows, strict=True)
                    yield Choice(copied, drafted, tuple(1 + length for length in lengths))


def _expected(chance: float, length: int) -> float:
    """The tokens that a step gives."""
    return (1 - chance ** (length + 1)) / (1 - chance)


def _reach(chance: float, room: int) -> int:
    """The longest draft whose last token is still worth checking."""
    return max(0, min(room - 1, int(log2(_LEAST_CHANCE) / log2(chance)))) if chance else 0


def _up_to(lengths: Sequence[int], most: int) -> Sequence[int]:
    """Those that it takes to reach `most`."""
    return lengths[: 1 + sum(length < most for length in lengths)]


def _source(odds: Odds, copy: int, depth: int) -> tuple[int, int]:
    """One of the two lengths, and 0 for the other."""
    return (copy, 0) if _expected(odds.lookup, copy) >= _expected(odds.drafter, depth) else (0, depth)
