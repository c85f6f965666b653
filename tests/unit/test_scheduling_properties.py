"""Whatever happens, in whatever order: memory stays inside the ceiling, every request ends, and all comes back."""

import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from lungfish.messages.constraints import Constraints
from lungfish.messages.refusal import Broken, OverBudget
from lungfish.tokens import unpack
from tests.support.simulated_runner import undisturbed
from tests.support.simulation import GRAMMAR, KV, WEIGHTS, Simulation

LONGEST = 1200 + 700 + 700

worlds = st.fixed_dictionaries(
    {
        "room": st.sampled_from([1500 * KV, 3600 * KV, 6000 * KV, 14_000 * KV, 50_000 * KV]),
        "reuse": st.sampled_from(["anywhere", "checkpoints", "never"]),
        "prompt_cache": st.sampled_from([None, 0, 700 * KV]),
        "disk_cache": st.sampled_from([0, 10**9]),
        "max_running_requests": st.sampled_from([1, 3, 8]),
        "replicas": st.sampled_from([1, 1, 2]),
        "idle_timeout": st.sampled_from([None, None, 0.5]),
        "load_seconds": st.sampled_from([0, 0, 1]),
        "seed": st.integers(0, 1000),
    }
)
submissions = st.tuples(
    st.just("submit"),
    st.sampled_from("aaaab"),
    st.integers(0, 1),
    st.sampled_from([0, 256, 1200]),
    st.integers(1, 700),
    st.integers(1, 700),
)
faults = st.sampled_from(
    [
        *("cancel", "pause", "runner", "long step", "memory", "scheduler", "damage model"),
        *("persistence", "lose file", "full disk", "hung disk", "squeeze", "unplanned", "recover"),
    ]
)
# Replies that outgrow their first reservation side by side, which chance alone seldom brings about.
crowded_worlds = worlds.map(lambda setup: setup | {"room": 1700 * KV, "max_running_requests": 8})
growers = st.tuples(
    st.just("submit"), st.just("a"), st.just(0), st.sampled_from([0, 256]), st.integers(1, 200), st.integers(500, 700)
)


def scripts(requests):
    return st.lists(st.tuples(requests | st.tuples(faults), st.integers(0, 15)), min_size=3, max_size=22)


def act(world, action):
    pick, up = world.random.choice, [each for each in world.runners.values() if each.up_at is None]
    match action:
        case ("submit", model, family, shared, own, reply):
            prompt = random.Random(family).choices(range(1000), k=shared) + random.Random(own).choices(range(9), k=own)
            constraints = GRAMMAR if own % 4 == 0 else Constraints()
            world.submit(prompt, reply, model, system_end=shared, constraints=constraints, scores_prompt=own % 4 == 1)
        case ("cancel",) if world.waiting:
            world.cancel(pick(world.waiting))
        case ("pause",) if submitted := [client for client in world.waiting if client.submitted]:
            world.pause(pick(submitted))
        case ("runner",) if up:
            world.kill_runner(pick(up).index)
        case ("long step",) if up:
            pick(up).busy_until = world.now + 2
        case ("memory",) if up:
            pick(up).run_out_of_memory()
        case ("scheduler",):
            world.restart_scheduler()
        case ("damage model",):
            world.damaged.add("b")
        case ("persistence",):
            world.restart_persistence()
        case ("lose file",) if world.files:
            del world.files[pick(list(world.files))]
        case ("full disk",):
            world.disk_full = True
        case ("hung disk",):
            world.disk_works = False
        case ("squeeze",):
            world.taken_by_others = world.random.randrange(world.ceiling - WEIGHTS * world.settings.replicas)
        case ("unplanned",) if up:
            pick(up).unplanned = 400 * KV
        case ("recover",):
            recover(world)


def recover(world):
    world.taken_by_others, world.disk_works, world.disk_full = 0, True, False
    world.damaged.clear()
    for client in world.waiting:
        if client.paused:
            world.pause(client, False)


def could_break(client, kinds):
    if client.refusal.message == "damaged":
        return client.job.model == "b"
    if client.refusal.message.startswith("Memory backs no"):
        return kinds["squeeze"]
    return kinds["runner"] + kinds["memory"] >= 3


@settings(max_examples=80)
@given(worlds, st.lists(st.tuples(submissions, st.integers(0, 5)), min_size=1, max_size=4), scripts(submissions))
def test_any_mix_of_requests_and_faults_ends_well(setup, opening, script):
    play(setup, opening + script)


@settings(max_examples=20)
@given(crowded_worlds, st.lists(st.tuples(growers, st.just(0)), min_size=3, max_size=4), scripts(growers))
def test_replies_that_outgrow_memory_together_end_well_through_any_faults(setup, opening, script):
    play(setup, opening + script[:8])


def play(setup, script):
    world = Simulation(**setup)
    kinds = Counter()
    for action, ticks in script:
        kinds[action[0]] += 1
        act(world, action)
        for _ in range(ticks):
            world.tick()
            # Growth that nobody planned is known only after the fact.
            ceiling = world.ceiling + kinds["unplanned"] * 400 * KV
            assert all(ledger.usage().total <= ceiling for ledger in world.core.models.ledgers.values())
    recover(world)
    world.tick()
    world.settle()

    for client in world.clients.values():
        assert client.reply == undisturbed(unpack(client.job.prompt), len(client.reply))
        if isinstance(client.refusal, Broken):
            assert could_break(client, kinds)
        elif isinstance(client.refusal, OverBudget):
            assert kinds["squeeze"] or setup["room"] < (LONGEST + 400 * kinds["unplanned"]) * KV
        else:
            assert client.left or client.served
    assert world.most_running <= setup["max_running_requests"]

    status = world.status()
    assert (status.running, status.queued, status.memory.live, status.memory.transient) == (0, 0, 0, 0)
    unplanned = sum(each.unplanned for each in world.runners.values())
    assert status.memory.weights + status.memory.cache == world.memory + unplanned
    for replica in world.core.models.replicas:
        assert {entry.key for entry in replica.cache.entries} == set(world.runners[replica.index].ram)
    if setup["prompt_cache"] is not None:
        assert status.memory.cache <= setup["prompt_cache"]
