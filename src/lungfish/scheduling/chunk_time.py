"""How long a chunk of prefill takes: a fixed cost, plus a cost for each token. Both grow with the context.

The fixed cost is reading the weights, and the context's KV, which some chunks also unpack or expand. Smaller chunks
only pay it more often.
"""

from collections.abc import Sequence
from itertools import combinations
from operator import mul
from typing import NamedTuple

# One chunk cannot tell the two costs apart. A slight penalty settles such ties on the cost of each token.
_PENALTIES = (1e-3, 1e-3, 1e-6, 1e-5)


class Timing(NamedTuple):
    tokens: int
    context: int  # Before the chunk.
    seconds: float

    @property
    def end(self) -> int:
        return self.context + self.tokens


class ChunkTime(NamedTuple):
    fixed: float
    fixed_per_context: float
    per_token: float
    per_pair: float  # Of a query and a key.

    def seconds(self, tokens: int, context: int) -> float:
        return _dot(self, _terms(tokens, context))


def fit_chunk_time(timings: Sequence[Timing], weights: Sequence[float]) -> ChunkTime:
    """Least squares with no cost below zero.

    An error counts relative to the measured time, so a chunk that waited for a kernel to compile has little say.
    """
    rows = [[term / each.seconds for term in _terms(each.tokens, each.context)] for each in timings]
    columns = list(zip(*rows, strict=True))
    weighted = [[weight * value for weight, value in zip(weights, column, strict=True)] for column in columns]
    products = [[_dot(left, right) for right in columns] for left in weighted]
    sums = [sum(column) for column in weighted]
    for term, penalty in enumerate(_PENALTIES):
        products[term][term] *= 1 + penalty

    # The best fit is the plain one over some subset of the costs, and there are only 15.
    usable = [term for term, total in enumerate(sums) if total]
    fits = []
    for subset in (each for size in range(1, len(usable) + 1) for each in combinations(usable, size)):
        solved = _solve([[*(products[row][term] for term in subset), sums[row]] for row in subset])
        if min(solved) >= 0:
            costs = dict(zip(subset, solved, strict=True))
            fits.append(ChunkTime(*(costs.get(term, 0.0) for term in range(len(sums)))))
    return max(fits, key=lambda fit: _dot(fit, sums))  # For such a fit, the same as the least error.


def _terms(tokens: int, context: int) -> tuple[float, ...]:
    return 1, context, tokens, tokens * (context + tokens / 2)


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return float(sum(map(mul, left, right)))


def _solve(equations: list[list[float]]) -> list[float]:
    """Gauss-Jordan elimination on a positive definite system. Importing NumPy would slow a scheduler's restart."""
    for index in range(len(equations)):
        pivot = [value / equations[index][index] for value in equations[index]]
        equations = [[value - row[index] * by for value, by in zip(row, pivot, strict=True)] for row in equations]
        equations[index] = pivot
    return [row[-1] for row in equations]
