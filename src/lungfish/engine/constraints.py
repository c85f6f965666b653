"""Holds a sequence to its grammar and its thinking budget."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from lungfish.chat.budget import UNLIMITED, Budget
from lungfish.engine.spellings import Spellings, SpellingSource
from lungfish.messages.job import Job
from lungfish.settings import ModelSpec

_SPECIAL = b"\xff"  # llguidance's prefix for a token that no text matches.


class GrammarError(Exception):
    """A grammar that compiled has run into one of llguidance's limits."""


class Constrainer:
    """Give it every token of the reply, in order."""

    def __init__(self, make_matcher: Callable[[], LLMatcher] | None = None, budget: Budget | None = None) -> None:
        self._make_matcher = make_matcher
        self._matcher = make_matcher() if make_matcher else None
        self._budget = budget
        self._consumed = array("I")
        self._masks: dict[tuple[int, ...], bytes | None] = {}  # Since the last token, by the draft that each follows.

    def free_tokens(self) -> int:
        """How many tokens after the last accepted one are sure not to be replaced."""
        return self._budget.free_tokens() if self._budget else UNLIMITED

    def mask(self, draft: Sequence[int] = ()) -> bytes | None:
        """A bit for each token that may follow the reply and `draft`. None if the grammar cannot go through that."""
        assert self._matcher
        if (key := tuple(draft)) not in self._masks:
            self._masks[key] = self._mask_after(self._matcher, list(draft))
        return self._masks[key]

    def _mask_after(self, matcher: LLMatcher, draft: list[int]) -> bytes | None:
        consumed = matcher.try_consume_tokens(draft) if draft else 0
        mask = matcher.compute_bitmask() if consumed == len(draft) else None
        if consumed and matcher.rollback(consumed):
            # llguidance caches its last mask past a rollback, and would give it again after other tokens.
            matcher.compute_bitmask()
        if not draft:
            self._check(matcher)
        elif matcher.is_error():
            # A limit that only a draft has met must not fail the reply, and no matcher comes back from an error.
            assert self._make_matcher
            self._matcher = self._make_matcher()
            self._matcher.consume_tokens(self._consumed.tolist())
            return None
        return mask

    def accept(self, token: int) -> int:
        """Returns the token to use in place of the sampled one, which is mostly the same."""
        if self._budget:
            token = self._budget.choose(token)
        self.replay([token])
        return token

    def replay(self, tokens: Iterable[int]) -> None:
        self._masks.clear()
        for token in tokens:
            if self._budget:
                self._budget.record(token)
            if self._matcher and not self._matcher.is_stopped():
                self._matcher.consume_token(token)
                self._consumed.append(token)
                self._check(self._matcher)

    @staticmethod
    def _check(matcher: LLMatcher) -> None:
        if matcher.is_error():
            # The lines after the first quote the reply.
            cause = matcher.get_error().splitlines()[0]
            raise GrammarError(f"The reply could not be held to its schema ({cause}). Simplify the schema.")


class Constrainers:
    """Makes the constrainers of one model. What they share is built only when a job first needs it."""

    def __init__(self, spec: ModelSpec, home: Path) -> None:
        self._source = SpellingSource(spec, home)
        # The jobs of one model all have the same key.
        self._tables: dict[tuple[frozenset[int], frozenset[str]], LLTokenizer] = {}

    def start(self, job: Job, reply: Iterable[int] = ()) -> Constrainer:
        constraints, matcher, budget = job.constraints, None, None
        if constraints.grammar:
            matcher = partial(LLMatcher, self._tables_for(job), constraints.grammar, log_level=0)
        if constraints.budget:
            budget = Budget(constraints.budget, self._spellings.spell, lambda text: self._line_ends.get(text))
        constrainer = Constrainer(matcher, budget)
        constrainer.replay(reply)
        return constrainer

    def drop_tables(self) -> None:
        self._tables.clear()

    @cached_property
    def _spellings(self) -> Spellings:
        return self._source.load()

    @cached_property
    def _line_ends(self) -> dict[bytes, int]:
        # Where two tokens spell the same, the later wins: SentencePiece lists its fallback bytes first.
        spellings = map(self._spellings.spell, range(self._spellings.size))
        return {text: token for token, text in enumerate(spellings) if text.endswith(b"\n")}

    def _tables_for(self, job: Job) -> LLTokenizer:
        key = job.stop_tokens, job.constraints.markers
        if key not in self._tables:
            self.drop_tables()
            tokens = _GrammarTokens(self._spellings, *key)
            self._tables[key] = LLTokenizer(TokenizerWrapper(tokens), eos_token=sorted(job.stop_tokens))
            tokens.forget()
        return self._tables[key]


class _GrammarTokens:
    """The vocabulary as llguidance wants it. Markers count as text, as they do for the reader of the reply."""

    bos_token_id = None

    def __init__(self, spellings: Spellings, stop_tokens: frozenset[int], markers: frozenset[str]) -> None:
        special = stop_tokens | {token for text, token in spellings.special.items() if text not in markers}
        self.eos_token_id = min(stop_tokens)
        self.tokens = [
            _SPECIAL + b"<[%d]>" % token if token in special else spellings.spell(token)
            for token in range(max(spellings.size, max(stop_tokens) + 1))
        ]

    def forget(self) -> None:
        """llguidance has its own copy, and keeps this object alive."""
        self.tokens.clear()

    def __call__(self, _text: bytes) -> list[int]:
        """Asked which tokens a grammar's fixed text must be cut into. None are forced: the model chooses its cut."""
        return []
