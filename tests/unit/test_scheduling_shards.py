"""The real scheduler over two ranks, whose every word the test chooses."""

from pathlib import Path

import pytest

from lungfish.cache.chain import Chain
from lungfish.memory.geometry import StartNeeds
from lungfish.messages import control, runner, scheduler
from lungfish.messages import persistence as disk
from lungfish.messages.entry import BLOCK
from lungfish.messages.footprint import Footprint
from lungfish.messages.job import Job, Sampling
from lungfish.messages.shard import Shard
from lungfish.scheduling.shards import Shards
from lungfish.settings import ModelSpec, Settings
from lungfish.tokens import pack

MB = 10**6
PROMPT = pack(range(2 * BLOCK + 9))
FIRST, SECOND = Chain(PROMPT).blocks


class Ranks:
    """The scheduler's world. Runners 0 and 1 are the ranks of the model a, and runners 2 and 3 those of b."""

    now = 0.0

    def __init__(self, ceilings=(900 * MB, 900 * MB), weights=(10 * MB, 10 * MB), devices=("cpu", "worker/cpu")):
        self.told, self.orders, self.front = {index: [] for index in range(4)}, [], []
        self._hardware = list(zip(ceilings, weights, devices, strict=True))
        self.attention = [{}, {}]  # Each rank's figures for it.
        a, b = (ModelSpec(name=name, path=Path(name)) for name in "ab")
        self.shards = Shards(self, Settings(model=a, home=Path(), shards=2), control.Running(models=(a, b)))
        self.core = self.shards.scheduler

    def to_runner(self, index, command):
        self.told[index].append(command)

    def to_persistence(self, order):
        self.orders.append(order)

    def to_front(self, message):
        self.front.append(message)

    def _nothing(self, *_args, **_facts):
        return 0

    to_supervisor = weights_on_disk = recall_rate = remember_rate = log = _nothing

    def rough_start(self, _model):
        return StartNeeds(0, 0)

    def says(self, index, report):
        self.shards.from_runner(index, report)
        self.core.schedule()

    def disk_says(self, news):
        self.shards.from_disk(news)
        self.core.schedule()

    def asks(self, message):
        self.core.from_front(message)
        self.core.schedule()

    def hello(self, index, start=0):
        model, rank = "ab"[index // 2], index % 2
        ceiling, weights, device = self._hardware[rank]
        hello = runner.Hello(
            model=model,
            setup=f"{model}{rank}",
            device=device,
            compute_path="none",
            steps="batched",
            reuse="anywhere",
            context_limit=10**6,
            ceiling=ceiling,
            reading=runner.Reading(resident=weights, spare=ceiling - weights),
            footprint=Footprint(weights=weights, kv_per_token=1000, **self.attention[rank]),
            shard=Shard(group=2 * start + index // 2, rank=rank, ranks=2, split="tensor", transport="ring"),
        )
        self.says(index, hello)

    def up(self, on_disk=((), ()), model="a"):
        for rank in (0, 1):
            self.hello(2 * "ab".index(model) + rank)
        for rank in (0, 1):
            self.disk_says(disk.Inventory(setup=f"{model}{rank}", entries=on_disk[rank]))
        return self

    def submit(self):
        job = Job(id="r", model="a", prompt=PROMPT, max_tokens=5, stop_tokens=frozenset(), sampling=Sampling(seed=0))
        self.asks(scheduler.Submit(job=job, arrival=0))

    def loaded(self, index, entry, usable=True):
        self.says(index, runner.Loaded(entry=entry, usable=usable))

    def commands(self, kind):
        assert self.told[0] == self.told[1]
        return [command for command in self.told[0] if isinstance(command, kind)]

    @property
    def restored(self):
        return [start.restore for start in self.commands(runner.Start)]

    @property
    def dropped(self):
        return [key for drop in self.commands(runner.Drop) for key in drop.keys]

    @property
    def context(self):
        return next(each.capacity.context for each in self.front if isinstance(each, scheduler.Opened))


@pytest.fixture
def loading():
    """A request waits for one block, which is on its way to both ranks."""
    ranks = Ranks().up(on_disk=[(FIRST,), (FIRST,)])
    ranks.submit()
    return ranks


def test_nothing_is_offered_until_every_rank_is_up():
    ranks = Ranks()
    ranks.hello(1)
    assert ranks.front == []
    ranks.hello(0)
    assert ranks.context > 0


@pytest.mark.parametrize("step", [1, -1])
def test_the_tightest_rank_sets_the_limit(step):
    def context(ceilings, weights, **more):
        return Ranks(ceilings[::step], weights[::step], **more).up().context

    tight = context((100 * MB, 100 * MB), (10 * MB, 10 * MB))
    assert tight < context((900 * MB, 900 * MB), (10 * MB, 10 * MB))
    assert context((900 * MB, 100 * MB), (10 * MB, 10 * MB)) == tight
    assert context((900 * MB, 100 * MB), (500 * MB, 10 * MB)) == tight
    assert context((900 * MB, 900 * MB), (10 * MB, 810 * MB)) == tight
    assert context((200 * MB, 200 * MB), (10 * MB, 10 * MB), devices=("cpu", "cpu")) == tight


@pytest.mark.parametrize("step", [1, -1])
def test_room_is_kept_for_the_scores_of_a_rank_whose_attention_is_not_fused(step):
    ranks = Ranks()
    ranks.attention = [{"scores_per_pair": 1.0, "scored_tokens": 514}, {"scores_per_pair": 32.0}][::step]
    [replica] = ranks.up().core.models.replicas
    assert replica.footprint.prefill(2048, 10_000) == 32 * 2048 * 10_000


def test_another_program_on_one_ranks_machine_holds_up_the_group():
    ranks = Ranks().up()
    ranks.says(1, runner.Reading(resident=10 * MB, spare=0))
    for _ in range(10):  # The ledger goes by the best of its last few readings.
        ranks.says(0, runner.Reading(resident=10 * MB, spare=890 * MB))
    ranks.submit()
    assert ranks.restored == []


@pytest.mark.parametrize(("assured", "starts"), [(400 * MB, True), (0, False)])
def test_a_group_has_the_room_that_macos_assures_only_if_every_rank_has_it(assured, starts):
    ranks = Ranks().up()
    for _ in range(3):
        ranks.says(0, runner.Reading(resident=10 * MB, spare=0, assured=400 * MB))
        ranks.says(1, runner.Reading(resident=10 * MB, spare=0, assured=assured))
    ranks.submit()
    assert bool(ranks.restored) == starts


@pytest.mark.parametrize("step", [1, -1])
def test_a_prefix_counts_only_as_far_as_all_ranks_have_it(step):
    ranks = Ranks().up(on_disk=[(FIRST, SECOND), (FIRST,)][::step])
    ranks.submit()
    reads = [(order.setup, order.key, order.runner) for order in ranks.orders if isinstance(order, disk.Read)]
    assert reads == [("a0", FIRST.key, 0), ("a1", FIRST.key, 1)]
    ranks.loaded(0, FIRST)
    assert ranks.restored == []
    ranks.loaded(1, FIRST)
    assert ranks.restored == [(FIRST.key,)]


def test_an_entry_is_on_disk_once_its_last_part_is_and_until_any_is_lost():
    ranks = Ranks().up()
    [on_disk] = ranks.core.disks.values()
    held = []
    for news in (
        disk.Stored(setup="a1", entry=FIRST),
        disk.Stored(setup="a0", entry=FIRST),
        disk.Lost(setup="a1", keys=(FIRST.key,)),
        disk.Stored(setup="a0", entry=FIRST),
    ):
        ranks.disk_says(news)
        held.append(FIRST.key in on_disk.tier)
    assert held == [False, True, False, False]


@pytest.mark.parametrize("good_part_first", [True, False])
@pytest.mark.parametrize("fault", ["lost", "unusable"])
def test_a_partial_load_is_a_miss_and_the_part_that_came_is_freed(loading, fault, good_part_first):
    if good_part_first:
        loading.loaded(0, FIRST)
    if fault == "lost":
        loading.disk_says(disk.Lost(setup="a1", keys=(FIRST.key,)))
    else:
        loading.loaded(1, FIRST, usable=False)
    if not good_part_first:
        loading.told[0][:] = loading.told[1][:] = loading.commands(runner.Start)
        loading.loaded(0, FIRST)
    assert loading.restored == [()]
    assert FIRST.key in loading.dropped


def test_one_rank_that_answers_twice_does_not_stand_for_two(loading):
    """As when a read that was given up on arrives after all."""
    loading.loaded(0, FIRST)
    loading.loaded(0, FIRST)
    assert loading.restored == []


def test_a_load_goes_on_when_another_model_loses_the_same_tokens(loading):
    loading.up(model="b")
    loading.disk_says(disk.Lost(setup="b0", keys=(FIRST.key,)))
    loading.loaded(0, FIRST)
    loading.loaded(1, FIRST)
    assert loading.restored == [(FIRST.key,)]


def test_the_parts_that_came_are_freed_when_persistence_dies(loading):
    loading.loaded(1, FIRST)
    loading.shards.disk_gone()
    assert loading.dropped == [FIRST.key]


@pytest.mark.parametrize("dead", [0, 1])
def test_a_request_goes_on_only_with_ranks_of_one_start(dead):
    ranks = Ranks().up()
    ranks.submit()
    ranks.shards.runner_gone(dead)
    ranks.hello(dead, start=1)
    assert len(ranks.restored) == 1
    ranks.shards.runner_gone(1 - dead)
    ranks.hello(1 - dead, start=1)
    assert len(ranks.restored) == 2


@pytest.mark.parametrize("first", [0, 1])
def test_memory_is_free_only_once_every_rank_has_freed_it(first):
    ranks = Ranks().up()
    for number in range(3):
        ranks.loaded(0, Chain(pack([number] * BLOCK)).blocks[0])
    [ledger] = ranks.core.models.ledgers.values()
    assert len(ranks.commands(runner.Sync)) == 3
    for _ in range(3):
        ranks.says(first, runner.Freed())
    assert not ledger.is_freed(ledger.free)
    for _ in range(3):
        ranks.says(1 - first, runner.Freed())
    assert ledger.is_freed(ledger.free)
