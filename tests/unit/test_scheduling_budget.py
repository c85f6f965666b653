"""What runners hold beside weights and state: grammars' tables, a start's peak, and growth that nobody planned."""

from lungfish.memory.geometry import StartNeeds
from lungfish.messages.refusal import OverBudget
from tests.support.simulation import GRAMMAR, KV, TABLES, WEIGHTS, Simulation, text


def filled(world):
    for seed in range(60):
        world.ask(text(100, seed))
    return world


def test_the_cache_makes_way_for_the_tables_of_the_first_grammar():
    world = filled(Simulation(room=3000 * KV))
    assert world.status().memory.free < TABLES
    world.ask(text(50), constraints=GRAMMAR)
    assert world.status().memory.weights == WEIGHTS + TABLES
    world.restart_scheduler()
    world.settle()
    assert world.status().memory.weights == WEIGHTS + TABLES


def test_a_grammar_whose_tables_cannot_fit_is_refused_and_others_are_served():
    world = Simulation(room=TABLES + 100 * KV)
    client = world.submit(text(50), constraints=GRAMMAR)
    world.settle()
    assert isinstance(client.refusal, OverBudget)
    world.ask(text(50))


def test_idle_tables_make_way_for_a_long_prompt_and_for_a_long_reply():
    world = Simulation(room=1500 * KV)
    for prompt, reply in ((1200, 5), (50, 1150)):
        world.ask(text(50), constraints=GRAMMAR)
        world.ask(text(prompt, seed=1), reply)
        assert not world.runners[0].shared
    assert world.status().counters.preemptions == 0


def test_the_ledger_holds_the_share_in_which_a_second_model_starts():
    world = filled(Simulation(room=WEIGHTS + 6000 * KV, load_seconds=1))
    world.start_needs = StartNeeds(least=WEIGHTS + 2000 * KV, most=10 * WEIGHTS)
    client = world.submit(text(50), model="b")
    world.run_until(lambda: "b" in world.models)
    assert world.shares["b"] == WEIGHTS + 4000 * KV
    assert world.runners[0].memory + world.shares["b"] <= world.ceiling
    world.settle()
    assert (client.served, world.models, world.status().memory.weights) == (True, [*"ab"], 2 * WEIGHTS)


def test_a_model_that_cannot_start_beside_another_has_the_device_to_itself():
    world = Simulation(room=WEIGHTS + 1000 * KV)
    world.start_needs = StartNeeds(least=WEIGHTS + 2000 * KV, most=10 * WEIGHTS)
    world.ask(text(50), model="b")
    assert (world.models, world.shares["b"]) == (["b"], None)


def test_a_restarted_scheduler_gives_out_no_memory_until_every_runner_has_told_what_it_holds():
    world = Simulation(load_seconds=3)
    world.submit(text(50), model="b")
    world.restart_scheduler()
    client = world.submit(text(50))
    world.run_for(2)
    assert not world.runners[0].live
    assert not client.reply
    world.settle()
    assert client.served


def test_a_runner_that_has_grown_past_serving_says_so_and_is_replaced():
    world = Simulation(room=3000 * KV)
    client = world.submit(text(600))
    world.run_until(lambda: client.served)
    world.runners[0].unplanned = 2900 * KV
    world.run_for(1)
    assert not world.status().serving
    assert "has grown" in world.status().shortage
    world.run_until(lambda: not world.runners)
    assert world.status().serving
    assert world.ask(text(600)).cached >= 512
    assert world.launched == [*"aa"]


def test_a_server_that_other_programs_leave_no_memory_says_so_and_keeps_its_runner():
    world = Simulation(room=3000 * KV)
    world.taken_by_others = 2900 * KV
    world.run_for(10)
    assert not world.status().serving
    assert "Other programs" in world.status().shortage
    world.taken_by_others = 0
    world.run_for(1)
    assert (world.status().serving, world.status().shortage, world.launched) == (True, None, ["a"])
