"""Entries on their way between a runner and the disk. Their copies are memory in use, so few travel at once."""

from collections import deque
from collections.abc import Collection, Iterable

from lungfish.cache.index import newest_chains
from lungfish.memory.ledger import Urgency
from lungfish.messages.entry import ROOT, Entry
from lungfish.messages.persistence import Inventory, Lost, NotStored, Read, Stored
from lungfish.messages.runner import Drop, Loaded, Save
from lungfish.scheduling import keeping
from lungfish.scheduling.disk import Shelf
from lungfish.scheduling.replica import Load, Replica

# In each direction. One entry may travel whatever its size.
WINDOW_BYTES = 128 << 20
WINDOW_ENTRIES = 16
# After this long with no word from the disk, nothing waits for it.
PATIENCE_SECONDS = 20.0
# A runner moves entries only between steps, so the delay of a longer one is not the disk's.
LONG_STEP_SECONDS = 5.0
WARM_CONVERSATIONS = 2


def save(replica: Replica) -> None:
    """Writes behind, as far as the window and the ledger allow."""
    shelf = replica.shelf
    while shelf and shelf.open and replica.unsaved:
        entry = next(iter(replica.unsaved.values()))
        if not replica.sequences and not replica.saving and not replica.loading:
            # Nothing else will free memory, so the end of a chain makes way for its start to be saved.
            replica.ledger.make_room(replica.footprint.in_flight(entry), Urgency.FORCED)
        holder = replica.holder(entry)
        reachable = entry.parent == ROOT or entry.parent in shelf.tier or entry.parent in replica.saving
        if reachable and entry.key not in shelf.tier and (holder or entry.key in replica.ram):
            # A refusal dooms every write that follows it on the chain, so a full disk is tried with one at a time.
            if shelf.refusing and replica.saving:
                return
            if not _has_room(replica, replica.saving.values(), entry, replica.footprint.in_flight(entry)):
                return
            if not replica.saving and not replica.loading:
                replica.disk_heard = replica.world.now
            replica.send(Save(entry=entry, attempt=holder.attempt if holder and entry.key not in replica.ram else None))
            replica.saving[entry.key] = entry
        del replica.unsaved[entry.key]


def missed(replica: Replica, keys: tuple[str, ...]) -> None:
    """An entry that could not be sent may be held all the same. If it is not, that has its own report."""
    replica.drop([entry for key in keys if key not in replica.saving and (entry := replica.ram.get(key))])
    for key in keys:
        _answered(replica, key)


def load(replica: Replica, entries: Iterable[Entry]) -> None:
    for entry in entries:
        if entry.key not in replica.loading and not _read(replica, entry):
            return


def warm(replica: Replica) -> None:
    """Loads what is likely to be asked for, into memory that nobody else wants."""
    ledger = replica.ledger
    while replica.shelf and replica.to_warm and not replica.pinned:
        entry = replica.to_warm[0]
        if entry.key in replica.shelf.tier and entry.key not in replica.ram and entry.key not in replica.loading:
            usage = ledger.usage()
            wanted = usage.cache + usage.transient + replica.load_size(entry)
            if wanted > min(ledger.cache_limit, (ledger.free + usage.cache + usage.transient) // 2):
                if not replica.loading:
                    replica.to_warm.clear()
                return
            if not _read(replica, entry):
                return
        replica.to_warm.popleft()


def loaded(replica: Replica, report: Loaded) -> None:
    entry, now = report.entry, replica.world.now
    awaited = replica.loading.pop(entry.key, None)
    if not report.usable:
        if replica.shelf:
            replica.shelf.delete([entry])
        return
    if awaited:
        replica.pace.loaded(replica.footprint.entry(entry), now - replica.load_began)
        replica.load_began = replica.disk_heard = now
    if entry.key in replica.ram:
        return
    if awaited and not awaited.overtaken:
        replica.ram.add(entry, oldest=True)
        replica.from_disk.add(entry.key)
    else:
        # The runner may or may not hold it by now, and this settles which.
        replica.send(Drop(keys=(entry.key,)))


def hear(shelf: Shelf, replicas: list[Replica], news: Inventory | Stored | NotStored | Lost) -> None:
    match news:
        case Stored(entry=entry):
            shelf.tier.add(entry)
            shelf.refusing = False
            for replica in replicas:
                _answered(replica, entry.key)
        case NotStored(key=key):
            shelf.refusing = True
            for replica in replicas:
                _answered(replica, key)
        case Lost(keys=keys):
            for key in keys:
                shelf.tier.remove(key)
                for replica in replicas:
                    replica.loading.pop(key, None)
            for replica in replicas:
                _rewind(replica)
        case Inventory(entries=entries):
            shelf.stock(entries)
            for replica in replicas:
                _rewind(replica)
                for sequence in replica.sequences.values():
                    keeping.keep_up(replica, sequence)
                if not replica.ram and not replica.sequences:
                    replica.to_warm = deque(newest_chains(shelf.tier, entries, WARM_CONVERSATIONS))


def _answered(replica: Replica, key: str) -> None:
    if replica.saving.pop(key, None):
        replica.disk_heard = replica.world.now


def _rewind(replica: Replica) -> None:
    """Each cursor finds its first missing block again, so a chain is mended instead of going on past a hole."""
    for sequence in replica.sequences.values():
        sequence.saved = 0


def disk_gone(replica: Replica) -> None:
    """What was in transit is written again, first, once persistence is back."""
    replica.unsaved = replica.saving | replica.unsaved
    replica.saving.clear()
    replica.loading.clear()


def expire(replica: Replica) -> None:
    """Gives up on a disk that has stopped answering. The cost is a miss."""
    now = replica.world.now
    if replica.computing and now - replica.stepped_at > LONG_STEP_SECONDS:
        replica.disk_heard = now
    if not replica.shelf or now - replica.disk_heard <= PATIENCE_SECONDS:
        return
    if replica.saving or replica.loading:
        replica.shelf.give_up()
    for waiting in (replica.unsaved, replica.saving, replica.loading):
        waiting.clear()


def _read(replica: Replica, entry: Entry) -> bool:
    window = [each.entry for each in replica.loading.values()]
    if not replica.shelf or not _has_room(replica, window, entry, replica.load_size(entry)):
        return False
    if not replica.loading:
        replica.load_began = replica.world.now
        if not replica.saving:
            replica.disk_heard = replica.world.now
    replica.world.to_persistence(Read(setup=replica.shelf.setup, key=entry.key, runner=replica.index))
    replica.loading[entry.key] = Load(entry)
    return True


def _has_room(replica: Replica, window: Collection[Entry], entry: Entry, size: int) -> bool:
    travelling = sum(map(replica.footprint.entry, (entry, *window)))
    if window and (travelling > WINDOW_BYTES or len(window) >= WINDOW_ENTRIES):
        return False
    return replica.ledger.make_room(size, Urgency.POLITE)
