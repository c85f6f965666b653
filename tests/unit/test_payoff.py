"""The choice of drafts, and prompt lookup."""

from collections import Counter

import mlx.core as mx
import pytest

from lungfish.engine.lookup import PromptLookup
from lungfish.engine.speculation.drafter import Drafter
from lungfish.engine.speculation.payoff import Odds, Payoff
from lungfish.memory.chunks import MIN_CHUNK
from lungfish.tokens import pack
from tests.support.engine import Driver, TunedBackend, text
from tests.support.models import tiny_model


def lookup(tokens):
    return PromptLookup(pack(list(tokens)))


def test_a_draft_follows_the_longest_match_and_not_merely_the_latest():
    assert bytes(lookup(b"one two three, six three! one two three").draft(4)) == b", si"


def test_a_draft_of_a_repetition_goes_round():
    assert bytes(lookup(b"ababab").draft(5)) == b"ababa"


def test_bytes_that_match_across_the_edges_of_tokens_are_no_match():
    assert lookup([9, 1 << 8, 2 << 8, 3 << 8, 1 << 8, 7, 1, 2, 3]).confidence == 0


def test_confidence_grows_while_a_reply_copies_and_falls_when_guesses_fail():
    copying, wandering = lookup(text(100)), lookup(b"-")
    for token in text(100)[:40]:
        copying.append(token)
    for ending in text(20):
        for token in [*b"the", ending]:
            wandering.append(token)
    for token in b"the":
        wandering.append(token)
    assert copying.confidence > 0.85
    assert 0 < wandering.confidence < 0.4


def cost(token=0.02, depth=0.1):
    """In plain steps: that of each drafted token, and of each pass of the drafter."""
    return lambda choice: 1 + token * (sum(choice.widths) - len(choice.widths)) + depth * choice.depth


def choices(odds, seconds_of, steps=60, payoff=None):
    payoff, chosen = payoff or Payoff(pads=False, redoes=False), []
    for _ in range(steps):
        chosen.append(choice := payoff.choose(odds, 0))
        payoff.record(choice, len(odds), 0, seconds_of(choice) if choice else 1)
    return chosen


def test_a_long_copy_gets_the_widest_step_where_width_is_cheap():
    assert choices([Odds(0.95, 0.7, 99)], cost())[-1].copied == (15,)


@pytest.mark.parametrize(("chance", "depth", "best"), [(0.8, 0.15, 4), (0.8, 0.5, 2), (0.4, 0.2, 1), (0.95, 0.05, 7)])
def test_a_drafter_goes_as_deep_as_pays(chance, depth, best):
    assert choices([Odds(0, chance, 99)], cost(depth=depth))[-1].drafted == (best,)


def test_rows_take_what_suits_each_within_their_room():
    odds = [Odds(0.95, 0.7, 99), Odds(0.3, 0.8, 99), Odds(0, 0.8, 2), Odds(0, 0.05, 99)]
    choice = choices(odds, cost(token=0.005, depth=0.02))[-1]
    assert (choice.copied, choice.drafted[::2], choice.drafted[3]) == ((15, 0, 0, 0), (0, 1), 0)
    assert choice.widths == (16, 1 + choice.depth, 2, 1)


def test_padded_rows_share_the_least_room():
    odds = [Odds(0.95, 0, 99), Odds(0, 0, 4)]
    choice = choices(odds, cost(), payoff=Payoff(pads=True, redoes=False))[-1]
    assert (choice.copied, choice.widths) == ((3, 0), (4, 4))


@pytest.mark.parametrize(("batch", "weight"), [(1, 4), (3, 1), (8, 1), (16, 1), (31, 1), (32, 1)])
def test_no_step_takes_more_memory_than_the_smallest_chunk(batch, weight):
    chosen = list(filter(None, choices([Odds(0.99, 0.9, 99, weight)] * batch, lambda choice: 1)))
    assert bool(chosen) == (batch <= 16)
    assert all(batch + weight * (sum(choice.widths) - batch) <= MIN_CHUNK for choice in chosen)


def test_each_size_of_batch_is_judged_by_itself():
    payoff = Payoff(pads=False, redoes=False)
    crowded = choices([Odds(0, 0.8, 99)] * 4, cost(token=0.25), payoff=payoff)
    alone = choices([Odds(0, 0.8, 99)], cost(token=0.25), payoff=payoff)
    assert any(crowded)
    assert not any(crowded[-40:])
    assert all(alone[-40:])


@pytest.mark.parametrize(("chance", "depth"), [(0.02, 0.1), (0.02, 1), (0.8, 1)])
def test_a_useless_or_slow_drafter_costs_under_two_percent(chance, depth):
    chosen = choices([Odds(0, chance, 99)], cost(depth=depth), steps=2000)
    assert 0 < sum(cost(depth=depth)(choice) - 1 for choice in chosen if choice) < 0.02 * len(chosen)


def test_a_poor_drafter_is_probed_and_again_at_once_if_it_was_right():
    payoff, odds = Payoff(pads=False, redoes=False), [Odds(0, 0.02, 99)]
    assert Counter(choice and choice.probe for choice in choices(odds, cost(), 16, payoff)) == {None: 16}
    for hit in (True, False):
        probe = payoff.choose(odds, 0)
        assert (probe.probe, probe.drafted) == (True, (1,))
        payoff.record(probe, 1, 0, 1.1, hit)
    assert payoff.choose(odds, 0) is None


def test_what_a_busy_moment_cost_is_forgotten():
    payoff, odds = Payoff(pads=False, redoes=False), [Odds(0, 0.8, 99)]
    assert not choices(odds, lambda choice: 2, payoff=payoff)[-1]
    assert choices(odds, cost(), steps=220, payoff=payoff)[-1]


def test_a_model_that_must_redo_a_wrong_step_needs_better_guesses():
    assert choices([Odds(0.5, 0, 99)], lambda choice: 1.1)[-1]
    assert not choices([Odds(0.5, 0, 99)], lambda choice: 1.1, payoff=Payoff(pads=False, redoes=True))[-1]


def test_a_drafter_that_is_never_right_is_only_probed_once_that_is_known(monkeypatch):
    record, rounds = Payoff.record, []

    def timed(self, choice, batch, context, seconds, hit):
        if choice and choice.depth:
            rounds.append(choice.probe)
        record(self, choice, batch, context, 1 + 0.15 * choice.depth if choice else 1, hit)

    monkeypatch.setattr(Payoff, "record", timed)
    monkeypatch.setattr(Drafter, "draft", lambda self, batch, depth: mx.array([batch[0].tokens[-1]] + [0] * depth))
    driver = Driver(
        tiny_model(), backend=TunedBackend, pipelined=False, speculation=True, draft=tiny_model(), lease=300
    )
    for _ in range(4):
        driver.generate(text(9), 300, temperature=1.0)
    first_probe = rounds.index(True)
    assert 2 < first_probe < 12
    assert rounds[first_probe:].count(False) <= 2  # Its timing expires once before it has lost all credit.
