"""Entries on their way between a runner and the disk. Their copies are memory in use, so few travel at once."""

from collections import deque
from collections.abc import Iterable

from lungfish.cache.entry import ROOT, Entry
from lungfish.cache.index import newest_chains
from lungfish.memory.ledger import Urgency
from lungfish.messages.persistence import Inventory, Lost, NotStored, Read, Stored
from lungfish.messages.runner import Loaded, Save
from lungfish.scheduling import keeping
from lungfish.scheduling.disk import Shelf
from lungfish.scheduling.replica import Replica, Transfer

# In each direction. One entry may travel whatever its size.
WINDOW_BYTES = 128 << 20
WINDOW_ENTRIES = 16
# After this long with no word from the disk, nothing waits for it.
PATIENCE_SECONDS = 20.0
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
            if not _has_room(replica, replica.saving, entry, replica.footprint.in_flight(entry)):
                return
            replica.send(Save(entry=entry, attempt=holder.attempt if holder and entry.key not in replica.ram else None))
            replica.saving[entry.key] = Transfer(entry, replica.world.now)
        del replica.unsaved[entry.key]


def saved(replica: Replica, key: str) -> None:
    """A write has been answered, one way or the other."""
    if replica.saving.pop(key, None):
        replica.disk_heard = replica.world.now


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
            wanted = usage.cache + usage.transient + _load_size(replica, entry)
            if wanted > min(ledger.cache_limit, (ledger.free + usage.cache + usage.transient) // 2):
                if not replica.loading:
                    replica.to_warm.clear()
                return
            if not _read(replica, entry):
                return
        replica.to_warm.popleft()


def loaded(replica: Replica, report: Loaded) -> None:
    entry, now = report.entry, replica.world.now
    transfer = replica.loading.pop(entry.key, None)
    if not report.usable:
        if replica.shelf:
            replica.shelf.delete([entry])
        return
    if transfer:
        # Reads overlap, so each is timed from the one before it.
        replica.pace.loaded(replica.footprint.entry(entry), now - transfer.since)
        replica.loading = {key: Transfer(each.entry, now) for key, each in replica.loading.items()}
    if entry.key not in replica.ram:
        replica.ram.add(entry, oldest=True)
        replica.from_disk.add(entry.key)


def hear(shelf: Shelf, replicas: list[Replica], news: Inventory | Stored | NotStored | Lost) -> None:
    match news:
        case Inventory(entries=entries):
            shelf.stock(entries)
        case Stored(entry=entry):
            shelf.tier.add(entry)
        case Lost(keys=keys):
            for key in keys:
                shelf.tier.remove(key)
    for replica in replicas:
        match news:
            case Stored(entry=Entry(key=key)) | NotStored(key=key):
                saved(replica, key)
            case Lost(keys=keys):
                replica.loading = {key: each for key, each in replica.loading.items() if key not in keys}
                _rewind(replica)
            case Inventory(entries=entries):
                _rewind(replica)
                for sequence in replica.sequences.values():
                    keeping.keep_up(replica, sequence)
                if not replica.ram and not replica.sequences:
                    replica.to_warm = deque(newest_chains(shelf.tier, entries, WARM_CONVERSATIONS))


def _rewind(replica: Replica) -> None:
    """Each cursor finds its first missing block again, so a chain is mended instead of going on past a hole."""
    for sequence in replica.sequences.values():
        sequence.saved = 0


def disk_gone(replica: Replica) -> None:
    """What was in transit is written again, first, once persistence is back."""
    replica.unsaved = {key: transfer.entry for key, transfer in replica.saving.items()} | replica.unsaved
    replica.saving.clear()
    replica.loading.clear()


def expire(replica: Replica) -> None:
    """Gives up on a disk that has stopped answering. The cost is a miss."""
    now = replica.world.now
    if (replica.unsaved or replica.saving) and now - replica.disk_heard > PATIENCE_SECONDS:
        replica.unsaved.clear()
        replica.saving.clear()
    for key in [key for key, transfer in replica.loading.items() if now - transfer.since > PATIENCE_SECONDS]:
        del replica.loading[key]
        if replica.shelf:
            replica.shelf.tier.remove(key)


def _load_size(replica: Replica, entry: Entry) -> int:
    return replica.footprint.entry(entry) + replica.footprint.in_flight(entry)


def _read(replica: Replica, entry: Entry) -> bool:
    if not replica.shelf or not _has_room(replica, replica.loading, entry, _load_size(replica, entry)):
        return False
    replica.world.to_persistence(Read(setup=replica.shelf.setup, key=entry.key, runner=replica.index))
    replica.loading[entry.key] = Transfer(entry, replica.world.now)
    return True


def _has_room(replica: Replica, window: dict[str, Transfer], entry: Entry, size: int) -> bool:
    travelling = sum(replica.footprint.entry(each) for each in (entry, *(other.entry for other in window.values())))
    if window and (travelling > WINDOW_BYTES or len(window) >= WINDOW_ENTRIES):
        return False
    return replica.ledger.make_room(size, Urgency.POLITE)
