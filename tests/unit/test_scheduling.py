"""The queue, the retry rule and memory pressure, in a simulated world."""

import pytest

from lungfish.errors import StartupError, TooEarlyError
from lungfish.messages.footprint import Footprint
from lungfish.messages.refusal import Broken, OverBudget, QueueFull
from tests.support.simulation import KV, WEIGHTS, Simulation, text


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


def test_a_request_that_has_ended_takes_no_place_while_its_runner_has_yet_to_halt_it():
    world = Simulation(max_running_requests=1, max_queued_requests=1)
    first, _ = (world.submit(text(40, seed), 50) for seed in range(2))
    world.cancel(first)
    assert not world.submit(text(40, 2)).refusal
    assert world.submit(text(40, 3)).refusal == QueueFull(limit=1)


def test_a_short_prompt_does_not_wait_for_a_long_one():
    world = Simulation()
    long, short = world.submit(text(20_000)), world.submit(text(50, 1))
    world.run_until(lambda: short.served, steps=1)
    assert not long.reply


def test_a_paused_request_stands_still_while_others_go_on():
    world = Simulation()
    paused, other = world.submit(text(10), 200), world.submit(text(10, 1), 200)
    world.pause(paused)
    world.run_until(lambda: other.served)
    assert not paused.reply
    world.pause(paused, False)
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


@pytest.mark.parametrize("fatal", [False, True])
def test_running_out_of_memory_requeues_with_smaller_chunks(fatal):
    world = Simulation()
    client = world.submit(text(9000))
    world.run_until(lambda: world.prefilled > 2000, steps=1)
    [before] = world.runners[0].leases
    if fatal:
        world.kill_runner()
    else:
        world.runners[0].run_out_of_memory()

    def retried():
        return [lease for each in world.runners.values() for lease in each.leases if lease.attempt != before.attempt]

    world.run_until(retried, steps=0)
    assert retried()[0].chunk < before.chunk
    world.settle()
    assert client.served


@pytest.mark.parametrize("prompts", [1, 3])
def test_prompts_that_share_a_chunk_each_get_room_for_their_scores(prompts):
    world = Simulation(disk_cache=0)
    world.footprint = Footprint(weights=WEIGHTS, kv_per_token=KV, scores_per_pair=100, scored_tokens=64)
    world.restart_everything()
    world.settle()
    for seed in range(prompts):
        world.submit(text(500, seed))
    world.core.schedule()
    assert world.status().memory.transient == 100 * prompts * 64 * 500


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


def test_a_burst_that_has_slots_is_not_refused_while_it_waits_for_its_shared_prefix():
    world = Simulation(max_running_requests=6, max_queued_requests=1)
    *accepted, refused = (world.submit(text(3000) + text(9, seed)) for seed in range(8))
    world.settle()
    assert all(client.served for client in accepted)
    assert refused.refusal == QueueFull(limit=1)


def test_running_out_of_memory_while_decoding_does_not_leave_the_smallest_chunks():
    world = Simulation(disk_cache=0)
    client = world.submit(text(5000), 500)
    world.run_until(lambda: len(client.reply) > 300, steps=9)
    [before] = world.runners[0].leases
    world.runners[0].run_out_of_memory()
    world.run_until(lambda: any(lease.attempt != before.attempt for lease in world.runners[0].leases), steps=0)
    assert world.runners[0].leases[0].chunk == 512


def test_a_reply_at_the_edge_of_memory_is_not_restarted_for_every_token():
    world = Simulation(room=1280 * KV + 32 * KV + 32 * 1200, reuse="never")
    client = world.submit(text(1100), 5000)
    world.settle()
    assert isinstance(client.refusal, OverBudget)
    assert (len(client.reply), world.status().counters.preemptions) == (101, 1)


@pytest.mark.parametrize("taken", [4000 * KV, 4990 * KV])
def test_a_scheduler_that_restarts_during_a_squeeze_waits_for_the_memory(taken):
    world = Simulation(room=5000 * KV)
    client = world.submit(text(2000), 400)
    world.run_until(lambda: client.reply, steps=1)
    world.taken_by_others = taken
    world.restart_scheduler()
    world.run_for(5)
    world.taken_by_others = 0
    world.settle()
    assert client.served


def test_only_a_start_that_other_programs_spoil_is_worth_another_try():
    with pytest.raises(StartupError, match="no running request") as hopeless:
        Simulation(room=10 * KV)
    assert hopeless.type is not TooEarlyError
    world = Simulation(room=5000 * KV)
    world.taken_by_others = 4990 * KV
    world.restart_scheduler(restarted=False)
    with pytest.raises(TooEarlyError, match="no running request"):
        world.run_for(5)
