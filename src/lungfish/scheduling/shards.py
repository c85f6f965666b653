"""Makes the ranks of a sharded model look like one runner, with one prompt cache, to the rest of the scheduler."""

from collections import Counter
from dataclasses import dataclass, field

from lungfish.messages import persistence as disk
from lungfish.messages import runner
from lungfish.messages.control import FromChild, Running
from lungfish.messages.entry import Entry
from lungfish.messages.scheduler import ToFront
from lungfish.scheduling.scheduler import Scheduler
from lungfish.scheduling.world import World
from lungfish.settings import ModelSpec, Settings

_JOIN = "+"  # Between the ranks' setups, in the name of the group's.
_RESTRICTION = ("anywhere", "checkpoints", "never")


@dataclass
class Rank:
    index: int
    hello: runner.Hello
    reading: runner.Reading


@dataclass
class Group:
    """Its memory is that of the tightest rank, with the heaviest rank's weights."""

    ranks: dict[int, Rank] = field(default_factory=dict)
    arriving: dict[str, set[int]] = field(default_factory=dict)  # By key: the runners that have yet to load it.

    @property
    def members(self) -> list[Rank]:
        return [self.ranks[number] for number in sorted(self.ranks)]

    @property
    def weights(self) -> int:
        return max(rank.hello.footprint.weights for rank in self.members)

    def _share(self, rank: Rank, size: int) -> int:
        """Ranks on one device split what it has."""
        return size // Counter(each.hello.device for each in self.members)[rank.hello.device]

    def reading(self) -> runner.Reading:
        def spare(rank: Rank) -> int:
            return self._share(rank, rank.reading.spare) + self.weights - rank.hello.footprint.weights

        tightest = min(self.members, key=lambda rank: rank.reading.resident + spare(rank))
        unplanned = max(rank.reading.unplanned for rank in self.members)
        return runner.Reading(resident=tightest.reading.resident, spare=spare(tightest), unplanned=unplanned)

    def hello(self) -> runner.Hello:
        hellos = [rank.hello for rank in self.members]
        footprints = [hello.footprint for hello in hellos]
        largest = {
            name: max(getattr(each, name) for each in footprints)
            for name, value in footprints[0]
            if isinstance(value, int)
        }
        fullest = max(footprints, key=lambda each: each.state(hellos[0].context_limit))
        room = min(self._share(rank, rank.hello.ceiling) - rank.hello.footprint.weights for rank in self.members)
        return hellos[0].model_copy(
            update={
                "setup": _JOIN.join(hello.setup for hello in hellos),
                "device": _JOIN.join(hello.device for hello in hellos),
                "reuse": max((hello.reuse for hello in hellos), key=_RESTRICTION.index),
                "ceiling": room + self.weights,
                "footprint": fullest.model_copy(update=largest),
                "reading": self.reading(),
            }
        )


class Fanout:
    """A `World` in which whatever is told to a group is told to each of its ranks."""

    def __init__(self, world: World) -> None:
        self.groups: dict[int, Group] = {}  # By the index of rank 0.
        self._world = world

    @property
    def now(self) -> float:
        return self._world.now

    def to_front(self, message: ToFront) -> None:
        self._world.to_front(message)

    def to_runner(self, runner: int, command: runner.Command) -> None:
        for rank in self.groups[runner].members:
            self._world.to_runner(rank.index, command)

    def to_persistence(self, order: disk.Order) -> None:
        for number, setup in enumerate(order.setup.split(_JOIN)):
            own: dict[str, object] = {"setup": setup}
            if isinstance(order, disk.Read):
                group = self.groups[order.runner]
                group.arriving[order.key] = {rank.index for rank in group.members}
                own["runner"] = group.ranks[number].index
            self._world.to_persistence(order.model_copy(update=own))

    def to_supervisor(self, message: FromChild) -> None:
        self._world.to_supervisor(message)

    def weights_on_disk(self, model: ModelSpec) -> int:
        return self._world.weights_on_disk(model)

    def recall_rate(self, setup: str) -> float:
        return self._world.recall_rate(setup.partition(_JOIN)[0])

    def remember_rate(self, setup: str, rate: float) -> None:
        self._world.remember_rate(setup.partition(_JOIN)[0], rate)

    def log(self, event: str, *, warning: bool = False, **facts: object) -> None:
        self._world.log(event, warning=warning, **facts)


class ShardedScheduler(Scheduler):
    """Ranks compute the same steps, so rank 0 speaks for all. An entry counts only once every rank has its part."""

    def __init__(self, world: World, settings: Settings, running: Running) -> None:
        self._fanout = Fanout(world)
        self._forming: dict[int, Group] = {}
        self._parts: dict[str, dict[str, Entry]] = {}  # By a rank's setup: what the disk holds of it.
        super().__init__(self._fanout, settings, running)

    def _group_of(self, index: int) -> tuple[int, Group, Rank] | None:
        found = ((leader, group, rank) for leader, group in self._fanout.groups.items() for rank in group.members)
        return next((each for each in found if each[2].index == index), None)

    def from_runner(self, index: int, message: runner.Report) -> None:
        if isinstance(message, runner.Hello):
            self._gather(index, message)
        elif found := self._group_of(index):
            leader, group, rank = found
            match message:
                case runner.Reading():
                    rank.reading = message
                    if index == leader:
                        super().from_runner(leader, group.reading())
                case runner.Loaded():
                    self._loaded(leader, group, index, message)
                case _ if index == leader or isinstance(message, runner.Missed):
                    super().from_runner(leader, message)

    def _gather(self, index: int, hello: runner.Hello) -> None:
        assert hello.shard
        group = self._forming.setdefault(hello.shard.group, Group())
        group.ranks[hello.shard.rank] = Rank(index, hello, hello.reading)
        if len(group.ranks) == hello.shard.ranks:
            self._fanout.groups[group.ranks[0].index] = self._forming.pop(hello.shard.group)
            super().from_runner(group.ranks[0].index, group.hello())

    def _loaded(self, leader: int, group: Group, index: int, report: runner.Loaded) -> None:
        key = report.entry.key
        if report.usable and (awaited := group.arriving.get(key, set()) - {index}):
            group.arriving[key] = awaited
            return
        expected = group.arriving.pop(key, None)
        if expected:
            super().from_runner(leader, report)
        if not (expected and report.usable):
            self._discard(leader, [key])

    def _discard(self, leader: int, keys: list[str]) -> None:
        """Frees the parts of entries that only some ranks could load."""
        replica = self._replica(leader)
        if replica and (strays := tuple(key for key in keys if key not in replica.ram)):
            replica.send(runner.Drop(keys=strays))

    def runner_gone(self, index: int) -> None:
        self._forming = {
            number: group
            for number, group in self._forming.items()
            if all(rank.index != index for rank in group.members)
        }
        if found := self._group_of(index):
            super().runner_gone(found[0])
            del self._fanout.groups[found[0]]

    def from_disk(self, news: disk.News) -> None:
        match news:
            case disk.DiskUsage():
                super().from_disk(news)
                return
            case disk.Inventory(entries=entries):
                self._parts[news.setup] = {entry.key: entry for entry in entries}
            case disk.Stored(entry=entry):
                self._parts.get(news.setup, {})[entry.key] = entry
            case disk.Lost(keys=keys):
                for key in keys:
                    self._parts.get(news.setup, {}).pop(key, None)
                for leader, group in self._fanout.groups.items():
                    if any(rank.hello.setup == news.setup for rank in group.members):
                        self._abandon_loads(leader, group, keys)
        for whole in self.shelves:
            if news.setup in (setups := whole.split(_JOIN)) and all(setup in self._parts for setup in setups):
                self._pass_on(news.model_copy(update={"setup": whole}), [self._parts[setup] for setup in setups])

    def _pass_on(self, news: disk.News, parts: list[dict[str, Entry]]) -> None:
        if isinstance(news, disk.Inventory):
            complete = (entry for key, entry in parts[0].items() if all(key in part for part in parts))
            super().from_disk(disk.Inventory(setup=news.setup, entries=tuple(complete)))
        elif not isinstance(news, disk.Stored) or all(news.entry.key in part for part in parts):
            super().from_disk(news)

    def disk_gone(self) -> None:
        self._parts.clear()
        for leader, group in self._fanout.groups.items():
            self._abandon_loads(leader, group, tuple(group.arriving))
        super().disk_gone()

    def _abandon_loads(self, leader: int, group: Group, keys: tuple[str, ...]) -> None:
        self._discard(leader, [key for key in keys if group.arriving.pop(key, None)])
