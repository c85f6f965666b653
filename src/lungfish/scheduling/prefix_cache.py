"""One runner's prompt cache: what its RAM tier holds, and what is on its way to or from the disk."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from lungfish.cache.chain import Chain
from lungfish.cache.index import Tier, end_of, match, newest_chains
from lungfish.memory.ledger import Ledger, Urgency
from lungfish.messages.entry import BLOCK, ROOT, Entry
from lungfish.messages.persistence import Inventory, Lost, NotStored, Stored
from lungfish.messages.runner import Command, Drop, Forget, Hello, Keep, Loaded, Missed, Release, Save
from lungfish.scheduling.checkpoints import history_end, last_turn, superseded, worth_writing
from lungfish.scheduling.deferred import Deferred
from lungfish.scheduling.disk import DiskTier
from lungfish.scheduling.rates import Rates
from lungfish.scheduling.requests import Request, Wait
from lungfish.scheduling.sequence import Sequence
from lungfish.scheduling.world import World

# Entries in transit are memory in use, so only this much travels in each direction. One entry may, whatever its size.
WINDOW_BYTES = 128 << 20
WINDOW_ENTRIES = 16
_DISK_TIMEOUT = 20.0
_SAVE_SECONDS = 2.0  # A request waits this long for entries to reach the disk before it evicts them unsaved.
_WORTH_WAITING_FOR = 64  # Tokens that another sequence is about to compute.
_WARM_CONVERSATIONS = 2


@dataclass(frozen=True)
class Hit:
    """The entries that a new sequence starts from."""

    entries: list[Entry]
    moved: frozenset[str]  # Those that leave the RAM tier for the sequence. The others are copied.
    from_disk: int  # In tokens.


@dataclass
class _Load:
    entry: Entry
    requested: bool = False  # Until then, it waits for its memory to be reported free.
    dropped: bool = False  # The runner was told to free the same entry, and may do so before or after it arrives.


class PrefixCache:
    def __init__(
        self,
        world: World,
        runner: int,
        hello: Hello,
        sequences: Mapping[int, Sequence],
        ledger: Ledger,
        disk: DiskTier | None,
        rates: Rates,
        enabled: bool,
    ) -> None:
        self._world = world
        self._runner = runner
        self._footprint = hello.footprint
        self._sequences = sequences
        self._ledger = ledger
        self._disk = disk
        self._rates = rates
        self._enabled = enabled and hello.reuse != "never"
        self._anywhere = hello.reuse == "anywhere"  # State can be cut at any token, and not only at a checkpoint.

        self._ram = Tier(hello.footprint.entry)
        self._pinned: set[str] = set()  # What waiting requests are about to start from.
        self._from_disk: set[str] = set()  # Loaded, and not yet counted as a hit.
        self._deferred = Deferred(hello.footprint)
        self._unsaved: dict[str, Entry] = {}  # In the order of writing, so that a chain has no holes.
        self._saving: dict[str, Entry] = {}
        self._loading: dict[str, _Load] = {}
        self._to_warm: deque[Entry] = deque()
        self._silent_since: float | None = None
        self._load_began = world.now  # Reads overlap, so each is timed from the end of the one before.

        self._inherited = [entry for entry in hello.held if entry.kind == "checkpoint"]
        for entry in sorted(hello.held, key=lambda entry: -entry.end):
            self._ram.add(entry)
        for parked in hello.parked:
            chain = Chain(parked.tokens)
            self._release(parked.attempt, chain, len(chain))
            self._save_later(chain.blocks)
            self._defer(chain, len(chain), history=0)

    @property
    def entries(self) -> Tier:
        """Those of the RAM tier."""
        return self._ram

    @property
    def bytes(self) -> int:
        return self._ram.bytes

    @property
    def transit_bytes(self) -> int:
        arriving = sum(self._load_size(load.entry) for load in self._loading.values())
        return arriving + sum(map(self._footprint.in_flight, self._saving.values()))

    @property
    def unsaved(self) -> int:
        return len(self._deferred) + len(self._unsaved) + len(self._saving)

    @property
    def loading(self) -> bool:
        return bool(self._loading)

    @property
    def in_transit(self) -> bool:
        return bool(self._saving or self._loading)

    @property
    def needs_checkpoints(self) -> bool:
        return self._enabled and not self._anywhere

    # Starting a sequence

    def match(self, chain: Chain) -> list[Entry] | Wait:
        """The longest cached prefix, which is pinned until `unpin`."""
        if self._disk and self._disk.opening:
            return Wait.CACHE
        entries = self._match(chain, self._tiers)
        if self._enabled and any(
            self._will_extend(other, chain, end_of(entries)) for other in self._sequences.values()
        ):
            return Wait.PREFIX
        self._pinned.update(entry.key for entry in entries)
        return entries

    def unpin(self) -> None:
        self._pinned.clear()

    def fetch(self, request: Request, entries: list[Entry]) -> list[Entry] | Wait:
        """Brings a match into RAM. Where that is not worth it, or there is no room, it gives the part that is there."""
        if missing := [entry for entry in entries if entry.key not in self._ram and not self._holder(entry)]:
            in_ram = self._match(request.reusable, [self._ram])
            self._pinned.update(entry.key for entry in in_ram)
            # The rates know nothing of the tower, which takes far longer than an image's tokens.
            saves_image = any(end_of(in_ram) < image.end <= end_of(entries) for image in request.job.images)
            if saves_image or self._rates.prefers_loading(self._size(missing), end_of(entries) - end_of(in_ram)):
                for entry in missing:
                    if entry.key not in self._loading and not self._load(entry):
                        break
                if self.in_transit:
                    return Wait.CACHE
            return in_ram
        return entries

    def claim(self, request: Request, entries: list[Entry], size: int) -> Hit | Wait:
        """Makes room for a sequence of `size` bytes that starts from what was fetched."""
        if isinstance(moved := self._make_room(request, entries, size), Wait):
            return moved

        from_disk = sum(entry.end - entry.start for entry in entries if entry.key in self._from_disk)
        borrowed = tuple(entry for entry in entries if entry.key not in self._ram)
        if borrowed and (holder := self._holder(borrowed[-1])):
            self._send(Keep(attempt=holder.attempt, entries=borrowed))
            moved += borrowed
        self._remove(moved)
        self._touch(entries)
        for entry in entries:
            self._from_disk.discard(entry.key)
            self._pinned.discard(entry.key)
        return Hit(entries, frozenset(entry.key for entry in moved), from_disk)

    def checkpoints_for(self, request: Request) -> set[int]:
        """The positions at which a later prompt is likely to part from this one."""
        if not self._enabled:
            return set()
        # Where it parts from a cached prompt, the next is likely to as well.
        fork = 0 if self._anywhere else end_of(match(request.chain, self._tiers, anywhere=True))
        return {request.job.system_end, request.job.images_end, history_end(request.job), fork}

    def shared_blocks(self, chain: Chain) -> int:
        """How many of a prompt's leading blocks the runner holds or is computing."""
        if not self._enabled:
            return 0
        running = [sequence.shared_with(chain) for sequence in self._sequences.values()]
        return max([end_of(match(chain, [self._ram], self._anywhere)), *running]) // BLOCK

    def _match(self, chain: Chain, tiers: list[Tier]) -> list[Entry]:
        if not self._enabled:
            return []
        live = max((min(each.computed, each.shared_with(chain)) for each in self._sequences.values()), default=0)
        return match(chain, tiers, self._anywhere, live // BLOCK)

    def _will_extend(self, other: Sequence, chain: Chain, cached: int) -> bool:
        """Whether a running sequence will soon leave a longer prefix of the chain in the cache."""
        shared = min(other.shared_with(chain), len(chain) - 1)
        if shared - cached < _WORTH_WAITING_FOR:
            return False
        if other.halting:
            return True
        boundary = shared - shared % BLOCK
        if not self._anywhere:
            other.want_checkpoint(boundary)
        coming = max(other.last_checkpoint(shared), boundary if self._anywhere else 0)
        return other.active and coming > other.computed and coming - cached >= _WORTH_WAITING_FOR

    def _make_room(self, request: Request, entries: list[Entry], size: int) -> list[Entry] | Wait:
        """Gives the entries that must move into the sequence, since there is no room to copy them."""
        ledger = self._ledger
        held = [entry for entry in entries if entry.key in self._ram]
        blocks = [entry for entry in held if entry.kind == "block"]
        least = size - self._size(blocks)
        if self._crowds_out_saves(least) and request.waited(Wait.CACHE, self._world.now) < _SAVE_SECONDS:
            self.flush()
            return Wait.CACHE
        if size <= ledger.free and ledger.usage().cache <= ledger.cache_limit:
            moved = []
        elif ledger.make_room(least, Urgency.POLITE):
            moved = blocks
        else:
            moved = held
            # Out of the index meanwhile, so that eviction cannot take them.
            for entry in held:
                self._ram.remove(entry.key)
            ledger.make_room(size, Urgency.FORCED)
            for entry in held:
                self._ram.add(entry)
        return moved if ledger.is_freed(size - self._size(moved), self._runner) else Wait.FREED

    def _crowds_out_saves(self, size: int) -> bool:
        """Whether using that much more would evict entries unsaved, or leave no room to copy a checkpoint."""
        if not (self._disk and self._disk.open):
            return False
        waiting = [entry for key in self._not_on_disk_yet if (entry := self._ram.get(key))]
        copy = max((self._load_size(entry) for entry in waiting if entry.kind == "checkpoint"), default=0)
        return bool(waiting) and size + copy > self._ledger.obtainable(Urgency.POLITE)

    # Keeping what sequences compute

    def follow(self, sequence: Sequence) -> None:
        """Takes in the blocks and checkpoints that a sequence has passed."""
        self._save_later(sequence.blocks)  # All of them, so that a chain that has lost a block is mended.
        while position := sequence.pop_checkpoint():
            entry = sequence.chain.checkpoint(position)
            if entry.key not in self._ram:
                self._send(Keep(attempt=sequence.attempt, entries=(entry,)))
            elif not self._anywhere:
                self._send(Forget(attempt=sequence.attempt, position=position))
            self._ram.add(entry)
            self._save_if_worthwhile(sequence, position)
            self._prune(sequence)
        self._defer(sequence.chain, sequence.computed, history_end(sequence.request.job))

    def release(self, sequence: Sequence) -> None:
        """Takes over the state of a halted sequence."""
        self.follow(sequence)
        self._release(sequence.attempt, sequence.chain, sequence.computed)
        # The disk may have lost the system prompt's since it was taken.
        self._save_if_worthwhile(sequence, min(sequence.request.job.system_end, sequence.computed))
        self._save_if_worthwhile(sequence, sequence.computed)
        self._defer(sequence.chain, sequence.computed, history_end(sequence.request.job))
        self._prune(sequence)

    def _release(self, attempt: int, chain: Chain, computed: int) -> None:
        entries = chain.blocks[: computed // BLOCK] if self._enabled else []
        if self._enabled and computed and (computed % BLOCK or not self._anywhere):
            entries.append(chain.checkpoint(computed))
        new = tuple(entry for entry in entries if entry.key not in self._ram)
        self._send(Release(attempt=attempt, keep=new))
        for entry in new:
            self._ram.add(entry)
        checkpoints = (entry for tier in self._tiers for entry in tier.checkpoints(chain, computed))
        path = {entry.key: entry for entry in (*entries, *checkpoints)}
        # From the root outwards, so that eviction takes nothing that a later entry needs.
        self._touch(sorted(path.values(), key=lambda entry: (entry.end, entry.kind == "checkpoint")))

    def _save_if_worthwhile(self, sequence: Sequence, position: int) -> None:
        """Has the checkpoint there written at once, if it ends the system prompt or the images, or saves much work."""
        chain = sequence.chain
        if not (entry := self._ram.get(chain.checkpoint(position).key)):
            return
        on_disk = entry.start if self._anywhere else self._last_written(chain, position)
        size, rate = self._footprint.entry(entry), self._rates.prefill
        job = sequence.request.job
        if position in (job.system_end, job.images_end) or worth_writing(entry, size, on_disk, rate):
            self._save_later([entry])

    def _last_written(self, chain: Chain, limit: int) -> int:
        """The end of a chain's last checkpoint that is bound for the disk. One in transit may be in neither tier."""
        held = [entry for tier in self._tiers for entry in tier.checkpoints(chain, limit)]
        held += [chain.checkpoint(entry.end) for entry in self._saving.values() if entry.end <= limit]
        return max((entry.end for entry in held if self._bound_for_disk(entry)), default=0)

    def _defer(self, chain: Chain, computed: int, history: int) -> None:
        """Has a conversation's last turn written if it goes no further for a while."""
        held = list(self._ram.checkpoints(chain, computed)) if self._disk else []
        if turn := last_turn(held, history):
            unwritten = [entry for entry in turn if not self._bound_for_disk(entry)]
            self._deferred.replace({entry.key for entry in held}, turn[0].key, unwritten, self._world.now)

    def _defer_inherited(self, disk: DiskTier) -> None:
        """Any checkpoint that an earlier scheduler left in RAM alone may be that of a last turn."""
        held = [entry for entry in self._inherited if entry.key in self._ram and not self._bound_for_disk(entry)]
        rooted = [entry for entry in held if not entry.start or entry.parent in disk.tier]
        self._deferred.replace((), "", rooted, self._world.now)
        self._inherited = []

    def _prune(self, sequence: Sequence) -> None:
        """Each tier is judged by what it holds, so the disk loses no checkpoint before it has the next."""

        def stale(tier: Tier) -> list[Entry]:
            checkpoints = superseded(tier.checkpoints(sequence.chain, sequence.computed), sequence.request.job)
            return [entry for entry in checkpoints if entry.key not in self._pinned]

        self._drop(stale(self._ram))
        if self._disk:
            self._disk.delete([entry for entry in stale(self._disk.tier) if entry.key not in self._loading])

    # Evicting

    def evictable(self, urgency: Urgency) -> int:
        return self.bytes - self._size(entry for key in self._spared(urgency) if (entry := self._ram.get(key)))

    def evict(self, size: int, urgency: Urgency) -> None:
        spared = self._spared(urgency)
        victims = []
        for entry in self._ram:
            if size <= 0:
                break
            if entry.key in spared:
                self._save_later(self._deferred.take([entry.key]))  # It is next to go.
            else:
                victims.append(entry)
                size -= self._footprint.entry(entry)
        self._drop(victims)

    def _spared(self, urgency: Urgency) -> set[str]:
        return set() if urgency is Urgency.FORCED else self._pinned | self._not_on_disk_yet

    def _drop(self, entries: list[Entry]) -> None:
        self._remove(entries)
        if entries:
            self._send(Drop(keys=tuple(entry.key for entry in entries)))

    def _remove(self, entries: list[Entry]) -> None:
        self._deferred.take(entry.key for entry in entries)
        for entry in entries:
            self._ram.remove(entry.key)
            self._from_disk.discard(entry.key)
            if load := self._loading.get(entry.key):
                load.dropped = True

    # To and from the disk

    def transfer(self, start_new: bool) -> None:
        """Writes behind and warms, as far as the window and the ledger allow. Requests the loads that have room."""
        self._save_later(self._deferred.take_due(self._world.now))
        if self._deferred and self._crowds_out_saves(0):  # A sequence that grows does not wait for the disk.
            self.flush()
        if not (self._disk and self._disk.open):
            return
        if start_new:
            self._save(self._disk)
            self._warm(self._disk)
        waiting = [load for load in self._loading.values() if not load.requested]
        if waiting and not self._ledger.is_freed():
            self._silent_since = None  # The wait is for a runner.
            return
        if len(waiting) == len(self._loading):
            self._load_began = self._world.now
        for load in waiting:
            load.requested = True
            self._disk.read(load.entry, self._runner)

    def flush(self) -> None:
        """Has the checkpoints that wait for a next turn written now."""
        self._save_later(self._deferred.take_due())

    def expire(self, runner_is_slow: bool) -> None:
        """Gives up on a disk that has stopped answering. The cost is a miss."""
        if runner_is_slow or not (self._unsaved or self.in_transit):
            self._silent_since = None
        elif self._silent_since is None:
            self._silent_since = self._world.now
        elif self._disk and self._world.now - self._silent_since > _DISK_TIMEOUT:
            if self.in_transit:
                self._disk.give_up()
            self._unsaved, self._saving, self._loading, self._silent_since = {}, {}, {}, None

    def hear(self, news: Loaded | Missed | Inventory | Stored | NotStored | Lost) -> None:
        match news:
            case Loaded():
                self._loaded(news)
            case Missed(keys=keys):
                # An entry that could not be saved may be held all the same. If it is not, that has its own report.
                self._drop([entry for key in keys if key not in self._saving and (entry := self._ram.get(key))])
                self._end_saves(keys)
            case Stored(entry=Entry(key=key)) | NotStored(key=key):
                self._end_saves([key])
            case Lost(keys=keys):
                for key in keys:
                    self._loading.pop(key, None)
            case Inventory(entries=entries) if self._disk:
                self._defer_inherited(self._disk)
                for sequence in self._sequences.values():
                    self.follow(sequence)
                if not self._ram and not self._sequences:
                    self._to_warm = deque(newest_chains(self._disk.tier, entries, _WARM_CONVERSATIONS))

    def disk_gone(self) -> None:
        """What was being saved is written again, first, once persistence is back."""
        self._unsaved, self._saving, self._loading = self._saving | self._unsaved, {}, {}

    def _save_later(self, entries: list[Entry]) -> None:
        if self._disk:
            self._unsaved |= {entry.key: entry for entry in entries if not self._bound_for_disk(entry)}

    def _bound_for_disk(self, entry: Entry) -> bool:
        """Whether it is there already, or in line."""
        key = entry.key
        return bool(self._disk and key in self._disk.tier) or key in self._unsaved or key in self._saving

    @property
    def _not_on_disk_yet(self) -> set[str]:
        return {*(entry.key for entry in self._deferred), *self._unsaved, *self._saving}

    def _save(self, disk: DiskTier) -> None:
        while entry := next(iter(self._unsaved.values()), None):
            size = self._footprint.in_flight(entry)
            if not self._sequences and not self.in_transit:
                # Nothing else will free memory, so the end of a chain makes way for its start to be saved.
                self._ledger.make_room(size, Urgency.FORCED)
            holder = None if entry.key in self._ram else self._holder(entry)
            reachable = entry.parent == ROOT or entry.parent in disk.tier or entry.parent in self._saving
            if reachable and entry.key not in disk.tier and (holder or entry.key in self._ram):
                # A refusal fails every write that follows it on the chain, so a full disk gets one at a time.
                if disk.refusing and self._saving:
                    return
                if not (
                    self._reserve(self._saving.values(), entry, size) and self._ledger.is_freed(size, self._runner)
                ):
                    return
                self._send(Save(entry=entry, attempt=holder.attempt if holder else None))
                self._saving[entry.key] = entry
            del self._unsaved[entry.key]

    def _end_saves(self, keys: Iterable[str]) -> None:
        for key in keys:
            if self._saving.pop(key, None):
                self._silent_since = None

    def _warm(self, disk: DiskTier) -> None:
        """Loads what is likely to be asked for, into at most half of the memory that nobody else wants."""
        while self._to_warm and not self._pinned:
            entry = self._to_warm[0]
            if entry.key in disk.tier and entry.key not in self._ram and entry.key not in self._loading:
                usage = self._ledger.usage()
                used = usage.cache + usage.transient
                if used + self._load_size(entry) > min(self._ledger.cache_limit, (self._ledger.free + used) // 2):
                    if not self._loading:
                        self._to_warm.clear()
                    return
                if not self._load(entry):
                    return
            self._to_warm.popleft()

    def _load(self, entry: Entry) -> bool:
        if fits := self._reserve([load.entry for load in self._loading.values()], entry, self._load_size(entry)):
            self._loading[entry.key] = _Load(entry)
        return fits

    def _loaded(self, report: Loaded) -> None:
        entry, size = report.entry, self._footprint.entry(report.entry)
        # A read that was given up on may arrive after all.
        load = self._loading.get(entry.key)
        load = self._loading.pop(entry.key) if load and load.requested else None
        if not report.usable:
            if self._disk:
                self._disk.delete([entry])
            return
        if load:
            self._rates.loaded(size, self._world.now - self._load_began)
            self._load_began, self._silent_since = self._world.now, None
        if entry.key in self._ram:
            return
        self._ledger.charge_loaded(self._runner, size)
        if load and not load.dropped:
            self._ram.add(entry, oldest=True)
            self._from_disk.add(entry.key)
        else:
            self._send(Drop(keys=(entry.key,)))  # The runner may or may not hold it by now, and this settles which.

    def _reserve(self, window: Collection[Entry], entry: Entry, size: int) -> bool:
        """Whether one more entry may travel, with room made for it."""
        if window and (self._size((entry, *window)) > WINDOW_BYTES or len(window) >= WINDOW_ENTRIES):
            return False
        if (fits := self._ledger.make_room(size, Urgency.POLITE)) and not self.in_transit:
            self._silent_since = None
        return fits

    # Shared by all of the above

    @property
    def _tiers(self) -> list[Tier]:
        return [self._ram, self._disk.tier] if self._disk else [self._ram]

    def _touch(self, entries: list[Entry]) -> None:
        self._ram.touch(entries)
        if self._disk:
            self._disk.touch(entries)

    def _holder(self, entry: Entry) -> Sequence | None:
        return next((sequence for sequence in self._sequences.values() if sequence.holds(entry)), None)

    def _size(self, entries: Iterable[Entry]) -> int:
        return sum(map(self._footprint.entry, entries))

    def _load_size(self, entry: Entry) -> int:
        return self._footprint.entry(entry) + self._footprint.in_flight(entry)

    def _send(self, command: Command) -> None:
        self._world.to_runner(self._runner, command)
