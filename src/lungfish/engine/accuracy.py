"""How often a source of drafts has been right lately."""


class Accuracy:
    def __init__(self, memory: int) -> None:
        """A guess counts for about `memory` tokens."""
        self._decay = 1 - 1 / memory
        self._hits = self._guesses = 0.0

    def chance(self, prior: float, weight: float) -> float:
        """That one more drafted token is right. The `prior` counts as `weight` guesses."""
        return (self._hits + prior * weight) / (self._guesses + weight)

    def score(self, drafted: int, accepted: int) -> None:
        """What was drafted after the first wrong token says nothing."""
        self._hits += accepted
        self._guesses += min(drafted, accepted + 1)

    def fade(self, tokens: int) -> None:
        self._hits *= self._decay**tokens
        self._guesses *= self._decay**tokens
