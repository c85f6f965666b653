"""The scheduler's use of the prompt cache, in a simulated world."""

import pytest

from lungfish.messages import persistence
from lungfish.messages.entry import BLOCK
from lungfish.scheduling.checkpoints import INTERVAL
from lungfish.scheduling.prefix_cache import WINDOW_ENTRIES
from tests.support.simulation import KV, WEIGHTS, Simulation, text

both_kinds = pytest.mark.parametrize("reuse", ["anywhere", "checkpoints"])


@both_kinds
@pytest.mark.parametrize("restart", [False, True])
def test_the_next_turn_a_retry_and_a_new_chat_each_reuse_their_prefix(reuse, restart):
    world = Simulation(reuse=reuse)
    system, question = text(700), text(150, 1)
    marks = {"system_end": 700, "history_end": 845}
    first = world.ask(system + question, 30, **marks)
    if restart:
        world.restart_everything()
    assert world.ask(system + question, 30, **marks).cached == 845
    assert world.ask(system + question + first.reply + text(20, 2), system_end=700).cached == 879
    assert world.ask(system + text(90, 3), system_end=700).cached == 700


@both_kinds
def test_requests_that_arrive_together_compute_their_shared_prefix_once(reuse):
    world = Simulation(reuse=reuse)
    clients = [world.submit(text(3000) + text(40, seed), 50, system_end=3000) for seed in range(1, 5)]
    world.settle()
    assert all(client.served for client in clients)
    assert world.prefilled <= 3000 + 4 * 40


@pytest.mark.parametrize(("reuse", "bound"), [("anywhere", BLOCK), ("checkpoints", INTERVAL)])
def test_a_killed_runner_recomputes_only_the_tail(reuse, bound):
    world = Simulation(reuse=reuse)
    client = world.submit(text(5000), 900)
    # The checkpoint before the reply waits for the turn to end, and is lost.
    world.run_until(lambda: len(client.reply) > 500 and world.status().cache.unsaved == 1, steps=5)
    world.kill_runner()
    world.settle()
    assert client.served
    assert 0 < world.status().counters.recomputed_tokens <= bound


def test_a_cancelled_prefill_keeps_what_it_computed():
    world = Simulation(disk_cache=0)
    client = world.submit(text(9000))
    world.run_until(lambda: world.prefilled > 2000, steps=1)
    world.cancel(client)
    world.settle()
    assert world.ask(text(9000)).cached > 2000
    assert world.prefilled == 9000


def test_the_ram_tier_evicts_the_oldest_but_keeps_the_system_prompt_longest():
    world = Simulation(prompt_cache=2200 * KV, disk_cache=0)
    world.ask(text(512) + text(300, 1), system_end=512)
    for seed in range(2, 7):
        world.ask(text(600, seed))
        assert world.status().cache.ram.bytes <= 2200 * KV
    assert world.ask(text(600, 6)).cached == 599
    assert world.ask(text(512) + text(300, 1), system_end=512).cached == 512
    assert world.ask(text(600, 2)).cached == 0


def test_the_ram_tier_leaves_the_reserve_free():
    world = Simulation(room=4000 * KV, reserve=3000 * KV, disk_cache=0)
    for seed in range(4):
        world.ask(text(600, seed))
    assert 0 < world.runners[0].memory - WEIGHTS <= 1000 * KV


def test_with_no_ram_tier_state_still_passes_through_the_disk():
    world = Simulation(prompt_cache=0)
    world.ask(text(3000))
    assert not world.runners[0].ram
    assert world.ask(text(3000)).cached == 2999
    assert world.status().cache.disk.hit_tokens == 2999


@pytest.mark.parametrize(("prefill_rate", "loads"), [(100, True), (10**6, False)])
def test_after_a_restart_a_prompt_is_loaded_unless_recomputing_is_clearly_quicker(prefill_rate, loads):
    world = Simulation(prompt_cache=0)
    world.prefill_rate = prefill_rate
    world.ask(text(60_000))
    world.restart_everything()
    assert (world.ask(text(60_000)).cached == 59_999) is loads


def test_the_newest_conversations_are_warmed_at_start():
    world = Simulation()
    for seed in range(6):
        world.ask(text(600, seed))
    world.restart_everything()
    world.settle()
    prefixes = [state for _, state in world.runners[0].ram.values()]
    assert text(600, 5)[:512] in prefixes
    assert text(600, 0)[:512] not in prefixes


def test_a_long_conversation_keeps_few_checkpoints():
    world = Simulation(reuse="checkpoints")
    prompt = text(500)
    for turn in range(30):
        prompt = prompt + text(200, turn)
        prompt += world.ask(prompt, 10, system_end=500, history_end=len(prompt) - 3).reply
    for held in (world.files, world.runners[0].ram):
        ends = [entry.end for entry, _ in held.values() if entry.kind == "checkpoint"]
        assert {500, len(prompt) - 1} <= set(ends)
        assert len(ends) <= 9


def test_a_stalled_disk_does_not_hold_up_decoding_and_the_chain_is_mended_after():
    world = Simulation()
    world.disk_works = False
    client = world.submit(text(6000), 600)
    world.run_until(lambda: len(client.reply) > 100)
    world.disk_works = True
    world.restart_persistence()
    world.settle()
    assert sum(entry.kind == "block" for entry, _ in world.files.values()) == 6599 // BLOCK


def test_a_conversation_that_fills_memory_still_reaches_the_disk():
    world = Simulation(room=2800 * KV)
    world.ask(text(2550))
    world.restart_everything()
    assert len(world.files) >= 8


def test_a_full_disk_is_not_sent_the_whole_conversation_again_with_every_block():
    world = Simulation()
    world.disk_full = True
    client = world.submit(text(12_000), 1500)
    world.run_until(lambda: len(client.reply) > 1000, steps=10)
    assert world.written < 2 * 13_000 // BLOCK
    world.disk_full = False
    world.settle()
    assert sum(entry.kind == "block" for entry, _ in world.files.values()) == 13_499 // BLOCK


def test_a_disk_that_hangs_is_sent_one_window_and_is_used_again_once_it_answers():
    world = Simulation()
    world.disk_works = False
    client = world.submit(text(9000), 1300)
    world.run_for(45, steps=1)
    assert world.written <= WINDOW_ENTRIES
    world.disk_works = True
    world.settle()
    assert client.served
    assert sum(entry.kind == "block" for entry, _ in world.files.values()) == 10_299 // BLOCK


def test_a_long_first_step_is_not_taken_for_a_dead_disk():
    world = Simulation(prompt_cache=0)
    world.ask(text(3000))
    world.runners[0].busy_until = world.now + 30
    world.submit(text(50, 1))
    assert world.ask(text(3000)).cached == 2999


def test_a_request_that_has_waited_long_still_lets_the_last_turn_reach_the_disk():
    world = Simulation(room=3300 * KV, reuse="checkpoints")
    first = world.submit(text(1700), 300)
    world.submit(text(2900, 1))
    world.run_until(lambda: not first.waiting, steps=1)
    world.settle()
    assert world.ask(text(1700) + first.reply + text(9, 2)).cached == 1999


def test_what_was_loaded_for_a_request_is_not_evicted_for_anothers_chunk():
    world = Simulation(room=16_000 * KV)
    world.ask(text(6000))
    for seed in (1, 2):
        world.ask(text(6000, seed))
    world.restart_scheduler()
    world.ask(text(6000, 3))
    reads, to_persistence = [], world.to_persistence
    world.to_persistence = lambda order: (reads.append(order), to_persistence(order))
    world.submit(text(4000, 4))
    assert world.ask(text(6000)).cached == 5999
    keys = [order.key for order in reads if isinstance(order, persistence.Read)]
    assert len(keys) == len(set(keys)) > 10


def test_an_entry_that_arrives_twice_is_not_counted_after_a_sequence_has_taken_it():
    world = Simulation(room=5000 * KV)
    world.ask(text(3000))
    world.runners[0].arriving.extend(world.files.values())
    world.runners[0].run(0)
    first = world.ask(text(3000), 20)
    assert world.ask(text(3000) + first.reply).cached == 3019
