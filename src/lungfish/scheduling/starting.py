"""Starts a waiting request on a runner, from as much cached state as can be had."""

from bisect import bisect_right
from dataclasses import dataclass
from enum import Enum, auto

from lungfish.cache.chain import Chain
from lungfish.cache.index import end_of, match
from lungfish.memory.capacity import MODEST_REPLY
from lungfish.memory.ledger import Urgency
from lungfish.messages.entry import BLOCK, Entry, whole_blocks
from lungfish.messages.runner import Keep, Start
from lungfish.scheduling import checkpoints, transfers
from lungfish.scheduling.replica import Replica
from lungfish.scheduling.request import Request
from lungfish.scheduling.sequence import Sequence

# A request waits this long for cached prompts to reach the disk before it evicts them unsaved.
SAVE_SECONDS = 2.0
_WORTH_WAITING_FOR = 64  # Tokens that another sequence is about to compute.


class Wait(Enum):
    SLOT = auto()
    MEMORY = auto()
    DISK = auto()
    PREFIX = auto()  # Another sequence is computing it.


@dataclass(frozen=True)
class Started:
    sequence: Sequence
    from_disk: int  # Of the tokens that it starts with.


def try_start(replica: Replica, request: Request, attempt: int) -> Started | Wait:
    if replica.shelf and replica.shelf.opening:
        return Wait.DISK
    entries = _best_match(replica, request.chain, with_disk=True)
    if _prefix_is_coming(replica, request, end_of(entries)):
        return Wait.PREFIX
    replica.pinned |= {entry.key for entry in entries}
    reserved = _reservation(replica, request)
    if not reserved:
        # Entries on their way in hold memory only until they arrive.
        return Wait.DISK if replica.loading else Wait.MEMORY

    if missing := [entry for entry in entries if entry.key not in replica.ram and not replica.holder(entry)]:
        at_hand = _best_match(replica, request.chain, with_disk=False)
        replica.pinned |= {entry.key for entry in at_hand}
        size = sum(map(replica.footprint.entry, missing))
        if replica.pace.prefers_loading(size, end_of(entries) - end_of(at_hand)):
            transfers.load(replica, missing)
            if replica.loading or replica.saving:
                return Wait.DISK
        entries = at_hand

    take = _make_room(replica, request, entries, _size(replica, reserved))
    if take is None:
        return Wait.DISK
    return _start(replica, request, attempt, reserved, entries, take)


def _size(replica: Replica, reserved: int) -> int:
    return replica.footprint.state(reserved) + replica.step_peak(joining=reserved) - replica.step_peak()


def _reservation(replica: Replica, request: Request) -> int | None:
    """The prompt and a modest reply, if that fits with the caches emptied. Alone, a request may make do with less."""
    modest = min(request.last_position, whole_blocks(request.known + MODEST_REPLY))
    room = replica.ledger.obtainable(Urgency.FORCED)
    if _size(replica, modest) <= room:
        return modest
    if replica.ledger.usage().live:
        return None
    lesser = range(request.known, modest)
    return max(lesser[: bisect_right(lesser, room, key=lambda tokens: _size(replica, tokens))], default=None)


def _best_match(replica: Replica, chain: Chain, with_disk: bool) -> list[Entry]:
    if not replica.caching:
        return []
    tiers = replica.tiers if with_disk else [replica.ram]
    live = max((min(each.computed, each.shared_with(chain)) for each in replica.sequences.values()), default=0)
    return match(chain, tiers, replica.anywhere, live // BLOCK)


def _prefix_is_coming(replica: Replica, request: Request, cached: int) -> bool:
    """Whether a running sequence will soon leave a longer prefix in the cache."""
    for other in replica.sequences.values() if replica.caching else ():
        shared = min(other.shared_with(request.chain), request.known - 1)
        if shared - cached < _WORTH_WAITING_FOR:
            continue
        if other.halting:
            return True
        coming = _last_stop(replica, other, shared)
        if other.active and coming > other.computed and coming - cached >= _WORTH_WAITING_FOR:
            return True
    return False


def _last_stop(replica: Replica, other: Sequence, shared: int) -> int:
    """The furthest point within `shared` where `other` will leave usable state. Asks it for one, if there is time."""
    boundary = shared - shared % BLOCK
    if not replica.anywhere and boundary > other.leased:
        other.marks.add(boundary)
    stops = [boundary if replica.anywhere else 0, *other.granted, *other.marks_within(other.leased, shared)]
    return max(position for position in stops if position <= shared)


def _make_room(replica: Replica, request: Request, entries: list[Entry], size: int) -> list[Entry] | None:
    """Gives the entries that must move into the sequence instead of being copied, or None to wait for the disk."""
    ledger = replica.ledger
    held = [entry for entry in entries if entry.key in replica.ram]
    if size <= ledger.free and ledger.usage().cache <= ledger.cache_limit:
        return []
    blocks = [entry for entry in held if entry.kind == "block"]
    if ledger.make_room(size - sum(map(replica.footprint.entry, blocks)), Urgency.POLITE):
        return blocks
    if _yields_to_saves(replica, request):
        return None
    # Out of the index first, so that eviction cannot take them.
    for entry in held:
        replica.ram.remove(entry.key)
    ledger.make_room(size, Urgency.FORCED)
    return held


def _yields_to_saves(replica: Replica, request: Request) -> bool:
    pending = any(key in replica.ram for key in (*replica.saving, *replica.unsaved))
    if not (pending and replica.shelf and replica.shelf.open):
        return False
    if request.yielding_since is None:
        request.yielding_since = replica.world.now
    return replica.world.now - request.yielding_since < SAVE_SECONDS


def _start(
    replica: Replica, request: Request, attempt: int, reserved: int, entries: list[Entry], take: list[Entry]
) -> Started:
    from_disk = sum(entry.end - entry.start for entry in entries if entry.key in replica.from_disk)
    taken = {entry.key for entry in take}
    lent = tuple(entry for entry in entries if entry.key not in replica.ram and entry.key not in taken)
    if lent and (holder := replica.holder(lent[-1])):
        replica.send(Keep(attempt=holder.attempt, entries=lent))
        taken.update(entry.key for entry in lent)
    for key in taken:
        replica.forget(key)
    replica.ram.touch(entries)
    if replica.shelf:
        replica.shelf.touch(entries)
    keys = tuple(entry.key for entry in entries)
    replica.send(
        Start(
            attempt=attempt,
            job=request.job,
            reply=request.reply,
            restore=keys,
            take=frozenset(taken),
            reserved=reserved,
        )
    )

    replica.from_disk.difference_update(keys)
    replica.pinned.difference_update(keys)
    marks = checkpoints.marks(request.job) if replica.caching else set()
    interval = replica.caching and not replica.anywhere
    sequence = replica.sequences[attempt] = Sequence(request, attempt, end_of(entries), reserved, marks, interval)
    if interval:
        # Where this prompt leaves a known one, the next is likely to leave too.
        marks.add(end_of(match(request.chain, replica.tiers, anywhere=True)))
    return Started(sequence, from_disk)
