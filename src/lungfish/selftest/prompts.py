"""Made-up prose in a model's tokens, and the way back from a token's text to its id."""

import random
from collections import Counter

from lungfish.chat.vocabulary import Vocabulary
from lungfish.settings import ModelSpec

_WHO = ("The baker", "A tired sailor", "My neighbour", "The old clerk", "Her youngest cousin", "One of the farmers")
_DID = ("counted", "sold", "lost", "painted", "borrowed", "carried home", "wrote a letter about", "finally repaired")
_WHAT = ("barrels of salt", "wooden chairs", "maps of the coast", "copper kettles", "baskets of pears", "old clocks")
_WHEN = ("before dawn", "after the storm", "on market day", "while the town slept", "in the first week of spring")


class Prompts:
    def __init__(self, spec: ModelSpec) -> None:
        vocabulary = Vocabulary.load(spec)
        self._tokenizer = vocabulary.tokenizer
        self._dice = random.Random(0)
        # The API names a token by its text, which tokens that are not whole characters share.
        texts = [vocabulary.spell(token).decode(errors="replace") for token in range(vocabulary.size)]
        uses = Counter(texts)
        self.ids = {text: token for token, text in enumerate(texts) if text and uses[text] == 1}
        words = self._tokenizer.encode(self._prose(200), add_special_tokens=False).ids
        # A reply that is held to these never ends by itself, and its ids can be told from its text.
        self.words = frozenset(words) & set(self.ids.values()) - set(self._tokenizer.get_added_tokens_decoder())

    def new(self, length: int) -> tuple[int, ...]:
        """One that the prompt cache has not seen."""
        return tuple(self._tokenizer.encode(self._prose(length // 8 + 1)).ids[:length])

    def _prose(self, sentences: int) -> str:
        pick = self._dice.choice
        return " ".join(
            f"{pick(_WHO)} {pick(_DID)} {pick(range(2, 100))} {pick(_WHAT)} {pick(_WHEN)}." for _ in range(sentences)
        )
