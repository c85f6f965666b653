"""Gives a batch its drafts: from prompt lookup where a reply copies, and otherwise from the drafter, if it pays."""

from collections.abc import Sequence as Items
from dataclasses import dataclass, replace
from itertools import compress
from typing import Protocol

import mlx.core as mx

from lungfish.engine.accuracy import Accuracy
from lungfish.engine.arrays import Fetch, joined
from lungfish.engine.forward.batch import Checked
from lungfish.engine.loading import LoadedModel
from lungfish.engine.sequence import Sequence
from lungfish.engine.speculation.drafter import Drafter
from lungfish.engine.speculation.payoff import Choice, Odds, Payoff
from lungfish.memory.chunks import MIN_CHUNK, MOST_DEPTH

_LOGIT_COPIES = 4  # That penalties, a bias or log-probabilities make of each row.
_PADDING = 0
_PROBE_TOKENS = 50  # Probes are rare, so each makes the earlier scores fade as that many tokens would.


@dataclass(frozen=True)
class Proposal:
    """A decode step's rows. Each has a sequence's last token, its draft, and any padding."""

    inputs: mx.array
    choice: Choice | None = None  # None for a plain step.
    fetch: Fetch | None = None  # Of the inputs, if there are drafts.
    depth_wanted: int = 0  # Drafts that were made ahead are taken even if they are not this deep.
    depth_ahead: int = 0  # Of those.


class Outcome(Protocol):
    """Of one sequence's row."""

    accepted: int
    as_drawn: bool  # Whether it kept the drawn tokens up to the first wrong guess, as drafts made ahead assume.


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
        self._backend, self._forward = loaded.backend, forward
        self._enabled = enabled and layout.reuse != "never"
        self._payoff = Payoff(pads=not forward.ragged, redoes=not (layout.commits_part or forward.replays))
        self._accuracy = Accuracy(memory=200)  # Of the drafter, on all replies.
        self._accuracy.score(drafted=4, accepted=3)  # It starts with credit, which fades as any score does.
        self._ahead: _Drafts | None = None  # For the next step.

    def regroup(self) -> None:
        """Call it when the batch changes."""
        self._ahead = None
        if self.drafter:
            self.drafter.separate()

    def choose(self, batch: list[Sequence]) -> Choice | None:
        """None is a plain step."""
        if not (self._enabled and (self.drafter or any(sequence.lookup.confidence for sequence in batch))):
            return None
        usual = self._accuracy.chance(prior=0.25, weight=0.5)
        return self._payoff.choose([self._odds(sequence, usual) for sequence in batch], _context(batch))

    def propose(self, batch: list[Sequence], last_tokens: mx.array | None) -> Proposal:
        """Given `last_tokens`, which are on the device still, the step is a plain one."""
        ahead, self._ahead = self._ahead, None
        if last_tokens is not None:
            return Proposal(last_tokens)
        if not (choice := self.choose(batch)):
            return Proposal(mx.array([sequence.tokens[-1] for sequence in batch], mx.uint32))
        if not (self.drafter and choice.depth):
            return self._proposal(batch, choice, None)
        if ahead:
            self.drafter.adopt(batch)
            proposal = self._proposal(batch, choice.cut_to(ahead.depth), ahead)
            return replace(proposal, depth_wanted=choice.depth, depth_ahead=ahead.depth)
        # To draft ahead it must keep up with all of them.
        everyone = self.drafter.drafts_ahead and all(self.drafter.room(it) > MOST_DEPTH for it in batch)
        own = batch if everyone else list(compress(batch, choice.drafted))
        return self._proposal(batch, choice, _Drafts(own, choice.depth, self.drafter.draft(own, choice.depth)))

    def draft_ahead(self, batch: list[Sequence], proposal: Proposal, checked: Checked) -> None:
        """Has the device go on to the next step's drafts, on the guess that it will want as many."""
        choice, depth = proposal.choice, proposal.depth_wanted
        if not (self.drafter and choice and depth) or choice.probe:
            return
        if (tokens := self.drafter.draft_ahead(batch, checked, choice.widths, depth)) is not None:
            self._ahead = _Drafts(batch, depth, tokens, self._fetch(tokens))
            if len(tokens) <= MIN_CHUNK:
                self._forward.expect(tokens)

    def learn(self, batch: list[Sequence], proposal: Proposal, outcomes: Items[Outcome], seconds: float) -> None:
        """Takes in how a step went, and how long it took."""
        choice, hits = proposal.choice, []
        if choice and choice.probe:
            self._accuracy.fade(_PROBE_TOKENS)
        for sequence, drafted, outcome in zip(batch, choice.drafted, outcomes, strict=True) if choice else ():
            if drafted:
                hits.append(outcome.accepted > 0)
                self._accuracy.fade(1 + outcome.accepted)
                for accuracy in (self._accuracy, sequence.accuracy):
                    accuracy.score(drafted, outcome.accepted)
        # A step's time is typical only if it made as many drafts ahead as it took.
        if proposal.depth_ahead == (self._ahead.depth if self._ahead else 0):
            self._payoff.record(choice, len(batch), _context(batch), seconds, hit=2 * sum(hits) > len(hits))
        if not all(outcome.as_drawn for outcome in outcomes):
            self._ahead = None

    def _proposal(self, batch: list[Sequence], choice: Choice, drafts: _Drafts | None) -> Proposal:
        inputs = _inputs(batch, choice, drafts)
        fetch = drafts.fetch if drafts and drafts.fetch and inputs is drafts.tokens else self._fetch(inputs)
        return Proposal(inputs, choice, fetch, choice.depth)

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
