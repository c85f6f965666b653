"""The other ranks of a runner's model. Mostly there are none."""

import mlx.core as mx


class Peers:
    """Every rank must make the same calls in the same order."""

    alone = True

    def least(self, value: int) -> int:
        return value

    def same(self, value: int) -> bool:
        return self.least(value) == -self.least(-value)

    def leaders(self, tokens: mx.array) -> mx.array:
        """The first rank's tokens, since unlike devices round differently."""
        return tokens
