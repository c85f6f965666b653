"""Gives a batch its drafts: from prompt lookup where a reply copies, and otherwise from the drafter, if it pays."""

from collections.abc import Sequence as Items
from dataclasses import dataclass
from itertools import compress

import mlx.core as mx

from lungfish.engine.accuracy import Accuracy
from lungfish.engine.arrays import Fetch, joined
from lungfish.engine.forward.batch import Checked
from lungfish.engine.loading import LoadedModel
from lungfish.engine.sequence import Sequence
from lungfish.engine.speculation.drafter import Drafter
from lungfish.engine.speculation.payoff import Choice, Odds, Payoff
from lungfish.memory.chunks import MOST_DEPTH

_LOGIT_COPIES = 4  # That penalties, a bias or log-probabilities make of each row.
_PADDING = 0
_PROBE_TOKENS = 50  # At a probe, what is known of the drafter ages by that much.


@dataclass(frozen=True)
class Proposal:
    """A decode step's rows. Each has a sequence's last token, its draft, and any padding."""

    inputs: mx.array
    choice: Choice | None = None  # None for a plain step.
    fetch: Fetch | None = None  # Of the inputs, if there are drafts.

    @classmethod
    def plain(cls, batch: list[Sequence], last_tokens: mx.array | None) -> "Proposal":
        """`last_tokens` may be on the device still."""
        return cls(mx.array([it.tokens[-1] for it in batch], mx.uint32) if last_tokens is None else last_tokens)


@dataclass(frozen=True)
class _Drafts:
    """The drafter's tokens: for each of `batch`, its last token and `depth` more."""

    batch: list[Sequence]
    depth: int
    tokens: mx.array
    fetch: Fetch | None = None


class Proposer:
    def __init__(self, loaded: LoadedModel, enabled: bool) -> None:
        forward, layout = loaded.forward, loaded.layout
        self.drafter = Drafter(loaded.drafter, loaded.vocabulary, forward.ragged) if loaded.drafter else None
        self._backend = loaded.backend
        self._enabled = enabled and layout.reuse != "never"
        self._payoff = Payoff(pads=not forward.ragged, redoes=not (layout.commits_part or forward.replays))
        self._accuracy = Accuracy(memory=200)  # Of the drafter, on all replies.
        self._ahead: _Drafts | None = None  # Made for the next step.
        self._ahead_ends: list[int] = []  # How many tokens each sequence has, for as long as those hold.
        self._depth_taken = 0  # Of the drafts that were made ahead for this step.
        self._wanted_depth = 0

    def regroup(self) -> None:
        """Call it when the batch changes."""
        self._ahead = None
        if self.drafter:
            self.drafter.separate()

    def choose(self, batch: list[Sequence]) -> Choice | None:
        """None is a plain step."""
        if not (self._enabled and (self.drafter or any(sequence.lookup.confidence for sequence in batch))):
            return None
        usual = self._accuracy.chance(prior=0.7, weight=4)
        return self._payoff.choose([self._odds(sequence, usual) for sequence in batch], _context(batch))

    def propose(self, batch: list[Sequence], choice: Choice) -> Proposal:
        """Drafts that were made ahead are taken as they are, even if they are not as deep as was chosen."""
        drafts, self._ahead = self._ahead, None
        self._wanted_depth, self._depth_taken = choice.depth, 0
        if not (self.drafter and choice.depth):
            drafts = None
        elif drafts and self._ahead_ends == [len(sequence.tokens) for sequence in batch]:
            self.drafter.adopt(batch)
            choice, self._depth_taken = choice.cut_to(drafts.depth), drafts.depth
        else:
            # To draft ahead it must keep up with all of them.
            everyone = self.drafter.drafts_ahead and all(self.drafter.room(it) > MOST_DEPTH for it in batch)
            own = batch if everyone else list(compress(batch, choice.drafted))
            drafts = _Drafts(own, choice.depth, self.drafter.draft(own, choice.depth))
        inputs = _inputs(batch, choice, drafts)
        if drafts and drafts.fetch and inputs is drafts.tokens:
            return Proposal(inputs, choice, drafts.fetch)
        return Proposal(inputs, choice, self._fetch(inputs))

    def draft_ahead(self, batch: list[Sequence], choice: Choice, checked: Checked) -> None:
        """Has the device go on to the next step's drafts, on the guess that it will want as many."""
        if self.drafter and (depth := self._wanted_depth) and not choice.probe:
            tokens = self.drafter.draft_ahead(batch, checked, choice.widths, depth)
            self._ahead = None if tokens is None else _Drafts(batch, depth, tokens, self._fetch(tokens))

    def learn(self, batch: list[Sequence], choice: Choice | None, accepted: Items[int], seconds: float) -> None:
        """Takes in how long a step took, and how many of each sequence's drafted tokens were right."""
        hits = []
        if choice and choice.probe:
            self._accuracy.fade(_PROBE_TOKENS)
        for sequence, drafted, right in zip(batch, choice.drafted, accepted, strict=True) if choice else ():
            if drafted:
                hits.append(right > 0)
                self._accuracy.fade(1 + right)
                for accuracy in (self._accuracy, sequence.accuracy):
                    accuracy.score(drafted, right)
        # A step's time is typical only if it made as many drafts ahead as it took.
        if not choice or self._depth_taken == (self._ahead.depth if self._ahead else 0):
            self._payoff.record(choice, len(batch), _context(batch), seconds, hit=2 * sum(hits) > len(hits))

    def landed(self, batch: list[Sequence], as_drawn: bool) -> None:
        """Drafts made ahead hold only if the host has kept just the tokens that the device took to be right."""
        self._ahead_ends = [len(sequence.tokens) for sequence in batch] if as_drawn else []

    def _fetch(self, tokens: mx.array) -> Fetch:
        fetch = self._backend.fetch(tokens)
        mx.async_eval(fetch.pending)  # type: ignore[no-untyped-call]
        return fetch

    def _odds(self, sequence: Sequence, usual: float) -> Odds:
        sampling = sequence.job.sampling
        drafts = self.drafter and self.drafter.room(sequence) > MOST_DEPTH
        chance = sequence.accuracy.chance(usual, weight=8) if drafts else 0
        weight = _LOGIT_COPIES if sampling.adjusts or sampling.logprobs is not None else 1
        return Odds(sequence.lookup.confidence, chance, sequence.draft_room, weight)


def _context(batch: list[Sequence]) -> int:
    return sum(sequence.state.computed for sequence in batch)


def _inputs(batch: list[Sequence], choice: Choice, drafts: _Drafts | None) -> mx.array:
    """The drafter's tokens may be on the device still, so its rows are cut from them there."""
    if drafts and all(drafted == drafts.depth for drafted in choice.drafted):
        return drafts.tokens
    pieces: list[mx.array] = []
    known: list[int] = []
    for sequence, copied, drafted, width in zip(batch, choice.copied, choice.drafted, choice.widths, strict=True):
        if drafts and drafted:
            first = drafts.batch.index(sequence) * (1 + drafts.depth)
            pieces += [*_as_pieces(known), drafts.tokens[first : first + 1 + drafted]]
            known = []
        else:
            known += [sequence.tokens[-1], *(sequence.lookup.draft(copied) if copied else ())]
        known += [_PADDING] * (width - 1 - copied - drafted)
    return joined(pieces + _as_pieces(known))


def _as_pieces(tokens: list[int]) -> list[mx.array]:
    return [mx.array(tokens, mx.uint32)] if tokens else []
