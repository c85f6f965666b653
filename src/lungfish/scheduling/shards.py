"""Makes the ranks of a sharded model look like one runner, with one prompt cache, to the rest of the scheduler."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from lungfish.memory.geometry import StartNeeds
from lungfish.messages import persistence as disk
from lungfish.messages import runner
from lungfish.messages.control import FromChild, Running
from lungfish.messages.entry import Entry
from lungfish.messages.scheduler import ToFront
from lungfish.scheduling.scheduler import Scheduler
from lungfish.scheduling.world import World
from lungfish.settings import ModelSpec, Settings

_JOIN = "+"  # Between the ranks' setups, in the name of the group's.
_REUSE = ("anywhere", "checkpoints", "never")  # From the most to the least.


@dataclass
class Rank:
    index: int
    hello: runner.Hello
    reading: runner.Reading
    freed: int = 0  # How often it has reported that.


@dataclass
class Group:
    """Its memory is that of the tightest rank, with the heaviest rank's weights."""

    ranks: dict[int, Rank] = field(default_factory=dict)
    awaited: dict[str, set[int]] = field(default_factory=dict)  # By key: the runners that have yet to load it.
    partial: dict[str, Entry] = field(default_factory=dict)  # Those of these entries that some rank has.

    @property
    def members(self) -> list[Rank]:
        return [self.ranks[number] for number in sorted(self.ranks)]

    @property
    def leader(self) -> int:
        """Rank 0's index, by which the scheduler knows the group."""
        return self.ranks[0].index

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
        return runner.Reading(
            resident=tightest.reading.resident,
            spare=spare(tightest),
            assured=min(self._share(rank, rank.reading.assured) for rank in self.members),
            unplanned=max(rank.reading.unplanned for rank in self.members),
        )

    def hello(self) -> runner.Hello:
        hellos = [rank.hello for rank in self.members]
        footprints = [hello.footprint for hello in hellos]
        largest = {
            name: max(getattr(each, name) for each in footprints)
            for name, value in footprints[0]
            if isinstance(value, int | float)
        }
        towers = [each.tower for each in footprints]
        tower = towers[0] if all(towers) else None  # A worker may lack the extra.
        fullest = max(footprints, key=lambda each: each.state(hellos[0].context_limit))
        room = min(self._share(rank, rank.hello.ceiling) - rank.hello.footprint.weights for rank in self.members)
        return hellos[0].model_copy(
            update={
                "setup": _JOIN.join(hello.setup for hello in hellos),
                "device": _JOIN.join(hello.device for hello in hellos),
                "reuse": max((hello.reuse for hello in hellos), key=_REUSE.index),
                "ceiling": room + self.weights,
                "footprint": fullest.model_copy(update=largest | {"tower": tower}),
                "reading": self.reading(),
            }
        )


class Shards:
    """Stands between a scheduler and its world. All that runners and the disk say must come in through it.

    A command goes to every rank. Ranks compute the same steps, so rank 0 speaks for all. An entry counts as loaded or
    stored, and memory as freed, only once that is so on every rank.
    """

    def __init__(self, world: World, settings: Settings, running: Running) -> None:
        self._world = world
        self._groups: dict[int, Group] = {}  # By leader.
        self._forming: dict[int, Group] = {}  # By `Shard.group`.
        self._on_disk: dict[str, dict[str, Entry]] = {}  # By a rank's setup.
        self.scheduler = Scheduler(self, settings, running)

    def to_runner(self, runner: int, command: runner.Command) -> None:
        for rank in self._groups[runner].members:
            self._world.to_runner(rank.index, command)

    def to_persistence(self, order: disk.Order) -> None:
        for number, setup in enumerate(order.setup.split(_JOIN)):
            own: dict[str, object] = {"setup": setup}
            if isinstance(order, disk.Read):
                group = self._groups[order.runner]
                group.awaited[order.key] = {rank.index for rank in group.members}
                own["runner"] = group.ranks[number].index
            self._world.to_persistence(order.model_copy(update=own))

    def from_runner(self, index: int, message: runner.Report) -> None:
        if isinstance(message, runner.Hello):
            self._gather(index, message)
        elif found := self._find(index):
            group, rank = found
            match message:
                case runner.Reading():
                    rank.reading = message
                    if index == group.leader:
                        self.scheduler.from_runner(group.leader, group.reading())
                case runner.Freed():
                    rank.freed += 1
                    if all(other.freed >= rank.freed for other in group.members):
                        self.scheduler.from_runner(group.leader, message)
                case runner.Loaded():
                    self._loaded(group, index, message)
                case _ if index == group.leader or isinstance(message, runner.Missed):
                    self.scheduler.from_runner(group.leader, message)

    def runner_gone(self, index: int) -> None:
        for number, group in list(self._forming.items()):
            if any(rank.index == index for rank in group.members):
                del self._forming[number]
        if found := self._find(index):
            self.scheduler.runner_gone(found[0].leader)
            del self._groups[found[0].leader]

    def from_disk(self, news: disk.News) -> None:
        match news:
            case disk.DiskUsage():
                self.scheduler.from_disk(news)
                return
            case disk.Inventory(entries=entries):
                self._on_disk[news.setup] = {entry.key: entry for entry in entries}
            case disk.Stored(entry=entry):
                self._on_disk.get(news.setup, {})[entry.key] = entry
            case disk.Lost(keys=keys):
                for key in keys:
                    self._on_disk.get(news.setup, {}).pop(key, None)
        for whole in self.scheduler.disks:
            if news.setup in (setups := whole.split(_JOIN)) and all(setup in self._on_disk for setup in setups):
                self._pass_on(news.model_copy(update={"setup": whole}), [self._on_disk[setup] for setup in setups])
        for group in self._groups.values():
            if isinstance(news, disk.Lost) and any(rank.hello.setup == news.setup for rank in group.members):
                self._abandon(group, news.keys)

    def disk_gone(self) -> None:
        self._on_disk.clear()
        self.scheduler.disk_gone()
        for group in self._groups.values():
            self._abandon(group, list(group.awaited))

    def _find(self, index: int) -> tuple[Group, Rank] | None:
        ranks = ((group, rank) for group in self._groups.values() for rank in group.members)
        return next(((group, rank) for group, rank in ranks if rank.index == index), None)

    def _gather(self, index: int, hello: runner.Hello) -> None:
        assert hello.shard
        group = self._forming.setdefault(hello.shard.group, Group())
        group.ranks[hello.shard.rank] = Rank(index, hello, hello.reading)
        if len(group.ranks) == hello.shard.ranks:
            self._groups[group.leader] = self._forming.pop(hello.shard.group)
            self.scheduler.from_runner(group.leader, group.hello())

    def _loaded(self, group: Group, index: int, report: runner.Loaded) -> None:
        key = report.entry.key
        group.partial[key] = report.entry
        if key in group.awaited:
            group.awaited[key].discard(index)
            if report.usable and group.awaited[key]:
                return
            self.scheduler.from_runner(group.leader, report)
            if report.usable:
                del group.partial[key]
        self._abandon(group, [key])

    def _abandon(self, group: Group, keys: Iterable[str]) -> None:
        """Stops waiting for these entries. The scheduler has too, so it drops the parts that it is told have come."""
        for key in keys:
            group.awaited.pop(key, None)
            if entry := group.partial.pop(key, None):
                self.scheduler.from_runner(group.leader, runner.Loaded(entry=entry, usable=True))

    def _pass_on(self, news: disk.News, parts: list[dict[str, Entry]]) -> None:
        if isinstance(news, disk.Inventory):
            complete = (entry for key, entry in parts[0].items() if all(key in part for part in parts))
            self.scheduler.from_disk(disk.Inventory(setup=news.setup, entries=tuple(complete)))
        elif not isinstance(news, disk.Stored) or all(news.entry.key in part for part in parts):
            self.scheduler.from_disk(news)

    # The rest of `World` is the same with ranks as without.

    @property
    def now(self) -> float:
        return self._world.now

    def to_front(self, message: ToFront) -> None:
        self._world.to_front(message)

    def to_supervisor(self, message: FromChild) -> None:
        self._world.to_supervisor(message)

    def weights_on_disk(self, model: ModelSpec) -> int:
        return self._world.weights_on_disk(model)

    def rough_start(self, model: ModelSpec) -> StartNeeds:
        return self._world.rough_start(model)  # Only a rank can tell how much less than the whole it holds.

    def recall_rate(self, setup: str) -> float:
        return self._world.recall_rate(setup.partition(_JOIN)[0])

    def remember_rate(self, setup: str, rate: float) -> None:
        self._world.remember_rate(setup.partition(_JOIN)[0], rate)

    def log(self, event: str, *, warning: bool = False, **facts: object) -> None:
        self._world.log(event, warning=warning, **facts)
