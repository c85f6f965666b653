"""Keeps a device inside its limit as sequences grow and other programs take memory: evict, then preempt."""

from lungfish.memory.ledger import Ledger, Urgency
from lungfish.scheduling.leases import grow, needs_growth
from lungfish.scheduling.replica import Replica
from lungfish.scheduling.sequence import Sequence


def relieve(ledger: Ledger, replicas: list[Replica]) -> bool:
    """Tells whether all is well. If not, nothing new should start, or the oldest sequences could starve."""
    running = [(replica, sequence) for replica in replicas for sequence in replica.sequences.values()]
    running.sort(key=lambda pair: pair[1].request.arrival)
    starved = _grow(ledger, running)
    if (starved or ledger.free < 0) and any(replica.chunk_room for replica in replicas):
        # Growth comes before speed. The plan that grants it also sizes the chunk anew.
        for replica in replicas:
            replica.chunk_room = 0
        starved = _grow(ledger, running)
    if not starved and ledger.free >= 0:
        return True

    # Each of these frees memory by itself in a moment.
    passing = any(each.halting for _, each in running) or any(each.saving or each.loading for each in replicas)
    if running and not passing:
        replica, youngest = running[-1]
        # The youngest can wait for the others to end. Alone, it starts afresh or is told that it cannot fit.
        stuck = len(running) == 1 and youngest.computed >= youngest.reserved
        if ledger.free < 0 or youngest is not starved or stuck:
            replica.halt(youngest)
    return False


def _grow(ledger: Ledger, running: list[tuple[Replica, Sequence]]) -> Sequence | None:
    """Gives the first sequence that needs to grow and cannot."""
    ledger.shed(-ledger.free, Urgency.FORCED)
    return next((each for replica, each in running if needs_growth(each) and not grow(replica, each)), None)
