"""Prompt lookup: draft the tokens that followed an earlier occurrence of the reply's last few.

A draft is checked in one wide step that samples each position with that position's own key, so the reply is the one
that single steps would give. `Payoff` makes the engine's only choice that depends on timing.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from math import ceil
from statistics import median, median_low

from lungfish.tokens import TOKEN_BYTES, count, pack, unpack

WIDTHS = (2, 4, 8, 16)  # Of a step: the last token, and the draft after it.
_MATCH_LENGTHS = (3, 6, 12)
_DECAY = 0.95  # Of the weight of earlier guesses, at each new one.
_LEAST_SPEEDUP = 1.15


class Drafter:
    """Scores its guess at every token, whether or not it was used, so it learns its accuracy at no cost."""

    def __init__(self, tokens: bytes) -> None:
        self._tokens = bytearray(tokens)
        self._hits = self._guesses = 0.0
        self._source = self._search()  # The byte at which the guessed tokens start.

    @property
    def confidence(self) -> float:
        """The chance that one more drafted token is right."""
        return 0 if self._source is None else (self._hits + 0.5) / (self._guesses + 2)

    def append(self, token: int) -> None:
        packed = pack([token])
        self._tokens += packed
        if self._source is not None:
            hit = self._tokens.startswith(packed, self._source)
            self._hits = self._hits * _DECAY + hit
            self._guesses = self._guesses * _DECAY + 1
            if hit:
                self._source += TOKEN_BYTES
                return
        self._source = self._search()

    def draft(self, length: int) -> list[int]:
        """A source that is too short is repeated. With no source, the draft only pads this sequence's row."""
        if not length:
            return []
        source = self._source or 0
        guess = bytes(self._tokens[source : source + length * TOKEN_BYTES])
        return unpack(guess * ceil(length / count(guess)))[:length]

    def _search(self) -> int | None:
        """Just after the latest earlier occurrence of the longest suffix that has one."""
        source = None
        end = len(self._tokens) - TOKEN_BYTES
        for length in _MATCH_LENGTHS:
            suffix = self._tokens[-length * TOKEN_BYTES :]
            # A match that starts within a token is no match.
            while (start := self._tokens.rfind(suffix, 0, end)) > 0 and start % TOKEN_BYTES:
                end = start + len(suffix) - 1
            if start < 0:
                break
            source = end = start + len(suffix)
        return source


class Payoff:
    """Picks the width of step that gives the most tokens a second, from what each width has cost."""

    _SAMPLES = 5
    _STALE_AFTER = 2000  # Steps. A width that did not pay is then tried again, since contexts and loads change.

    def __init__(self, redoes: bool) -> None:
        """`redoes`: after a wrong draft the model goes back to where the step began, and computes again."""
        self._redoes = redoes
        self._plain: dict[int, deque[float]] = {}  # Seconds, by batch size.
        self._wide: dict[tuple[int, int], deque[tuple[int, float]]] = {}  # (step, cost in plain steps)
        self._step = 0

    def record(self, batch: int, width: int, seconds: float) -> None:
        self._step += 1
        if width == 1:
            self._plain.setdefault(batch, deque(maxlen=self._SAMPLES)).append(seconds)
        elif plain := self._plain.get(batch):
            costs = self._wide.setdefault((batch, width), deque(maxlen=self._SAMPLES))
            costs.append((self._step, seconds / median(plain)))

    def best_width(self, confidences: Sequence[float], widths: Iterable[int]) -> int:
        batch = len(confidences)
        if not any(confidences) or len(self._plain.get(batch, ())) < self._SAMPLES:
            return 1

        def gain(width: int) -> float:
            tokens = sum((1 - chance**width) / (1 - chance) for chance in confidences) / batch
            misses = sum(1 - chance ** (width - 1) for chance in confidences) if self._redoes else 0
            return tokens / (self._cost(batch, width) * (1 + misses))

        best = max(widths, key=gain, default=1)
        return best if best > 1 and gain(best) > _LEAST_SPEEDUP else 1

    def _cost(self, batch: int, width: int) -> float:
        costs = [cost for step, cost in self._wide.get((batch, width), ()) if self._step - step < self._STALE_AFTER]
        # A width's first step may compile kernels, so with one sample the cost is still a guess.
        if len(costs) < 2:
            return 1.2 + 0.05 * width
        return max(1, median_low(costs))
