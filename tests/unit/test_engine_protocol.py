"""What a runner does with the scheduler's commands."""

from dataclasses import replace

import pytest

from lungfish.cache.chain import Chain
from lungfish.engine.commands import Engine
from lungfish.engine.distributed import RankGroup
from lungfish.engine.ranks.lockstep import Lockstep
from lungfish.engine.state import RamTier
from lungfish.messages.constraints import Constraints
from lungfish.messages.runner import Drop, Halt, Hello, Keep, Loaded, Missed, Plan, Release, Save, Stepped
from lungfish.tokens import pack, unpack
from tests.support.engine import Driver, text
from tests.support.models import EOS, VOCABULARY, tiny_model

both_ways = pytest.mark.parametrize("pipelined", [True, False])


def run_until_idle(driver):
    while driver.engine.loop.busy:
        driver.engine.loop.step()


def chunks(driver):
    return [report.chunk.tokens for report in driver.reports if isinstance(report, Stepped) and report.chunk]


@both_ways
def test_a_lease_lets_the_token_at_its_end_be_drawn_and_no_more(pipelined):
    driver = Driver(tiny_model(), pipelined=pipelined)
    reply = driver.start(text(10), 50)
    assert not driver.engine.loop.busy
    for until, tokens in ((6, 0), (10, 1), (15, 6)):
        driver.plan(until=until)
        run_until_idle(driver)
        assert (reply.computed, len(reply.tokens)) == (until, tokens)


def test_a_sequence_left_out_of_the_plan_waits_with_its_state():
    driver = Driver(tiny_model())
    expected = driver.generate(text(10), 20)
    reply = driver.start(text(10), 20)
    driver.step(5)
    driver.engine.obey(Plan(leases=()))
    run_until_idle(driver)
    assert 0 < len(reply.tokens) < 10
    driver.finish()
    assert (reply.tokens, chunks(driver)) == (expected, [9, 9])


@both_ways
def test_a_stream_gets_a_token_between_any_two_chunks_of_a_long_prompt(pipelined):
    driver = Driver(tiny_model(), pipelined=pipelined)
    stream = driver.start(text(4), 50)
    driver.step(3)
    before = len(stream.tokens)
    driver.start(text(321))
    driver.step(10)
    assert chunks(driver) == [3, *[32] * 10]
    assert len(stream.tokens) >= before + 10


def test_short_prompts_share_a_chunk():
    driver = Driver(tiny_model())
    for _ in range(4):
        driver.start(text(11))
    driver.step()
    assert chunks(driver) == [10, 10, 10]


@both_ways
def test_a_reply_ends_with_its_stop_token_and_its_neighbour_goes_on(pipelined):
    driver = Driver(tiny_model(), pipelined=pipelined)
    whole = driver.generate(text(10), 20)
    stopped, other = driver.start(text(10), 20, stop={whole[7]}), driver.start(text(10), 20)
    driver.finish()
    assert (stopped.tokens, other.tokens) == (whole[: whole.index(whole[7]) + 1], whole)


def test_a_resumed_reply_that_was_complete_halts_at_once():
    driver = Driver(tiny_model())
    assert driver.start(text(5), 9, reply=[65, EOS]).end
    assert driver.start(text(5), 2, reply=[65, 66]).end
    assert not driver.start([65, EOS], 2).end


def test_a_halt_first_reports_the_token_that_is_on_the_device():
    driver = Driver(tiny_model())
    reply = driver.start(text(10), 50)
    driver.step(4)
    seen = len(reply.tokens)
    driver.engine.obey(Halt(attempt=reply.attempt))
    assert (len(reply.tokens), reply.end.computed) == (seen + 1, 10 + seen)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3_text"])
@pytest.mark.parametrize("position", [21, 47], ids=["in prefill", "in decode"])
def test_a_snapshot_is_the_state_at_exactly_its_position(kind, position):
    driver = Driver(tiny_model(kind), snapshots=(position,))
    first, _ = driver.start(text(40), 30, logprobs=0), driver.start(text(3), 30)
    driver.finish()
    checkpoint = Chain(pack(first.prompt + first.tokens)).checkpoint(position)
    driver.engine.obey(Keep(attempt=first.attempt, entries=(checkpoint,)))
    driver.reports.clear()
    again = driver.start(text(40), 30, reply=first.tokens[:10], restore=(checkpoint.key,), logprobs=0)
    driver.finish()
    assert sum(chunks(driver)) == 49 - position
    assert again.tokens == first.tokens
    assert again.logprobs[0].chosen == pytest.approx(first.logprobs[10].chosen, abs=1e-4)


def test_a_new_scheduler_hears_of_parked_sequences_and_can_take_their_state():
    driver = Driver(tiny_model("qwen3_5"))
    expected = driver.generate(text(10), 20)
    driver.engine.obey(Release(attempt=1, keep=()))
    reply = driver.start(text(10), 20)
    driver.step(6)
    driver.engine.disconnect()
    assert not driver.engine.loop.busy
    driver.engine.connect(driver.hear)
    [parked] = driver.reports[-1].parked
    computed = len(unpack(parked.tokens))
    assert unpack(parked.tokens) == (text(10) + expected)[:computed]

    checkpoint = Chain(parked.tokens).checkpoint(computed)
    driver.engine.obey(Release(attempt=parked.attempt, keep=(checkpoint,)))
    del driver.replies[reply.attempt]
    driver.engine.connect(driver.hear)
    hello = driver.reports[-1]
    assert isinstance(hello, Hello)
    assert (hello.held, hello.parked) == ((checkpoint,), ())
    assert driver.generate(text(10), 20, reply=expected[: computed - 9], restore=(checkpoint.key,)) == expected
    assert chunks(driver) == [9, 9]


def test_saved_state_can_be_loaded_by_another_runner():
    first, second = Driver(tiny_model(), chunk=300), Driver(tiny_model())
    expected = first.generate(text(260))
    [block] = Chain(pack(text(260))).blocks
    first.engine.obey(Save(entry=block, attempt=1))
    assert first.reports[-1] == Missed(keys=(block.key,))
    first.engine.save_to(second.engine.admit)
    first.engine.obey(Save(entry=block, attempt=1))
    assert second.reports[-1] == Loaded(entry=block, usable=True)
    assert (second.generate(text(260), restore=(block.key,)), chunks(second)) == (expected, [3])


def test_state_that_is_gone_is_only_a_miss():
    driver = Driver(tiny_model())
    assert driver.generate(text(10), restore=("gone",)) == driver.generate(text(10))
    assert Missed(keys=("gone",)) in driver.reports


@pytest.mark.parametrize(
    "flaw", [{"prompt": [65, VOCABULARY]}, {"prompt": [65], "constraints": Constraints(grammar="not a grammar (")}]
)
def test_a_bad_request_fails_alone(flaw):
    driver = Driver(tiny_model())
    expected = driver.generate(text(10))
    good, bad = driver.start(text(10)), driver.start(**flaw)
    driver.finish()
    assert (good.tokens, bad.end.cause) == (expected, "exception")
    checkpoint = Chain(pack([65])).checkpoint(1)
    driver.engine.obey(Halt(attempt=bad.attempt))
    driver.engine.obey(Release(attempt=bad.attempt, keep=(checkpoint,)))
    assert driver.reports[-1] == Missed(keys=(checkpoint.key,))


def test_a_grammar_holds_its_own_sequence_and_no_other():
    driver = Driver(tiny_model())
    expected = driver.generate(text(10))
    free = driver.start(text(10))
    held = driver.start(text(10), constraints=Constraints(grammar="start: /[0-9]{5}/"), temperature=1)
    driver.finish()
    assert free.tokens == expected
    assert bytes(held.tokens[:5]).isdigit()
    assert held.tokens[5:] == [EOS]


class Failing:
    steps, ragged = "fast", False

    def __init__(self, error):
        self.error = error

    def __call__(self, batch):
        raise self.error

    def separate(self):
        pass


def driver_with(**parts):
    driver = Driver(tiny_model())
    driver.engine = Engine(replace(driver.loaded, **parts), speculation=False)
    driver.engine.connect(driver.hear)
    return driver


@pytest.mark.parametrize(("error", "cause"), [(MemoryError(), "memory"), (ValueError("shape"), "exception")])
def test_a_failed_chunk_is_reported_with_its_cause(error, cause):
    driver = driver_with(forward=Failing(error))
    reply = driver.start(text(10))
    driver.finish()
    assert (reply.end.cause, driver.engine.loop.sequences) == (cause, {})


def test_a_device_error_ends_the_runner():
    driver = driver_with(forward=Failing(RuntimeError("[METAL] Command buffer execution failed")))
    driver.start(text(10))
    with pytest.raises(RuntimeError):
        driver.finish()


class RanksWithNoCache(RankGroup):
    alone = False

    def all_min(self, value):
        return 0

    def all_equal(self, value):
        return True


def test_a_rank_starts_from_nothing_when_another_lacks_the_state():
    driver = driver_with(ranks=RanksWithNoCache())
    expected = driver.generate(text(10))
    checkpoint = Chain(pack(text(10))).checkpoint(8)
    driver.engine.obey(Release(attempt=1, keep=(checkpoint,)))
    assert (driver.generate(text(10), restore=(checkpoint.key,)), chunks(driver)) == (expected, [9, 9])
    assert not any(isinstance(report, Missed) for report in driver.reports)


def test_a_lost_rank_is_not_blamed_on_the_request_that_was_starting():
    class LostRanks(RanksWithNoCache):
        def all_min(self, value):
            raise RuntimeError("[ring] connection to a peer was lost")

    driver = driver_with(ranks=LostRanks())
    with pytest.raises(RuntimeError):
        driver.start(text(10))
    assert driver.replies[1].end is None


def test_running_out_of_memory_ends_a_rank_since_the_others_are_still_in_the_step():
    driver = driver_with(forward=Failing(MemoryError()), ranks=RanksWithNoCache())
    driver.start(text(10))
    with pytest.raises(MemoryError):
        driver.finish()


@pytest.mark.parametrize("pipelined", [True, False])
def test_quick_steps_share_a_report_but_no_token_waits_for_an_idle_runner(pipelined):
    expected = Driver(tiny_model()).generate(text(10), 40)
    driver = Driver(tiny_model(), pipelined=pipelined, report_seconds=3600)
    reply = driver.start(text(10), 40, logprobs=1)
    for until in (32, 49):
        driver.plan(until=until)
        while driver.engine.loop.busy:
            driver.engine.loop.step()
        assert reply.tokens == expected[: until - 9]
    advances = [advance for report in driver.reports for advance in getattr(report, "advances", ()) if advance.tokens]
    assert [len(advance.logprobs) for advance in advances] == [1, 16, 6, 16, 1]


def test_persistence_may_die_while_an_entry_is_being_packed(monkeypatch):
    driver = Driver(tiny_model())
    reply = driver.start(text(300), 1)
    driver.finish()
    sent, export = [], RamTier.export

    def export_and_lose_the_link(*arguments):
        driver.engine.save_to(None)
        return export(*arguments)

    monkeypatch.setattr(RamTier, "export", export_and_lose_the_link)
    driver.engine.save_to(sent.append)
    [block] = Chain(pack(reply.prompt)).blocks
    driver.engine.obey(Save(entry=block, attempt=reply.attempt))
    assert [packed.entry for packed in sent] == [block]


def test_on_a_rank_a_loaded_entry_does_not_overtake_the_order_to_drop_its_older_copy():
    driver, saved = Driver(tiny_model(), chunk=300), []
    driver.generate(text(260))
    [block] = Chain(pack(text(260))).blocks
    driver.engine.save_to(saved.append)
    driver.engine.obey(Release(attempt=1, keep=(block,)))
    driver.engine.obey(Save(entry=block))
    lockstep = Lockstep(driver.engine, driver.loaded.ranks)
    lockstep.obey(Drop(keys=(block.key,)))
    lockstep.admit(*saved)
    lockstep.step()
    driver.engine.connect(driver.hear)
    assert driver.reports[-1].held == (block,)
