"""The scheduler's rules one at a time, in a simulated world."""

import random

import pytest

from lungfish.cache.entry import BLOCK
from lungfish.messages import scheduler
from lungfish.messages.refusal import Broken, OverBudget, QueueFull
from lungfish.scheduling.checkpoints import INTERVAL
from tests.support.simulation import KV, WEIGHTS, Simulation

both_kinds = pytest.mark.parametrize("reuse", ["anywhere", "checkpoints"])


def text(length, seed=0):
    return random.Random(seed).choices(range(1000), k=length)


def test_no_more_than_the_limit_run_and_the_rest_go_in_order():
    world = Simulation(max_running_requests=2)
    clients = [world.submit(text(40, seed), 60) for seed in range(6)]
    order = []
    while len(order) < len(clients):
        world.tick(1)
        order += [client for client in clients if client.cached is not None and client not in order]
    world.settle()
    assert order == clients
    assert world.most_running == 2


def test_a_full_queue_refuses_new_requests_but_not_resubmitted_ones():
    world = Simulation(max_running_requests=1, max_queued_requests=2)
    *accepted, refused = (world.submit(text(40, seed), 50) for seed in range(4))
    assert refused.refusal == QueueFull(limit=2)
    world.restart_scheduler()
    world.settle()
    assert all(client.served for client in accepted)


def test_a_short_prompt_does_not_wait_for_a_long_one():
    world = Simulation()
    long, short = world.submit(text(20_000)), world.submit(text(50, 1))
    world.run_until(lambda: short.served, steps=1)
    assert not long.reply


def test_a_paused_request_stands_still_while_others_go_on():
    world = Simulation()
    paused, other = world.submit(text(10), 200), world.submit(text(10, 1), 200)
    world.core.from_front(scheduler.Pause(id=paused.job.id, paused=True))
    world.core.schedule()
    world.run_until(lambda: other.served)
    assert not paused.reply
    world.core.from_front(scheduler.Pause(id=paused.job.id, paused=False))
    world.settle()
    assert paused.served


def test_a_request_that_always_kills_the_runner_fails_alone():
    world = Simulation()
    bystanders = [world.submit(text(300, seed), 100) for seed in range(3)]
    poison = world.submit(text(50, 9))
    world.poison.add(poison.job.id)
    world.settle()
    assert isinstance(poison.refusal, Broken)
    assert all(client.served for client in bystanders)
    assert world.excused == 1


def test_a_reply_that_keeps_advancing_survives_any_number_of_kills():
    world = Simulation()
    client = world.submit(text(50), 200)
    for _ in range(12):
        sent = len(client.reply)
        world.run_until(lambda sent=sent: len(client.reply) > sent, steps=1)
        world.kill_runner()
    world.settle()
    assert client.served


def test_running_out_of_memory_requeues_with_smaller_chunks():
    world = Simulation()
    client = world.submit(text(9000))
    world.run_until(lambda: world.prefilled > 2000, steps=1)
    [before] = world.runners[0].leases
    world.runners[0].run_out_of_memory()
    world.run_until(lambda: any(lease.attempt != before.attempt for lease in world.runners[0].leases), steps=0)
    assert world.runners[0].leases[0].chunk < before.chunk
    world.settle()
    assert client.served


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
    world.run_until(lambda: len(client.reply) > 500 and not world.status().cache.unsaved, steps=5)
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


def test_growing_replies_preempt_the_youngest_and_all_finish():
    world = Simulation(room=3000 * KV)
    oldest, *_ = clients = [world.submit(text(200, seed), 1500) for seed in range(4)]
    attempts = set()

    def oldest_is_done():
        attempts.update(n for n, live in world.runners[0].live.items() if live.job is oldest.job)
        return not oldest.waiting

    world.run_until(oldest_is_done)
    world.settle()
    assert all(client.served for client in clients)
    assert world.status().counters.preemptions > 0
    assert len(attempts) == 1


def test_only_a_reply_that_cannot_go_on_alone_is_ended():
    world = Simulation(room=1500 * KV)
    endless, modest = world.submit(text(200), 5000), world.submit(text(200, 1), 600)
    world.settle()
    assert isinstance(endless.refusal, OverBudget)
    assert len(endless.reply) > 1000
    assert modest.served


def test_a_squeeze_by_other_programs_refuses_new_work_and_passes_by_itself():
    world = Simulation(room=5000 * KV)
    running = world.submit(text(1000), 400)
    world.run_until(lambda: running.reply, steps=1)
    world.taken_by_others = 4900 * KV
    world.run_until(lambda: world.runners[0].memory <= WEIGHTS + 100 * KV, steps=1)
    assert isinstance(world.submit(text(1000, 1)).refusal, OverBudget)
    world.taken_by_others = 0
    world.settle()
    assert running.served
    world.ask(text(1000, 1))


def test_two_models_take_turns_where_only_one_fits_and_a_busy_one_is_not_stopped():
    world = Simulation(room=WEIGHTS * 9 // 10)
    busy, other = world.submit(text(300), 300), world.submit(text(300), model="b")
    world.run_until(lambda: not busy.waiting)
    assert busy.served
    assert [each.model for each in world.runners.values()] == ["a"]
    world.settle()
    assert other.served
    assert [each.model for each in world.runners.values()] == ["b"]
    assert world.ask(text(300)).cached == 299


def test_an_idle_model_is_stopped_and_comes_back_warm():
    world = Simulation(idle_timeout=5)
    world.ask(text(600))
    world.run_until(lambda: not world.runners)
    assert world.status().serving
    assert world.ask(text(600)).cached == 599


def test_replicas_split_the_slots_and_a_conversation_returns_to_its_prefix():
    world = Simulation(replicas=2, max_running_requests=4, disk_cache=0)
    clients = [world.submit(text(600, seed), 50) for seed in range(6)]
    homes = {request.id: request.runner for request in world.status().requests}
    assert sorted(homes.values(), key=str) == [0, 0, 1, 1, None, None]
    world.settle()
    assert world.most_running == 4
    for seed in (0, 1):
        assert world.ask(text(600, seed) + clients[seed].reply).cached == 649
