"""Several models and replicas under one ledger, in a simulated world."""

import itertools

import pytest

from lungfish.messages import control
from lungfish.messages.refusal import Broken, OverBudget, WeightsChanged
from tests.support.simulation import KV, WEIGHTS, Simulation, spec, text

ONE_FITS = WEIGHTS * 9 // 10


def test_two_models_take_turns_where_only_one_fits_and_a_busy_one_is_not_stopped():
    world = Simulation(room=ONE_FITS)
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


def test_keep_alive_replaces_the_idle_timeout_until_the_model_is_stopped():
    world = Simulation(idle_timeout=15)  # Asking also waits 5 s for the disk.
    world.ask(text(600))
    world.keep_alive(30)
    world.run_for(20)
    assert world.status().models[0].unloads_in == pytest.approx(10, abs=1)
    busy = world.submit(text(600), 300)
    world.keep_alive(0)
    world.run_until(lambda: not world.runners)
    assert busy.served
    world.keep_alive(0)
    world.ask(text(600))
    assert 5 < world.status().models[0].unloads_in <= 15


def test_replicas_split_the_slots_and_a_conversation_returns_to_its_prefix():
    world = Simulation(replicas=2, max_running_requests=4, disk_cache=0)
    clients = [world.submit(text(600, seed), 50) for seed in range(6)]
    homes = {request.id: request.runner for request in world.status().requests}
    assert sorted(homes.values(), key=str) == [0, 0, 1, 1, None, None]
    world.settle()
    assert world.most_running == 4
    for seed in (0, 1):
        assert world.ask(text(600, seed) + clients[seed].reply).cached == 649


def test_a_model_is_not_stopped_while_its_request_waits_for_the_disk():
    world = Simulation(room=ONE_FITS)
    for model in "ab":
        world.ask(text(1000), model=model)
    world.disk_works = False
    clients = [world.submit(text(1000), model=model) for model in "ab"]
    world.run_until(lambda: not world.waiting)
    assert all(client.served for client in clients)
    assert world.launched == [*"abab"]


def test_a_new_model_waits_behind_the_requests_that_came_before_it():
    world = Simulation(room=ONE_FITS, max_running_requests=1)
    clients = [world.submit(text(50, seed), 100, model) for seed, model in enumerate("aaab")]
    world.settle()
    assert all(client.served for client in clients)
    assert world.launched == [*"ab"]


def test_the_cache_makes_way_before_a_second_model_loads_on_a_machine_with_no_budget():
    world = Simulation(room=WEIGHTS + 3000 * KV, budgeted=False, load_seconds=1)
    for seed in range(4):
        world.ask(text(3000, seed))
    client = world.submit(text(50), model="b")
    world.run_until(lambda: "b" in world.models)
    assert world.memory <= world.ceiling
    world.settle()
    assert client.served
    assert world.models == [*"ab"]


def test_a_restarted_scheduler_holds_the_weights_of_a_model_that_is_still_loading():
    world = Simulation(load_seconds=5)
    world.submit(text(50), model="b")
    world.restart_scheduler()
    world.run_for(1)
    assert world.status().memory.weights == 2 * WEIGHTS


def test_a_restarted_scheduler_starts_no_model_before_it_knows_the_memory():
    world = Simulation(room=ONE_FITS)
    clients = [world.submit(text(50), 200, model) for model in "ab"]
    world.restart_scheduler()
    assert world.models == ["a"]
    world.settle()
    assert all(client.served for client in clients)


def test_a_model_that_cannot_load_fails_only_its_own_requests_and_can_be_tried_again():
    world = Simulation()
    world.damaged.add("b")
    doomed, other = world.submit(text(50), model="b"), world.submit(text(50))
    world.settle()
    assert (doomed.refusal, other.served) == (Broken(message="damaged"), True)
    assert world.status().memory.weights == WEIGHTS
    world.damaged.clear()
    world.ask(text(50), model="b")


def test_old_news_of_a_failure_leaves_no_runner_outside_the_ledger():
    world = Simulation(load_seconds=1)
    world.submit(text(50), model="b")
    world.core.model_failed("b", "from before it was started again")
    world.settle()
    world.ask(text(50), model="b")


def test_the_late_hello_of_a_stopped_runner_holds_no_memory():
    world = Simulation(load_seconds=1)
    client = world.submit(text(50), model="b")
    stale = world.runners[1]
    stale.hello()
    world.to_supervisor(control.StopModel(model="b"))
    world.to_supervisor(control.StartModel(model=spec("b")))
    world.core.from_runner(1, stale.reports[0])
    world.core.runner_gone(1)
    world.settle()
    assert client.served
    assert world.status().memory.weights == 2 * WEIGHTS


def test_a_request_is_refused_rather_than_stuck_when_both_replicas_have_grown():
    world = Simulation(room=3000 * KV, replicas=2)
    for each in world.runners.values():
        each.unplanned = 700 * KV
    world.run_for(1)
    client = world.submit(text(2000))
    world.settle()
    assert isinstance(client.refusal, OverBudget)


def test_a_replica_does_not_take_the_room_of_a_chunk_that_another_is_computing():
    world = Simulation(room=14_000 * KV, replicas=2, reuse="never")
    world.prefill_rate = 10**5
    world.ask(text(300))
    short = world.submit(text(10), 9)
    world.submit(text(3000, 1))
    computing = world.runners[1]
    computing.run(0)
    computing.busy_until = world.now + 60
    world.run_until(lambda: short.served)
    world.submit(text(2000, 2))
    world.run_for(1, steps=0)
    leases = [lease for each in world.runners.values() for lease in each.leases]
    sizes = [world.footprint.state(it.reserved) + world.footprint.prefill(it.chunk, it.chunk) for it in leases]
    assert len(sizes) == 2
    assert sum(sizes) <= 14_000 * KV


def full_and_busy(**settings):
    """Runner 0 has filled memory with its cache, and is in a step that lasts a minute."""
    world = Simulation(budgeted=False, **settings)
    world.ask(text(1500))
    for seed in range(1, 30):
        world.ask(text(200, seed))
    world.runners[0].busy_until = world.now + 60
    return world


def test_a_model_loads_when_its_room_is_reported_free_however_long_that_takes():
    world = full_and_busy(room=WEIGHTS + 3000 * KV)
    client = world.submit(text(50), model="b")
    world.run_for(59)
    assert world.launched == ["a"]
    world.run_for(1.5)
    assert world.launched == ["a", "b"]
    world.settle()
    assert client.served


def test_a_runner_gets_anothers_memory_only_once_that_is_reported_free():
    world = full_and_busy(room=WEIGHTS + 6000 * KV)
    world.runners[0].busy_until = 0
    world.ask(text(50), model="b")
    world.runners[0].busy_until = world.now + 60
    client = world.submit(text(4000), model="b")
    world.run_for(59)
    assert (world.runners[1].live, client.refusal) == ({}, None)
    world.settle()
    assert client.served


def test_a_reply_grows_into_anothers_memory_only_once_that_is_reported_free():
    world = full_and_busy(room=WEIGHTS + 6000 * KV)
    world.runners[0].busy_until = 0
    client = world.submit(text(50), 3000, model="b")
    world.run_until(lambda: client.reply, steps=1)
    world.runners[0].busy_until = world.now + 60
    world.run_for(59, steps=40)
    assert client.waiting
    world.settle()
    assert (client.served, world.status().counters.preemptions) == (True, 0)


def test_an_entry_is_read_only_once_its_room_is_reported_free():
    world = full_and_busy(room=5000 * KV)
    client = world.submit(text(1500))
    world.run_for(59)
    assert not world.runners[0].arriving
    world.settle()
    assert client.cached == 1499


def test_after_a_restart_nobody_gets_the_memory_of_parked_sequences_until_it_is_reported_free():
    world = Simulation(room=WEIGHTS + 4000 * KV, reuse="never")
    world.ask(text(50), model="b")
    parked = world.submit(text(3000), 500)
    world.run_until(lambda: parked.reply, steps=1)
    world.runners[0].busy_until = world.now + 60
    world.cancel(parked)
    world.restart_scheduler()
    world.run_for(1)
    client = world.submit(text(3000, 1), model="b")
    world.run_for(50)
    assert not world.runners[1].live
    assert not client.reply
    world.settle()
    assert client.served


@pytest.mark.parametrize("disk_cache", [0, 10**9])
def test_a_busy_model_does_not_take_back_the_room_that_it_is_freeing_for_anothers_request(disk_cache):
    world, seeds = Simulation(room=WEIGHTS + 6000 * KV, disk_cache=disk_cache), itertools.count(100)
    world.ask(text(50), model="b")

    def keep_b_busy():
        while sum(client.job.model == "b" for client in world.waiting) < 3:
            world.submit(text(2000, next(seeds)), 20, model="b")
        world.tick()

    for _ in range(40):
        keep_b_busy()
    large = world.submit(text(4000))
    for _ in range(200):
        keep_b_busy()
    assert large.served


@pytest.mark.parametrize("scheduler_dies", [False, True])
@pytest.mark.parametrize("replicas", [1, 2])
def test_no_reply_goes_on_with_other_weights(replicas, scheduler_dies):
    world = Simulation(replicas=replicas)
    clients = [world.submit(text(50, seed), 5000) for seed in range(2)]
    world.run_until(lambda: all(client.reply for client in clients))
    world.stamp = "new"
    world.kill_runner()
    if scheduler_dies:
        world.restart_scheduler()
    world.settle()
    assert [client.refusal for client in clients] == [WeightsChanged(model="a")] * 2
    assert world.ask(text(50), stamp="new").cached == 0
    assert [each.stamp for each in world.runners.values()] == ["new"] * replicas


def test_a_default_model_that_failed_is_not_serving_and_is_tried_again_only_once_its_files_change():
    world = Simulation()
    world.damaged.add("a")
    world.kill_runner()
    world.run_for(10)
    assert (world.status().serving, world.status().models[0].failure, world.launched) == (False, "damaged", ["a"])
    world.damaged.clear()
    world.file_bytes += 1
    world.run_until(lambda: world.status().serving)
    assert world.status().models[0].failure is None


def test_a_stopped_model_whose_files_have_grown_is_given_room_for_the_new_ones():
    world = Simulation(room=WEIGHTS * 3 // 2)
    world.ask(text(10), model="b")
    assert world.models == ["a", "b"]
    world.core.models.stop(world.core.models["b"])
    world.file_bytes *= 2
    world.ask(text(10), model="b")
    assert world.models == ["b"]


def test_a_model_whose_files_changed_is_tried_without_a_request():
    world = Simulation()
    world.damaged.add("a")
    world.core.reload("a")
    world.run_until(lambda: world.status().models[0].failure)
    assert not world.status().serving
