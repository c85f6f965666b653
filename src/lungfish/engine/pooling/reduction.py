"""From what a network gives for an input's tokens to the input's vector or score."""

import numpy as np
from numpy.typing import NDArray

from lungfish.models.recipe import Mode, Recipe

Floats = NDArray[np.float32]

_LEAST_NORM = 1e-12


class Reduction:
    """An input may come in several chunks, of which only running totals are kept."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._totals: dict[Mode, Floats] = {}
        self._tokens = 0

    def add(self, rows: Floats) -> None:
        """It keeps no view of them, which would hold their whole batch."""
        self._totals = {mode: self._total(mode, self._totals.get(mode), rows) for mode in self._recipe.modes}
        self._tokens += len(rows)

    def result(self, dimensions: int | None) -> Floats:
        count = self._tokens
        divisors = {"mean": count, "mean_sqrt_len_tokens": count**0.5, "weightedmean": count * (count + 1) / 2}
        parts = [self._totals[mode] / divisors.get(mode, 1) for mode in self._recipe.modes]
        vector: Floats = np.concatenate(parts)[:dimensions]
        if self._recipe.normalised:  # After a request's cut, as OpenAI does, and before the model's own.
            vector /= max(float(np.linalg.norm(vector)), _LEAST_NORM)
        vector = vector[: self._recipe.dimensions]
        match self._recipe.activation:
            case "Sigmoid":
                vector = np.exp(-np.logaddexp(0, -vector))
            case "Tanh":
                vector = np.tanh(vector)
        return vector

    def _total(self, mode: Mode, before: Floats | None, rows: Floats) -> Floats:
        total: Floats
        match mode:
            case "cls":
                total = rows[0].copy() if before is None else before
            case "lasttoken":
                total = rows[-1].copy()
            case "max":
                total = np.maximum(rows.max(axis=0), -np.inf if before is None else before)
            case "weightedmean":
                weights = np.arange(self._tokens + 1, self._tokens + len(rows) + 1, dtype=np.float32)
                total = (weights[:, None] * rows).sum(axis=0) + (0 if before is None else before)
            case "mean" | "mean_sqrt_len_tokens":
                total = rows.sum(axis=0) + (0 if before is None else before)
        return total
