"""Which of a model's weights to take."""

from collections.abc import Iterable
from dataclasses import dataclass

from lungfish.models.weights import Weights


@dataclass(frozen=True)
class Fit:
    """How some weights would do on this machine."""

    weights: Weights
    size: int
    context: int | None  # What memory and the model allow. 0: they do not fit. None: only loading them would tell.
    wanted: int  # `context` if set, else `min_context`; the model's limit if that is lower.

    @property
    def roomy(self) -> bool:
        return self.context is None or self.context >= self.wanted


def choose(fits: Iterable[Fit]) -> Fit:
    """The first that is roomy, else the one with the most room, else the smallest. Reads no further than it must."""
    cramped = []
    for fit in fits:
        if fit.roomy:
            return fit
        cramped.append(fit)
    best = max(cramped, key=lambda fit: fit.context or 0)
    return best if best.context else min(cramped, key=lambda fit: fit.size)
