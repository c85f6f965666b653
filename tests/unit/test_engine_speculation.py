"""Drafts from prompt lookup, smaller models and MTP heads, in a real engine."""

from functools import partial
from itertools import pairwise
from unittest.mock import Mock, patch

import mlx.core as mx
import pytest

from lungfish.cache.chain import Chain
from lungfish.engine.commands import Engine
from lungfish.engine.constraints import Constrainer
from lungfish.engine.forward.plain import PlainForward
from lungfish.engine.speculation import payoff
from lungfish.engine.speculation.payoff import Choice, Payoff
from lungfish.engine.state import State
from lungfish.memory.capacity import working_memory
from lungfish.messages.constraints import Constraints, ThinkingBudget
from lungfish.messages.entry import BLOCK
from lungfish.messages.runner import Drop, Halted, Keep, Missed, Release, Save, Stepped
from lungfish.tokens import pack
from tests.support.drafters import always_drafting, draft_row_by_row, head_apart, near_copy
from tests.support.engine import Driver, MlxOpsBackend, PlainBackend, TunedBackend, live_bytes, prepared, text
from tests.support.models import KINDS, VOCABULARY, tiny_model

# Few tokens, so that any drafts are often right and often wrong.
NARROW = {"logit_bias": {65: 30, 66: 30}, "temperature": 3.0, "frequency_penalty": 0.02, "logprobs": 1}
DIGITS = Constraints(grammar='%llguidance {"no_forcing": true}\nstart: /[0-9]{3}/ "abcdef" /[a-c]{9}/ "!" /[x-z]{8}/')
THOUGHT = Constraints(
    budget=ThinkingBudget(tokens=9, open="<", close="\x01", opened=True, closing=(1, 2, 3), ends_on_newline=False)
)
# Of sequences that share a batch.
RULES = [{}, {"temperature": 1.5, "top_k": 20}, NARROW, {"constraints": DIGITS, "temperature": 1.0}]


@pytest.fixture(autouse=True)
def _no_clock():
    with always_drafting():
        yield


def drafter_of(kind, source):
    return source and {"model": near_copy, "head": head_apart}[source](tiny_model(kind))


def run(driver, rules, length=40):
    replies = [driver.start(text(10 + 9 * number), length, **rule) for number, rule in enumerate(rules)]
    driver.finish()
    assert all(isinstance(reply.end, Halted) for reply in replies), [reply.end for reply in replies]
    return replies


def assert_same(guessed, plain):
    for reply, expected in zip(guessed, plain, strict=True):
        assert reply.tokens == expected.tokens
        chosen = [logprobs.chosen for logprobs in expected.logprobs]
        assert [logprobs.chosen for logprobs in reply.logprobs] == pytest.approx(chosen, abs=1e-3)
    assert 0 < sum(reply.accepted for reply in guessed) < sum(reply.drafted for reply in guessed)


@pytest.mark.parametrize(
    ("kind", "batch", "backend"),
    [
        *((kind, 2, PlainBackend) for kind in KINDS),
        *((kind, 1, PlainBackend) for kind in ("llama", "qwen3_5")),
        *((kind, 2, TunedBackend) for kind in ("llama", "qwen3_5_moe")),
        ("qwen3_5_moe", 2, MlxOpsBackend),
    ],
)
def test_prompt_lookup_saves_steps_and_computes_no_token_again(kind, batch, backend):
    plain = run(Driver(tiny_model(kind), backend=backend), [NARROW] * batch)
    driver = Driver(tiny_model(kind), backend=backend, speculation=True, lease=5)
    guessed = run(driver, [NARROW] * batch)
    assert_same(guessed, plain)
    assert all(reply.steps == 40 - reply.accepted for reply in guessed)
    chunks = [report.chunk.tokens for report in driver.reports if isinstance(report, Stepped) and report.chunk]
    assert sum(chunks) == sum(len(reply.prompt) - 1 for reply in guessed)


@pytest.mark.parametrize(
    ("kind", "source", "backend"),
    [
        *((kind, "model", PlainBackend) for kind in ("llama", "gemma3_text", "nemotron_h")),
        *(("qwen3_5", "model", backend) for backend in (TunedBackend, MlxOpsBackend)),
        *(("qwen3_5_moe", "head", backend) for backend in (PlainBackend, TunedBackend, MlxOpsBackend)),
    ],
)
def test_a_drafter_changes_no_reply_whatever_shares_the_batch(kind, source, backend):
    options = {"backend": backend, "pipelined": backend is not TunedBackend}
    plain = run(Driver(tiny_model(kind), **options), RULES)
    assert_same(
        run(Driver(tiny_model(kind), speculation=True, draft=drafter_of(kind, source), **options), RULES), plain
    )


@pytest.mark.parametrize("backend", [PlainBackend, TunedBackend])
@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
@pytest.mark.parametrize("rule", [*RULES[:2], {"temperature": 9.0, "presence_penalty": 3}, RULES[3]])
def test_a_drafter_has_the_models_noise_and_rules_so_a_copy_of_the_model_is_always_right(kind, backend, rule):
    [reply] = run(Driver(tiny_model(kind), backend=backend, speculation=True, draft=tiny_model(kind)), [rule], 26)
    assert reply.accepted == reply.drafted > 15


def test_a_drafters_windows_move_only_when_their_room_is_used_up():
    driver = Driver(tiny_model("gpt_oss"), backend=TunedBackend, speculation=True, draft=tiny_model("gpt_oss"))
    with patch.object(State, "_slide", autospec=True, side_effect=State._slide) as slide:
        reply = driver.start(text(BLOCK - 30), 60, stop=())
        driver.finish()
    assert reply.accepted == reply.drafted > 30
    assert slide.call_count <= 5  # Twice in each model, and once more to take back drafts from before a move.


def test_a_thought_ends_at_the_same_token_inside_a_draft(monkeypatch):
    monkeypatch.setattr("lungfish.chat.budget.GRACE", 5)
    rules = [{"constraints": THOUGHT}, {"constraints": THOUGHT, "temperature": 1.0}]
    plain = run(Driver(tiny_model("qwen3_5")), rules)
    assert all(reply.tokens[14:17] == [1, 2, 3] for reply in plain)
    assert_same(run(Driver(tiny_model("qwen3_5"), speculation=True, draft=tiny_model("qwen3_5")), rules), plain)


@pytest.mark.parametrize("vocabulary", [VOCABULARY - 32, VOCABULARY + 32])
def test_a_drafters_table_may_be_padded_to_another_size(vocabulary):
    rules = [NARROW, {"logit_bias": {VOCABULARY - 1: 100}}, RULES[3]]
    driver = Driver(tiny_model(), backend=TunedBackend, speculation=True, draft=tiny_model(vocab_size=vocabulary))
    assert_same(run(driver, rules), run(Driver(tiny_model(), backend=TunedBackend), rules))


@pytest.mark.parametrize(("kind", "source"), [("llama", "model"), ("qwen3_5", "head")])
@pytest.mark.parametrize("rules", [[{"temperature": 9.0}] * 2, [*RULES, {"constraints": THOUGHT}]])
def test_drafts_made_before_a_step_has_landed_are_those_made_after(kind, source, rules, monkeypatch):
    monkeypatch.setattr("lungfish.chat.budget.GRACE", 5)
    options = {"backend": TunedBackend, "speculation": True, "draft": drafter_of(kind, source), "snapshots": (30, 41)}
    with always_drafting(least=0.9), patch.object(payoff._Costs, "depths", (0, 3)):
        after = run(Driver(tiny_model(kind), **options), rules)
        forward = prepared(tiny_model(kind), TunedBackend, draft=options["draft"]).drafter.forward
        monkeypatch.setattr(forward, "drafting", drafting := Mock(wraps=partial(draft_row_by_row, forward)))
        ahead = run(Driver(tiny_model(kind), **options), rules)
    assert_same(ahead, after)
    assert drafting.call_count > 5
    if len(rules) == 2:  # They know no penalty or grammar.
        assert [(it.drafted, it.accepted) for it in ahead] == [(it.drafted, it.accepted) for it in after]


def test_a_drafter_with_a_shorter_context_stops_there():
    driver = Driver(tiny_model(), speculation=True, draft=tiny_model(max_position_embeddings=30))
    [reply] = run(driver, [{}], 60)
    assert reply.tokens == Driver(tiny_model()).generate(reply.prompt, 60)
    assert 0 < reply.accepted < 20


def test_a_model_that_cannot_replay_computes_a_wrong_step_again(monkeypatch):
    plain = run(Driver(tiny_model("qwen3_5")), [NARROW])
    driver = Driver(tiny_model("qwen3_5"), draft=head_apart(tiny_model("qwen3_5")))
    monkeypatch.setattr(driver.loaded.forward, "replays", False)
    driver.engine = Engine(driver.loaded, speculation=True)
    driver.engine.connect(driver.hear)
    with always_drafting(least=0.95):
        assert_same(run(driver, [NARROW]), plain)


@pytest.mark.parametrize("ruled", [{}, NARROW])
def test_rows_of_different_widths_and_sources_share_a_step(ruled, monkeypatch):
    def mixed(payoff, odds, context):
        if len(odds) == 4 and all(it.room > 7 for it in odds) and odds[3].lookup:
            return Choice(copied=(0, 0, 0, 7), drafted=(3, 0, 1, 0), widths=(4, 1, 2, 8))
        return None

    rules, options = [{}, {}, ruled, {"logit_bias": {65: 100}}], {"backend": TunedBackend, "lease": 99}
    plain = run(Driver(tiny_model("qwen3_5"), **options), rules)
    monkeypatch.setattr(Payoff, "choose", mixed)
    guessed = run(
        Driver(tiny_model("qwen3_5"), speculation=True, draft=drafter_of("qwen3_5", "model"), **options), rules
    )
    assert_same(guessed, plain)
    rounds = guessed[2].drafted
    assert [reply.drafted for reply in guessed] == [3 * rounds, 0, rounds, 7 * rounds]


def test_a_sequence_under_a_grammar_leaves_steps_queued_ahead(monkeypatch):
    events, compute, accept = [], PlainForward.__call__, Constrainer.accept
    driver = Driver(tiny_model(), pipelined=True, lease=99)
    monkeypatch.setattr(PlainForward, "__call__", lambda *arguments: events.append("pass") or compute(*arguments))
    monkeypatch.setattr(Constrainer, "accept", lambda *arguments: events.append("token") or accept(*arguments))
    run(driver, [{"constraints": DIGITS}], 20)
    assert events[:5] == ["pass", "pass", "pass", "token", "pass"]  # The first is the prompt's.


def test_a_mask_after_a_wrong_draft_is_not_that_of_the_draft():
    driver = Driver(tiny_model())
    driver.start(text(5), constraints=Constraints(grammar='start: "a" N "x" | "b" N "y"\nN: /[0-9]+/'))
    constrainer = driver.engine.loop.sequences[1].constrainer
    constrainer.mask(b"a1")
    constrainer.replay(b"b1")
    bits = int.from_bytes(constrainer.mask(), "little")
    assert bytes(token for token in range(256) if bits >> token & 1) == b"0123456789y"


def test_a_limit_that_only_a_draft_meets_does_not_fail_the_reply():
    class Brittle:
        def __init__(self):
            self.tokens, self.broken = [], False

        def try_consume_tokens(self, tokens):
            self.broken = True
            return 0

        def consume_tokens(self, tokens):
            self.tokens += tokens

        def consume_token(self, token):
            self.tokens.append(token)

        def is_error(self):
            return self.broken

        is_stopped = is_error

        def compute_bitmask(self):
            return bytes(self.tokens)

    constrainer = Constrainer(Brittle)
    constrainer.replay([0b101])
    assert constrainer.mask([7]) is None
    assert constrainer.mask() == bytes([0b101])


@pytest.mark.parametrize("source", [None, "model"])
@pytest.mark.parametrize("options", [{"presence_penalty": 0.1, "repetition_penalty": 1.1}, {"logprobs": 5}])
def test_the_widest_drafts_of_a_large_vocabulary_stay_within_the_footprint(options, source):
    model = tiny_model("qwen3_5", vocab_size=32768)
    driver = Driver(model, backend=TunedBackend, pipelined=False, speculation=True, lease=40, draft=source and model)
    replies = [driver.start([65] * 20, 40, logit_bias={65: 100}, **options) for _ in range(2)]
    before = live_bytes()
    mx.reset_peak_memory()
    driver.finish()
    footprint = driver.loaded.footprint
    assert all(reply.steps < 20 for reply in replies)
    assert mx.get_peak_memory() - before <= working_memory(footprint, 60, sequences=2) + 2 * footprint.adjuster


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5"])
def test_a_draft_never_jumps_over_a_snapshot(kind):
    positions = (20, 27, 33, 42)
    driver = Driver(tiny_model(kind), speculation=True, snapshots=positions)
    [reply] = run(driver, [NARROW])
    chain = Chain(pack(reply.prompt + reply.tokens))
    driver.engine.obey(Keep(attempt=reply.attempt, entries=tuple(map(chain.checkpoint, positions))))
    assert reply.steps < 40
    assert not any(isinstance(report, Missed) for report in driver.reports)


def test_a_stop_token_inside_a_draft_ends_the_reply():
    driver = Driver(tiny_model(), speculation=True, pipelined=False)
    # Each token in turn, and the prompt shows how that goes on.
    counting = {"logit_bias": {65 + rank: 1000 - 50 * rank for rank in range(10)}, "presence_penalty": 1000}
    reply = driver.start(list(b"ABCDEFGHIJ-"), 20, stop={ord("E")}, **counting)
    driver.finish()
    assert (bytes(reply.tokens), reply.steps, reply.end.computed) == (b"ABCDE", 4, 15)


# The prompt cache


def first_turn(driver, snapshot):
    """Runs a turn past a block's end. Gives the next prompt, and the entries up to a snapshot or the turn's end."""
    reply = driver.start(text(BLOCK - 15), 40, **NARROW)
    driver.finish()
    chain = Chain(pack(reply.prompt + reply.tokens))
    entries = (chain.blocks[0], chain.checkpoint(snapshot or reply.end.computed))
    driver.engine.obey(Release(attempt=reply.attempt, keep=entries))
    return reply.prompt + reply.tokens + text(9), entries


def through_the_disk(driver, entries, other):
    files = []
    driver.engine.save_to(files.append)
    for entry in entries:
        driver.engine.obey(Save(entry=entry))
    driver.engine.obey(Drop(keys=tuple(entry.key for entry in entries)))
    for packed in files:
        other.engine.admit(packed)


def second_turn(driver, prompt, entries=()):
    """The reply, and its drafter's state at the end."""
    reply = driver.start(prompt, 12, restore=tuple(entry.key for entry in entries), **NARROW)
    assert driver.engine.loop.sequences[reply.attempt].state.computed == (entries[-1].end if entries else 0)
    driver.finish()
    draft = driver.engine.loop.settle(reply.attempt, reply.end.computed).draft
    if not draft:
        return reply.tokens, []
    return reply.tokens, [
        it[:, :, : draft.own.computed] if it.shape[2] % BLOCK == 0 else it for it in draft.own.arrays()
    ]


@pytest.mark.parametrize(
    ("kind", "source", "backend", "snapshot"),
    [
        ("llama", "model", TunedBackend, None),
        ("qwen3_5", "model", TunedBackend, BLOCK + 9),
        ("qwen3_5", "model", MlxOpsBackend, None),
        ("qwen3_5_moe", "head", TunedBackend, None),
        ("qwen3_5_moe", "head", PlainBackend, BLOCK + 9),
    ],
)
@pytest.mark.parametrize("disk", [False, True])
def test_a_drafter_goes_on_from_the_cache_as_if_it_had_never_stopped(kind, source, backend, snapshot, disk):
    options = {"backend": backend, "speculation": True, "draft": drafter_of(kind, source), "chunk": 128, "lease": 300}
    driver = Driver(tiny_model(kind), snapshots=(snapshot,) if snapshot else (), **options)
    prompt, entries = first_turn(driver, snapshot)
    if disk:
        through_the_disk(driver, entries, driver)
    tokens, arrays = second_turn(driver, prompt, entries)
    expected_tokens, expected = second_turn(Driver(tiny_model(kind), **options), prompt)
    assert tokens == expected_tokens
    assert all(mx.allclose(*pair, atol=1e-3) for pair in zip(arrays, expected, strict=True))


def test_a_cache_hits_with_no_drafter_or_another_than_wrote_it():
    model = tiny_model("qwen3_5")
    drafts = [None, head_apart(model), near_copy(model), None]
    drivers = [Driver(model, backend=TunedBackend, speculation=True, draft=it, lease=300) for it in drafts]
    for writer, reader in pairwise(drivers):
        prompt, entries = first_turn(writer, None)
        through_the_disk(writer, entries, reader)
        assert second_turn(reader, prompt, entries)[0] == drivers[0].generate(prompt, 12, **NARROW)
        reader.engine.obey(Drop(keys=tuple(entry.key for entry in entries)))
        assert reader.replies[max(reader.replies)].drafted


def test_a_smaller_model_reads_again_at_each_turn_what_was_cached_without_it():
    writer, reader = (Driver(tiny_model(), speculation=True, draft=it, lease=300) for it in (None, tiny_model()))
    prompt, entries = first_turn(writer, None)
    through_the_disk(writer, entries, reader)
    for turn in range(3):
        reply = reader.start(prompt + text(200, turn), 20, restore=tuple(entry.key for entry in entries))
        reader.finish()
        assert reply.accepted == reply.drafted > 10
        chain = Chain(pack(prompt := reply.prompt + reply.tokens))
        entries = (*chain.blocks[: reply.end.computed // BLOCK], chain.checkpoint(reply.end.computed))
        reader.engine.obey(Release(attempt=reply.attempt, keep=entries))


@pytest.mark.parametrize("source", ["model", "head"])
def test_a_drafter_that_was_off_for_a_while_keeps_what_it_computes_afterwards(source):
    driver = Driver(tiny_model("qwen3_5"), speculation=True, draft=drafter_of("qwen3_5", source), lease=300)
    reply, files = driver.start(text(BLOCK - 40), 80, **NARROW), []
    driver.engine.save_to(files.append)
    with patch.object(Payoff, "choose", return_value=None):
        while reply.computed <= BLOCK:
            driver.step()
    driver.engine.obey(Save(entry=Chain(pack(reply.prompt + reply.tokens)).blocks[0], attempt=reply.attempt))
    driver.finish()
    last = Chain(pack(reply.prompt + reply.tokens)).checkpoint(reply.end.computed)
    driver.engine.obey(Save(entry=last, attempt=reply.attempt))
    for packed in files:
        driver.engine.admit(packed)
    again = driver.start(reply.prompt + reply.tokens, restore=tuple(packed.entry.key for packed in files))
    live, restored = (driver.engine.loop.sequences[it.attempt].state.draft for it in (reply, again))
    assert restored.position == live.position == last.end > live.own.computed + 10
    assert restored.own.computed == live.own.computed


@pytest.mark.parametrize("source", ["model", "head"])
def test_the_ram_tier_holds_a_drafters_state_within_what_the_ledger_counts(source):
    def held(draft):
        driver = Driver(tiny_model("qwen3_5"), backend=TunedBackend, speculation=True, draft=draft, lease=300)
        _, entries = first_turn(driver, None)
        before = live_bytes()
        driver.engine.obey(Drop(keys=tuple(entry.key for entry in entries)))
        return before - live_bytes(), sum(map(driver.loaded.footprint.entry, entries))

    (_, without), (found, counted) = held(None), held(drafter_of("qwen3_5", source))
    assert without < found <= counted
