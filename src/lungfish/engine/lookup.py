"""Prompt lookup: draft the tokens that followed an earlier occurrence of the reply's last few."""

from math import ceil

from lungfish.engine.accuracy import Accuracy
from lungfish.tokens import TOKEN_BYTES, count, pack, unpack

_MATCH_LENGTHS = (3, 6, 12)


class PromptLookup:
    """Scores its guess at every token, whether or not it was used, so it learns its accuracy at no cost."""

    def __init__(self, tokens: bytes) -> None:
        self._tokens = bytearray(tokens)
        self._accuracy = Accuracy(memory=20)
        self._source = self._search()  # The byte at which the guessed tokens start.

    @property
    def confidence(self) -> float:
        """The chance that one more drafted token is right."""
        return 0 if self._source is None else self._accuracy.chance(prior=0.25, weight=2)

    def append(self, token: int) -> None:
        packed = pack([token])
        self._tokens += packed
        if self._source is not None:
            hit = self._tokens.startswith(packed, self._source)
            self._accuracy.fade(1)
            self._accuracy.score(drafted=1, accepted=hit)
            if hit:
                self._source += TOKEN_BYTES
                return
        self._source = self._search()

    def draft(self, length: int) -> list[int]:
        """A source that is too short is repeated. It needs some `confidence`."""
        assert self._source is not None
        guess = bytes(self._tokens[self._source : self._source + length * TOKEN_BYTES])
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
