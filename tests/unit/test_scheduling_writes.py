"""Which checkpoints reach the disk, and when, in a simulated world."""

import pytest

from lungfish.scheduling.checkpoints import INTERVAL
from tests.support.simulation import KV, WEIGHTS, Simulation, text

SYSTEM = 500
MB = 1000 * KV
either_template = pytest.mark.parametrize("keeps_replies", [True, False])


class Conversation:
    """A template that drops a reply's thought leaves the checkpoint after the reply off the next turn's chain."""

    def __init__(self, world, keeps_replies=True, seed=0):
        self.world, self.keeps_replies, self.seed = world, keeps_replies, seed
        self.tokens = text(SYSTEM)

    def turn(self, length=40):
        self.tokens += text(length, self.seed + len(self.tokens))
        client = self.world.submit(self.tokens, 10, system_end=SYSTEM, history_end=len(self.tokens) - 3)
        self.world.run_until(lambda: not client.waiting and not self.world.status().running)
        assert client.served
        self.tokens = self.tokens + client.reply if self.keeps_replies else self.tokens[:-3]
        return client


def simulation(snapshot=100 * KV, **settings):
    """Its `checkpoints` are the ends of all that the disk has been sent."""
    world = Simulation(reuse="checkpoints", **settings)
    world.footprint = world.footprint.model_copy(update={"snapshot": snapshot})
    world.restart_everything()
    world.checkpoints, serve = [], world._serve_disk

    def note(order):
        if isinstance(order, tuple) and order[1].kind == "checkpoint":
            world.checkpoints.append(order[1].end)
        serve(order)

    world._serve_disk = note
    return world


@either_template
def test_short_turns_write_the_system_prompt_each_interval_and_the_last_turn(keeps_replies):
    world = simulation()
    conversation = Conversation(world, keeps_replies)
    for _ in range(40):
        conversation.turn()
    world.run_for(2)
    length = len(conversation.tokens)
    assert set(world.checkpoints) == {SYSTEM, *range(INTERVAL, length, INTERVAL)}
    assert world.status().cache.unsaved == 2
    world.settle()
    assert len(world.checkpoints) == 5
    world.restart_everything()
    assert conversation.turn().cached >= length - 1


def test_conversations_that_take_turns_each_keep_their_last():
    world = simulation()
    conversations = [Conversation(world, seed=seed) for seed in (1000, 2000)]
    for conversation in conversations * 3:
        conversation.turn()
    world.settle()
    assert len(world.checkpoints) == 1 + 2 + 2
    world.restart_everything()
    assert [len(each.tokens) - 1 for each in conversations] == [each.turn().cached for each in conversations]


@pytest.mark.parametrize(("snapshot", "seconds"), [(100 * KV, 5), (6 * MB, 12), (100 * MB, 25)])
def test_the_last_turn_waits_longer_the_larger_it_is(snapshot, seconds):
    world = simulation(snapshot)
    Conversation(world).turn()
    world.run_for(seconds - 1)
    assert (world.checkpoints, world.status().cache.unsaved) == ([SYSTEM], 2)
    world.run_for(3)
    assert (len(world.checkpoints), world.status().cache.unsaved) == (3, 0)


@pytest.mark.parametrize(("prefill_rate", "gap"), [(200, INTERVAL), (2000, 4 * INTERVAL)])
def test_a_long_prompt_writes_a_checkpoint_for_each_second_of_work_per_25_mb(prefill_rate, gap):
    world = simulation(45 * MB, room=10**10)
    world.prefill_rate = prefill_rate
    client = world.submit(text(13 * INTERVAL))
    world.run_until(lambda: world.prefilled > 12 * INTERVAL, steps=1)
    world.pause(client)
    world.run_for(3)
    assert world.checkpoints == list(range(gap, 12 * INTERVAL + 1, gap))


@either_template
@pytest.mark.parametrize("turns", [3, 11, 25])
def test_a_crash_between_quick_turns_costs_at_most_an_interval(keeps_replies, turns):
    world = simulation()
    conversation = Conversation(world, keeps_replies)
    for _ in range(turns):
        conversation.turn(90)
    world.run_for(1)
    world.restart_everything()
    assert 0 < len(conversation.tokens) - conversation.turn().cached <= INTERVAL


@pytest.mark.parametrize("limit", [{"prompt_cache": 1200 * KV}, {"room": 3300 * KV}])
def test_the_last_turn_is_written_before_another_conversation_evicts_it(limit):
    world = simulation(**limit)
    conversation = Conversation(world)
    conversation.turn()
    began, other = world.now, world.submit(text(2500, 1))
    world.run_until(lambda: not other.waiting)
    world.run_for(1)
    assert world.now - began < 5
    assert not any(entry.end == len(conversation.tokens) - 1 for entry, _ in world.runners[0].ram.values())
    assert len(conversation.tokens) - 1 == conversation.turn().cached


def test_the_last_turn_is_written_before_a_growing_reply_evicts_it():
    world = simulation(room=3000 * KV)
    conversation = Conversation(world)
    conversation.turn()
    other = world.submit(text(20, 1), 2600)
    world.run_until(lambda: not other.waiting, steps=40)
    assert len(conversation.tokens) - 1 == conversation.turn().cached


@pytest.mark.parametrize("cause", ["stop", "idle timeout", "another model"])
def test_nothing_waits_for_an_idle_conversation_and_nothing_is_lost(cause):
    world = simulation(100 * MB, room=10**9, idle_timeout=1 if cause == "idle timeout" else None)
    conversation = Conversation(world)
    conversation.turn()
    began = world.now
    if cause == "stop":
        world.core.flush()
        world.run_until(lambda: world.core.flushed)
    else:
        if cause == "another model":
            world.weights_on_disk = lambda _: world.ceiling - WEIGHTS // 2
            world.submit(text(10), model="b")
        world.run_until(lambda: "a" not in world.models)
    assert world.now - began < 10
    assert len(conversation.tokens) - 1 in world.checkpoints


def test_a_new_scheduler_writes_the_last_turn_that_the_old_one_had_put_off():
    world = simulation()
    conversation = Conversation(world)
    conversation.turn()
    world.run_for(1)
    assert world.checkpoints == [SYSTEM]
    world.restart_scheduler()
    world.run_for(8)
    world.restart_everything()
    assert len(conversation.tokens) - 1 == conversation.turn().cached
