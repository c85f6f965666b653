"""Gives a batch its drafts: from prompt lookup where a reply copies, and otherwise from the drafter, if it pays."""

from collections.abc import Sequence as Items
from dataclasses import dataclass

import mlx.core as mx

from lungfish.engine.accuracy import Accuracy
from lungfish.engine.loading import LoadedModel
from lungfish.engine.sequence import Sequence
from lungfish.engine.speculation.drafter import Drafter
from lungfish.engine.speculation.payoff import DEPTHS, Choice, Odds, Payoff

_LOGIT_COPIES = 4  # That penalties, a bias or log-probabilities make of each row.
_PROBE_TOKENS = 50  # At a probe, what is known of the drafter ages by that much.


@dataclass(frozen=True)
class Proposal:
    """A decode step's rows. Each has a sequence's last token, its draft, and any padding."""

    inputs: mx.array
    widths: Items[int]
    lengths: Items[int]  # Of the drafts.
    drafts: Items[Items[int]]  # The host may have yet to see them, unless the sequence is `ruled`.

    @classmethod
    def plain(cls, batch: list[Sequence], last_tokens: mx.array | None) -> "Proposal":
        """`last_tokens` may be on the device still."""
        if last_tokens is None:
            last_tokens = mx.array([sequence.tokens[-1] for sequence in batch], mx.uint32)
        return cls(last_tokens, [1] * len(batch), [0] * len(batch), [()] * len(batch))


class Proposer:
    def __init__(self, loaded: LoadedModel, enabled: bool) -> None:
        forward, layout = loaded.forward, loaded.layout
        self.drafter = Drafter(loaded.drafter, loaded.vocabulary) if loaded.drafter else None
        self._enabled = enabled and layout.reuse != "never"
        self._payoff = Payoff(pads=not forward.ragged, redoes=not (layout.commits_part or forward.replays))
        self._accuracy = Accuracy(memory=200)  # Of the drafter, on all replies.

    def choose(self, batch: list[Sequence]) -> Choice | None:
        """None is a plain step."""
        if not (self._enabled and (self.drafter or any(sequence.lookup.confidence for sequence in batch))):
            return None
        usual = self._accuracy.chance(prior=0.7, weight=4)
        return self._payoff.choose([self._odds(sequence, usual) for sequence in batch], _context(batch))

    def propose(self, batch: list[Sequence], choice: Choice) -> Proposal:
        drafts = [it.lookup.draft(length) if length else [] for it, length in zip(batch, choice.copied, strict=True)]
        lengths = list(map(max, choice.copied, choice.drafted))
        columns: list[mx.array] = []
        drafting = [number for number, length in enumerate(choice.drafted) if length]
        if self.drafter and drafting:
            columns, seen = self.drafter.draft([batch[number] for number in drafting], choice.depth)
            for number, draft in zip(drafting, seen, strict=True):
                drafts[number] = draft[: lengths[number]]
        known: list[int] = []
        places: list[int] = []
        for number, (sequence, draft, width) in enumerate(zip(batch, drafts, choice.widths, strict=True)):
            own = [sequence.tokens[-1], *draft]
            places += range(len(known), len(known) + len(own))
            if len(draft) < lengths[number]:
                places += [
                    (at - len(columns)) * len(drafting) + drafting.index(number) for at in range(lengths[number])
                ]
            places += places[-1:] * (width - 1 - lengths[number])
            known += own
        return Proposal(_gathered(known, columns, places), choice.widths, lengths, drafts)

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
        self._payoff.record(choice, len(batch), _context(batch), seconds, hit=2 * sum(hits) > len(hits))

    def _odds(self, sequence: Sequence, usual: float) -> Odds:
        sampling, room = sequence.job.sampling, sequence.draft_room
        drafts = self.drafter and self.drafter.room(sequence) >= DEPTHS[-1]
        weight = _LOGIT_COPIES if sampling.adjusts or sampling.logprobs is not None else 1
        return Odds(
            sequence.lookup.confidence, sequence.accuracy.chance(usual, weight=8) if drafts else 0, room, weight
        )


def _context(batch: list[Sequence]) -> int:
    return sum(sequence.state.computed for sequence in batch)


def _gathered(known: list[int], columns: list[mx.array], places: list[int]) -> mx.array:
    """A place is among the known tokens or, counted from the end, in the columns."""
    if min(places) >= 0:
        return mx.array([known[place] for place in places], mx.uint32)
    tokens = mx.concatenate([mx.array(known, mx.uint32), *columns])
    places = [place % len(tokens) for place in places]
    return tokens if places == list(range(len(tokens))) else tokens[mx.array(places, mx.uint32)]
