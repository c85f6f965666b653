"""Whatever happens, in whatever order: memory stays inside the ceiling, every request ends, and all comes back."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from lungfish.messages.refusal import Broken, OverBudget
from tests.support.simulation import KV, WEIGHTS, Simulation, undisturbed, unpack

LONGEST = 1200 + 700 + 700

worlds = st.fixed_dictionaries(
    {
        "room": st.sampled_from([1500 * KV, 3600 * KV, 6000 * KV, 50_000 * KV]),
        "reuse": st.sampled_from(["anywhere", "checkpoints", "never"]),
        "prompt_cache": st.sampled_from([None, 0, 700 * KV]),
        "disk_cache": st.sampled_from([0, 10**9]),
        "max_running_requests": st.sampled_from([1, 3, 8]),
        "replicas": st.sampled_from([1, 1, 2]),
        "seed": st.integers(0, 1000),
    }
)
submissions = st.tuples(
    st.just("submit"), st.integers(0, 1), st.sampled_from([0, 256, 1200]), st.integers(1, 700), st.integers(1, 700)
)
faults = st.sampled_from(["cancel", "runner", "memory", "scheduler", "persistence", "lose file", "squeeze", "release"])
scripts = st.lists(
    st.tuples(st.one_of(submissions, submissions, st.tuples(faults)), st.integers(0, 15)), min_size=4, max_size=25
)


def act(world, action):
    match action:
        case ("submit", family, shared, own, reply):
            prompt = random.Random(family).choices(range(1000), k=shared) + random.Random(own).choices(range(9), k=own)
            world.submit(prompt, reply, system_end=shared)
        case ("cancel",) if waiting := [client for client in world.clients.values() if client.waiting]:
            world.cancel(world.random.choice(waiting))
        case ("runner",):
            world.kill_runner(world.random.choice(list(world.runners)))
        case ("memory",):
            world.random.choice(list(world.runners.values())).run_out_of_memory()
        case ("scheduler",) if not world.taken_by_others:
            world.restart_scheduler()
        case ("persistence",):
            world.restart_persistence()
        case ("lose file",) if world.files:
            del world.files[world.random.choice(list(world.files))]
        case ("squeeze",) if world.core.models["a"].capacity:
            world.taken_by_others = world.random.randrange(world.ceiling - WEIGHTS * world.settings.replicas)
        case ("release",):
            world.taken_by_others = 0


@settings(max_examples=120)
@given(worlds, scripts)
def test_any_mix_of_requests_and_faults_ends_well(setup, script):
    world = Simulation(**setup)
    for action, ticks in script:
        act(world, action)
        for _ in range(ticks):
            world.tick()
            assert all(ledger.usage().total <= world.ceiling for ledger in world.core.models.ledgers.values())
    world.taken_by_others = 0
    world.settle()

    kinds = [action[0] for action, _ in script]
    for client in world.clients.values():
        assert client.reply == undisturbed(unpack(client.job.prompt), len(client.reply))
        if isinstance(client.refusal, Broken):
            assert kinds.count("runner") + kinds.count("memory") >= 3
        elif isinstance(client.refusal, OverBudget):
            assert "squeeze" in kinds or setup["room"] < LONGEST * KV
        else:
            assert client.left or client.served
    assert world.most_running <= setup["max_running_requests"]

    status = world.status()
    assert (status.running, status.queued, status.memory.live, status.memory.transient) == (0, 0, 0, 0)
    assert status.memory.weights + status.memory.cache == sum(each.memory for each in world.runners.values())
    for replica in world.core.replicas:
        assert {entry.key for entry in replica.ram} == set(world.runners[replica.index].ram)
    if setup["prompt_cache"] is not None:
        assert status.memory.cache <= setup["prompt_cache"]
