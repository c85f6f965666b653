"""Keeps a device inside its limit as sequences grow and other programs take memory: evict, then preempt."""

from lungfish.memory.ledger import Ledger, Urgency
from lungfish.scheduling.replica import Replica
from lungfish.scheduling.sequence import Sequence


def relieve(ledger: Ledger, replicas: list[Replica]) -> bool:
    """Tells whether all is well. If not, nothing new should start, or the oldest sequences could starve."""
    running = [(replica, sequence) for replica in replicas for sequence in replica.sequences.values()]
    running.sort(key=lambda pair: pair[1].request.arrival)
    starved = _grow(ledger, running)
    # Growth comes before speed. The next plan sizes each chunk anew.
    if (starved or ledger.free < 0) and sum(replica.give_up_chunk() for replica in replicas):
        starved = _grow(ledger, running)
    if (starved or ledger.free < 0) and sum(replica.drop_shared() for replica in replicas):
        starved = _grow(ledger, running)
    if not starved and ledger.free >= 0:
        return True

    # Each of these frees memory by itself in a moment.
    freeing = any(each.halting for _, each in running) or any(each.cache.in_transit for each in replicas)
    if running and not freeing:
        replica, youngest = running[-1]
        # The youngest can wait for the others to end. Alone, it starts afresh or is told that it cannot fit.
        stuck = len(running) == 1 and youngest.computed >= youngest.reserved
        if ledger.free < 0 or youngest is not starved or stuck:
            replica.halt(youngest)
    return False


def _grow(ledger: Ledger, running: list[tuple[Replica, Sequence]]) -> Sequence | None:
    """Gives the first sequence that needs to grow and cannot."""
    ledger.shed(-ledger.free, Urgency.FORCED)
    return next((each for replica, each in running if each.needs_growth and not replica.grow(each)), None)
