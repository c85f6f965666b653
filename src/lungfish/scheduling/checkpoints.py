"""Where a sequence takes checkpoints, and which of them are worth writing, and worth keeping."""

from collections.abc import Iterable
from math import ceil

from lungfish.messages.entry import Entry
from lungfish.messages.job import Job
from lungfish.tokens import count

INTERVAL = 1024  # For state that cannot be cut back, there is a checkpoint at each multiple of this.
_BYTES_PER_SECOND = 25e6  # What it is worth writing to save a second of prefill after a crash.


def history_end(job: Job) -> int:
    """Where a retry of the same request can start."""
    last = count(job.prompt) - 1
    return min(job.history_end or last, last)


def worth_writing(entry: Entry, size: int, on_disk: int, prefill_rate: float) -> bool:
    """Whether it saves enough work to be written at once, when the disk has its chain's first `on_disk` tokens."""
    pays = entry.end - on_disk >= prefill_rate * size / _BYTES_PER_SECOND
    return pays and entry.end // INTERVAL > on_disk // INTERVAL


def last_turn(checkpoints: list[Entry], history: int) -> list[Entry]:
    """Of a chain's checkpoints, the last first, those that a next turn starts from: before the reply, and after it."""
    # One that other conversations share would have their turns taken for this one's next.
    before_reply = [entry for entry in checkpoints if entry.end <= history and not entry.system][:1]
    return before_reply + [entry for entry in checkpoints[:1] if entry not in before_reply]


def superseded(checkpoints: Iterable[Entry], job: Job) -> list[Entry]:
    """Of the checkpoints on one chain, the last first, those that are no longer needed.

    These stay: the system prompt's; the last image's; the last, for the next turn; the one before the reply, for a
    retry; the one before that, for an edited last message; and ever sparser ones, for a history edited further back.
    """
    ordinary = [
        entry for entry in checkpoints if not entry.system and entry.end not in (job.system_end, job.images_end)
    ]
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
