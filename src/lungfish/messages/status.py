"""The scheduler's part of `/status`. These field names are public."""

from typing import Literal

from lungfish.message import Message
from lungfish.settings import Task

Steps = Literal["fast", "batched", "one at a time"]


class ModelStatus(Message):
    name: str
    task: Task = "chat"
    state: Literal["loading", "ready", "stopped"]
    failure: str | None = None  # Why it could not be loaded.
    device: str | None = None
    compute_path: str | None = None
    steps: Steps | None = None
    context: int | None = None
    max_running_requests: int | None = None
    unloads_in: float | None = None  # Seconds, if it stays idle. None if it has no such limit.
    drafter: str | None = None  # Without one, drafts come from prompt lookup alone.
    drafted_tokens: int = 0  # Since the scheduler started.
    accepted_tokens: int = 0
    acceptance: float | None = None  # The share of drafted tokens that were right.


class RequestStatus(Message):
    id: str
    model: str
    state: Literal["queued", "prefill", "decode"]
    runner: int | None
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int
    reply_tokens: int


class MemoryStatus(Message):
    """The ledger in bytes, summed over devices."""

    ceiling: int
    weights: int
    live: int
    cache: int
    transient: int
    free: int


class TierStatus(Message):
    bytes: int
    limit: int | None
    entries: int
    hit_tokens: int
    hit_rate: float  # The share of all looked-up tokens that this tier gave.


class CacheStatus(Message):
    ram: TierStatus
    disk: TierStatus
    unsaved: int  # Entries that are on their way to disk, or wait for their conversation to be idle.
    written_bytes: int = 0  # To disk, since persistence started.


class Counters(Message):
    """Totals since the scheduler started."""

    prefill_tokens: int = 0
    generated_tokens: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    resumed_streams: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Status(Message):
    serving: bool
    shortage: str | None = None  # Why memory backs no request of the default model at the moment.
    running: int
    queued: int
    models: tuple[ModelStatus, ...]
    requests: tuple[RequestStatus, ...]
    memory: MemoryStatus
    cache: CacheStatus
    counters: Counters
