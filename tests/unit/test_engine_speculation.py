import mlx.core as mx
import pytest

from lungfish.cache.chain import Chain
from lungfish.engine.speculation import WIDTHS, Drafter, Payoff
from lungfish.memory.capacity import working_memory
from lungfish.messages.runner import Keep, Missed
from lungfish.tokens import pack
from tests.support.engine import Driver, MlxOpsBackend, PlainBackend, TunedBackend, live_bytes, text
from tests.support.models import KINDS, tiny_model

# Few tokens, so that drafts are often right and often wrong.
NARROW = {"logit_bias": {65: 30, 66: 30}, "temperature": 3.0, "frequency_penalty": 0.02, "logprobs": 1}


@pytest.fixture
def always_worthwhile(monkeypatch):
    """Takes the clock out of the choice."""
    monkeypatch.setattr(Payoff, "best_width", lambda self, confidences, widths: max(widths[:2], default=1))


def drafter(tokens):
    return Drafter(pack(list(tokens)))


def run(driver, batch):
    replies = [driver.start(text(10 + 9 * number), 40, **NARROW) for number in range(batch)]
    driver.finish()
    return replies


@pytest.mark.usefixtures("always_worthwhile")
@pytest.mark.parametrize(
    ("kind", "batch", "backend"),
    [
        *((kind, 2, PlainBackend) for kind in KINDS),
        *((kind, 1, PlainBackend) for kind in ("llama", "qwen3_5")),
        *((kind, 2, TunedBackend) for kind in ("llama", "qwen3_5_moe")),
        ("qwen3_5_moe", 2, MlxOpsBackend),
    ],
)
def test_speculation_saves_steps_and_changes_nothing(kind, batch, backend):
    plain = run(Driver(tiny_model(kind), backend=backend), batch)
    guessed = run(Driver(tiny_model(kind), backend=backend, speculation=True, lease=5), batch)
    for expected, reply in zip(plain, guessed, strict=True):
        assert reply.tokens == expected.tokens
        chosen = [logprobs.chosen for logprobs in expected.logprobs]
        assert [logprobs.chosen for logprobs in reply.logprobs] == pytest.approx(chosen, abs=1e-3)
        assert reply.steps < expected.steps


@pytest.mark.parametrize("options", [{"presence_penalty": 0.1, "repetition_penalty": 1.1}, {"logprobs": 5}])
def test_the_widest_drafts_of_a_large_vocabulary_stay_within_the_footprint(options, monkeypatch):
    monkeypatch.setattr(Payoff, "best_width", lambda self, confidences, widths: max(widths, default=1))
    driver = Driver(tiny_model(vocab_size=32768), backend=TunedBackend, pipelined=False, speculation=True, lease=40)
    replies = [driver.start([65] * 20, 40, logit_bias={65: 100}, **options) for _ in range(2)]
    before = live_bytes()
    mx.reset_peak_memory()
    driver.finish()
    footprint = driver.loaded.footprint
    assert all(reply.steps < 20 for reply in replies)
    assert mx.get_peak_memory() - before <= working_memory(footprint, 60, sequences=2) + 2 * footprint.adjuster


@pytest.mark.usefixtures("always_worthwhile")
@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5"])
def test_a_draft_never_jumps_over_a_snapshot(kind):
    positions = (20, 27, 33, 42)
    driver = Driver(tiny_model(kind), speculation=True, snapshots=positions)
    [reply] = run(driver, 1)
    chain = Chain(pack(reply.prompt + reply.tokens))
    driver.engine.obey(Keep(attempt=reply.attempt, entries=tuple(map(chain.checkpoint, positions))))
    assert reply.steps < 40
    assert not any(isinstance(report, Missed) for report in driver.reports)


@pytest.mark.usefixtures("always_worthwhile")
def test_a_stop_token_inside_a_draft_ends_the_reply():
    driver = Driver(tiny_model(), speculation=True, pipelined=False)
    # Each token in turn, and the prompt shows how that goes on.
    counting = {"logit_bias": {65 + rank: 1000 - 50 * rank for rank in range(10)}, "presence_penalty": 1000}
    reply = driver.start(list(b"ABCDEFGHIJ-"), 20, stop={ord("E")}, **counting)
    driver.finish()
    assert (bytes(reply.tokens), reply.steps, reply.end.computed) == (b"ABCDE", 4, 15)


def test_a_draft_follows_the_longest_match_and_not_merely_the_latest():
    assert bytes(drafter(b"one two three, six three! one two three").draft(4)) == b", si"


def test_a_draft_of_a_repetition_goes_round():
    assert bytes(drafter(b"ababab").draft(5)) == b"ababa"


def test_bytes_that_match_across_the_edges_of_tokens_are_no_match():
    assert drafter([9, 1 << 8, 2 << 8, 3 << 8, 1 << 8, 7, 1, 2, 3]).confidence == 0


def test_confidence_grows_while_a_reply_copies_and_falls_when_guesses_fail():
    copying, wandering = drafter(text(100)), drafter(b"-")
    for token in text(100)[:40]:
        copying.append(token)
    for ending in text(20):
        for token in [*b"the", ending]:
            wandering.append(token)
    for token in b"the":
        wandering.append(token)
    assert copying.confidence > 0.85
    assert 0 < wandering.confidence < 0.4


def widths_chosen(confidence, seconds_of, steps=60, redoes=False):
    payoff, chosen = Payoff(redoes), []
    for _ in range(steps):
        chosen.append(payoff.best_width([confidence], WIDTHS))
        payoff.record(1, chosen[-1], seconds_of(chosen[-1]))
    return chosen


def test_good_guesses_get_wide_steps_where_width_is_cheap():
    assert widths_chosen(0.9, lambda width: 1 + width / 50)[-1] == 16


def test_speculation_turns_itself_off_where_a_wide_step_costs_as_much_as_its_tokens():
    chosen = widths_chosen(0.9, lambda width: width)
    assert 0 < sum(width > 1 for width in chosen) <= 2 * len(WIDTHS)
    assert chosen[-20:] == [1] * 20


def test_poor_guesses_are_never_tried():
    assert set(widths_chosen(0.2, lambda width: 1)) == {1}


def test_a_model_that_must_redo_a_wrong_step_needs_better_guesses():
    assert widths_chosen(0.5, lambda width: 1.1)[-1] > 1
    assert widths_chosen(0.5, lambda width: 1.1, redoes=True)[-1] == 1
