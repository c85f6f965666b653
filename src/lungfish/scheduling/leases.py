"""A runner's next plan: how far each sequence may go, in what chunks, with the memory for it reserved."""

from lungfish.memory.chunks import MIN_CHUNK
from lungfish.memory.ledger import Urgency
from lungfish.messages.entry import BLOCK, Entry, whole_blocks
from lungfish.messages.runner import Lease, Plan
from lungfish.scheduling.replica import Replica
from lungfish.scheduling.sequence import Sequence

RENEW_WITHIN = 64  # Tokens. A lease is renewed this long before it runs out, so decoding never waits.
CHUNKS_AHEAD = 2


def needs_growth(sequence: Sequence) -> bool:
    return (
        sequence.active
        and sequence.reserved < sequence.request.last_position
        and sequence.reserved - sequence.computed < RENEW_WITHIN
    )


def grow(replica: Replica, sequence: Sequence) -> bool:
    """Reserves one more block, at the cost of any cached entry."""
    before, held = sequence.reserved, replica.usage().total
    sequence.reserved = after = min(sequence.request.last_position, whole_blocks(before + 1))
    size = replica.usage().total - held
    sequence.reserved = before
    if not replica.ledger.make_room(size, Urgency.FORCED):
        return False
    sequence.reserved = after
    return True


def renew(replica: Replica) -> None:
    """Sends a plan, if the last one no longer stands."""
    replica.chunk_room = 0  # Checkpoints come first. Other runners keep theirs, since they may be using it.
    active = sorted((each for each in replica.sequences.values() if each.active), key=lambda each: each.request.arrival)
    prefilling = [each for each in active if each.prefilling]
    decoding = [each for each in active if not each.prefilling]
    if not replica.oldest_first:
        # Every other chunk goes to the shortest prompt, which so need not wait for a long one.
        prefilling.sort(key=lambda each: each.request.known - each.computed)

    wanted = min(
        [replica.pace.chunk(beside_streams=bool(decoding)), *(each.request.chunk_limit for each in prefilling)]
    )
    for sequence in active:
        _grant_checkpoints(replica, sequence, _horizon(sequence, wanted))
    chunk = _fit_chunk(replica, prefilling, wanted)

    leases = tuple(_lease(replica, sequence, chunk) for sequence in (*prefilling, *decoding))
    slack = max(0, replica.ledger.free) // (2 * len(replica.ledger.accounts))
    if leases != replica.plan.leases or slack < replica.plan.slack // 2:
        replica.plan = Plan(number=replica.plan.number + 1, leases=leases, slack=slack)
        replica.send(replica.plan)


def _horizon(sequence: Sequence, chunk: int) -> int:
    ahead = sequence.computed + CHUNKS_AHEAD * chunk
    return ahead if ahead < sequence.request.known else sequence.reserved


def _grant_checkpoints(replica: Replica, sequence: Sequence, horizon: int) -> None:
    """A checkpoint is a luxury: where there is no room for one, the sequence goes on without."""
    for position in sequence.marks_within(sequence.leased, horizon):
        shape = Entry(kind="checkpoint", key="", parent="", start=position - position % BLOCK, end=position)
        size = replica.footprint.entry(shape)
        if position not in sequence.granted and replica.ledger.make_room(size, Urgency.POLITE):
            sequence.granted[position] = size


def _fit_chunk(replica: Replica, prefilling: list[Sequence], chunk: int) -> int:
    """Evicts before it shrinks. The smallest chunk always fits, since a sequence starts with the room for it."""
    waiting = sum(each.request.known - each.computed for each in prefilling)
    while prefilling and chunk > MIN_CHUNK:
        context = max(min(_horizon(each, chunk), each.request.known) for each in prefilling)
        room = replica.step_peak(min(chunk, waiting), context) - replica.step_peak()
        if replica.ledger.make_room(room, Urgency.POLITE):
            replica.chunk_room = room
            # A last, short chunk is no licence for a long draft afterwards.
            return min(chunk, max(waiting, MIN_CHUNK))
        chunk //= 2
    return MIN_CHUNK


def _lease(replica: Replica, sequence: Sequence, chunk: int) -> Lease:
    until = _horizon(sequence, chunk)
    sequence.leased = max(sequence.leased, until)
    snapshots = () if replica.anywhere else tuple(sorted(sequence.granted))
    return Lease(attempt=sequence.attempt, until=until, reserved=sequence.reserved, chunk=chunk, snapshots=snapshots)
