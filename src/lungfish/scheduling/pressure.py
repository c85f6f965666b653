"""Keeps a device inside its limit as sequences grow and other programs take memory: evict, then preempt."""

from lungfish.memory.ledger import Ledger, Urgency
from lungfish.scheduling.leases import grow, needs_growth
from lungfish.scheduling.replica import Replica


def relieve(ledger: Ledger, replicas: list[Replica]) -> bool:
    """Tells whether all is well. If not, nothing new should start, or the oldest sequences could starve."""
    running = [(replica, sequence) for replica in replicas for sequence in replica.sequences.values()]
    running.sort(key=lambda pair: pair[1].request.arrival)
    for replica in replicas:
        replica.chunk_room = 0  # Growth comes first. The plan that grants it also sizes the chunk anew.
    if ledger.free < 0:
        ledger.shed(-ledger.free, Urgency.FORCED)
    starved = next((each for replica, each in running if needs_growth(each) and not grow(replica, each)), None)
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
