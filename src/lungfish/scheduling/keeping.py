"""How computed state becomes entries of the RAM tier, and is lined up for the disk."""

from lungfish.cache.chain import Chain
from lungfish.messages.entry import BLOCK, Entry
from lungfish.messages.runner import Forget, Keep, Release
from lungfish.scheduling.checkpoints import superseded
from lungfish.scheduling.replica import Replica
from lungfish.scheduling.sequence import Sequence


def keep_up(replica: Replica, sequence: Sequence) -> None:
    """Follows a sequence that has passed a block boundary or a checkpoint."""
    _line_up_blocks(replica, sequence)
    for position in sorted(position for position in sequence.granted if position <= sequence.computed):
        del sequence.granted[position]
        entry = sequence.chain.checkpoint(position)
        if entry.key not in replica.ram:
            replica.send(Keep(attempt=sequence.attempt, entries=(entry,)))
        elif not replica.anywhere:
            replica.send(Forget(attempt=sequence.attempt, position=position))
        replica.ram.add(entry)
        _line_up(replica, [entry])
        _prune(replica, sequence)


def release(replica: Replica, sequence: Sequence) -> None:
    """Hands a halted sequence's state to the cache."""
    keep_up(replica, sequence)
    del replica.sequences[sequence.attempt]
    hand_over(replica, sequence.attempt, sequence.chain, sequence.computed)
    _prune(replica, sequence)


def hand_over(replica: Replica, attempt: int, chain: Chain, computed: int) -> None:
    entries = chain.blocks[: computed // BLOCK] if replica.caching else []
    if replica.caching and computed and (computed % BLOCK or not replica.anywhere):
        entries.append(chain.checkpoint(computed))
    new = [entry for entry in entries if entry.key not in replica.ram]
    replica.send(Release(attempt=attempt, keep=tuple(new)))
    for entry in new:
        replica.ram.add(entry)
    # From the root outwards, so that eviction takes nothing that a later entry needs.
    checkpoints = (entry for tier in replica.tiers for entry in tier.checkpoints(chain, computed))
    path = {entry.key: entry for entry in (*entries, *checkpoints)}
    used = sorted(path.values(), key=lambda entry: (entry.end, entry.kind == "checkpoint"))
    replica.ram.touch(used)
    if replica.shelf:
        replica.shelf.touch(used)
    _line_up(replica, used)


def _line_up_blocks(replica: Replica, sequence: Sequence) -> None:
    if replica.shelf:
        blocks = sequence.blocks
        while sequence.saved < len(blocks) and blocks[sequence.saved].key in replica.shelf.tier:
            sequence.saved += 1
        _line_up(replica, blocks[sequence.saved :])


def _line_up(replica: Replica, entries: list[Entry]) -> None:
    if not replica.shelf:
        return
    if not (replica.unsaved or replica.saving or replica.loading):
        replica.disk_heard = replica.world.now
    for entry in entries:
        if entry.key not in replica.shelf.tier and entry.key not in replica.saving:
            replica.unsaved.setdefault(entry.key, entry)


def _prune(replica: Replica, sequence: Sequence) -> None:
    """Each tier is judged by what it holds, so the disk loses no checkpoint before it has the next."""
    chain, job = sequence.chain, sequence.request.job
    stale = superseded(replica.ram.checkpoints(chain, sequence.computed), job)
    replica.drop([entry for entry in stale if entry.key not in replica.pinned])
    if replica.shelf:
        stale = superseded(replica.shelf.tier.checkpoints(chain, sequence.computed), job)
        replica.shelf.delete(
            [entry for entry in stale if entry.key not in replica.pinned and entry.key not in replica.loading]
        )
