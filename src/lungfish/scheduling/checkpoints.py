"""Where a sequence takes checkpoints, and which of a conversation's older ones are still worth keeping."""

from collections.abc import Iterable
from math import ceil

from lungfish.messages.entry import Entry
from lungfish.messages.job import Job
from lungfish.tokens import count

INTERVAL = 1024  # For state that cannot be cut back, this bounds what a crash costs.


def history_end(job: Job) -> int:
    """Where a retry of the same request can start."""
    last = count(job.prompt) - 1
    return min(job.history_end or last, last)


def superseded(checkpoints: Iterable[Entry], job: Job) -> list[Entry]:
    """Of the checkpoints on one chain, the last first, those that are no longer needed.

    These stay: the system prompt's; the last, for the next turn; the one before the reply, for a retry; the one
    before that, for an edited last message; and ever sparser older ones, for a history edited further back.
    """
    ordinary = [entry for entry in checkpoints if not entry.system and entry.end != job.system_end]
    if not ordinary:
        return []
    before_reply = [entry for entry in ordinary if entry.end <= history_end(job)]
    # The oldest in each band stays, so that it lives to reach the next band.
    bands = {_band(ordinary[0].end - entry.end): entry for entry in ordinary}
    kept = [ordinary[0], *before_reply[:2], *bands.values()]
    return [entry for entry in ordinary if entry not in kept]


def _band(distance: int) -> int:
    """Bands of distance end at 1, 4, 16, 64... intervals."""
    return ceil((distance // INTERVAL).bit_length() / 2)
