"""Images in the ledger and in the cache. The simulated runner asserts that its memory fits and that no image is cut."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lungfish.messages.footprint import TowerFootprint
from lungfish.messages.job import Image
from lungfish.messages.refusal import OverBudget
from tests.support.simulation import KV, WEIGHTS, Simulation, text
from tests.unit.test_scheduling_properties import act, recover

TOWER = TowerFootprint(weights=1000 * KV, scratch=500 * KV, per_pixel=0, per_patch=0, per_token=0)
START, END = 900, 1180


def seeing(**setup):
    world = Simulation(**setup)
    world.footprint = world.footprint.model_copy(update={"tower": TOWER})
    world.restart_everything()
    world.settle()
    return world


def about(digest, question=1, whole=False):
    image = Image(digest=digest, runs=((START, END),), size=(1, 1), patches=1, whole=whole, file=b"x")
    return {"prompt": text(END) + text(300, seed=question), "images": (image,)}


@pytest.mark.parametrize("reuse", ["anywhere", "checkpoints"])
def test_another_question_starts_after_the_same_image_and_needs_no_tower(reuse):
    world = seeing(reuse=reuse)
    world.ask(**about("red"))
    assert world.status().memory.weights == WEIGHTS + TOWER.weights
    assert world.ask(**about("red", question=2)).cached == END
    world.restart_everything()
    assert world.ask(**about("red", question=3)).cached == END
    assert world.status().memory.weights == WEIGHTS
    assert world.ask(**about("blue")).cached < START


def test_a_cached_image_needs_no_room_for_the_tower():
    world = seeing(room=6000 * KV, budgeted=False)
    world.ask(**about("red"))
    world.restart_everything()
    world.taken_by_others = 3200 * KV
    world.run_for(5)
    assert world.ask(**about("red", question=2)).cached == END


def test_the_towers_peak_is_held_only_until_the_image_is_computed():
    world = seeing()
    client = world.submit(**about("red"), max_tokens=100)
    world.run_until(lambda: world.status().running, steps=0)
    before = world.status().memory.live
    world.run_until(lambda: client.reply, steps=1)
    assert before - world.status().memory.live == TOWER.scratch


def test_an_idle_tower_makes_way_for_text_and_an_image_that_cannot_fit_is_refused():
    world = seeing(room=3600 * KV)
    world.ask(**about("red"))
    world.ask(text(3000, seed=5))
    assert not world.runners[0].shared
    client = world.submit(text(2500), images=about("blue")["images"])
    world.settle()
    assert isinstance(client.refusal, OverBudget)


questions = st.tuples(st.sampled_from(["red", "blue"]), st.integers(1, 3))
faults = st.tuples(st.sampled_from(["cancel", "runner", "scheduler", "lose file", "persistence", "memory"]))


@settings(max_examples=25)
@given(
    st.sampled_from([4500 * KV, 8000 * KV, 50_000 * KV]),
    st.sampled_from(["anywhere", "checkpoints"]),
    st.lists(st.tuples(questions | faults, st.integers(0, 15)), min_size=4, max_size=12),
)
def test_any_mix_of_images_and_faults_ends_well(room, reuse, script):
    world = seeing(room=room, reuse=reuse)
    world.prefill_rate = 30  # So that chunks are shorter than an image.
    for action, ticks in script:
        if len(action) == 2:
            world.submit(**about(*action, whole=reuse == "checkpoints"), max_tokens=20)
        else:
            act(world, action)
        for _ in range(ticks):
            world.tick()
    recover(world)
    world.settle()
    deaths = sum(action in (("runner",), ("memory",)) for action, _ in script)
    for client in world.clients.values():
        assert client.served or client.left or deaths >= 3, client.refusal
    status = world.status()
    assert (status.memory.live, status.memory.weights + status.memory.cache) == (0, world.memory)
