"""The link between the scheduler and a runner.

The scheduler decides and the runner obeys, in order, between two steps. A sequence is named by the number of its
attempt, which no other attempt shares, so news of an abandoned attempt is easy to drop.
"""

from typing import Literal

from lungfish.message import Message
from lungfish.messages.ends import End
from lungfish.messages.entry import Entry
from lungfish.messages.footprint import Footprint
from lungfish.messages.job import Job, Logprobs, Shared
from lungfish.messages.shard import Shard
from lungfish.messages.status import Steps

# For a "miss", an image's state could not be restored and the job has no file of it. The "tower" cannot be loaded.
Cause = Literal["memory", "exception", "miss", "tower"]


class Start(Message):
    """Builds a sequence's state from a chain of entries in the RAM tier. It computes nothing until it has a lease."""

    attempt: int
    job: Job
    reply: bytes  # Tokens that the client already has.
    restore: tuple[str, ...]  # Blocks in order, then perhaps a checkpoint. They end before the last known token.
    take: frozenset[str]  # Those of them that leave the RAM tier as they are read, so that no state is held twice.
    reserved: int = 0  # As in `Lease`, so that restored state is copied once, into buffers of their final size.


class Lease(Message):
    attempt: int
    until: int  # `computed` may grow to this.
    reserved: int = 0  # The ledger holds the state of this many tokens, so buffers may be sized for it at once.
    chunk: int  # The most tokens in one step.
    snapshots: tuple[int, ...] = ()  # Where `computed` reaches one of these, copy the state that cannot be cut back.


class Plan(Message):
    """Replaces the last plan. A step decodes every sequence that can, and prefills the first that needs to."""

    leases: tuple[Lease, ...]
    slack: int = 0  # Free bytes that the runner may spend on speed, by running layers ahead and pooling buffers.


class Halt(Message):
    """Asks for `Halted`, unless the sequence has halted already."""

    attempt: int


class Keep(Message):
    """Copies entries from a sequence to the RAM tier. A checkpoint uses up the snapshot at its end."""

    attempt: int
    entries: tuple[Entry, ...]


class Forget(Message):
    """Frees a snapshot that no checkpoint will use."""

    attempt: int
    position: int


class Release(Message):
    """Frees a halted sequence, moving entries to the RAM tier layer by layer. A checkpoint may end at `computed`."""

    attempt: int
    keep: tuple[Entry, ...]


class Drop(Message):
    """Frees entries of the RAM tier, and returns MLX's pool of free buffers to the system."""

    keys: tuple[str, ...]


class DropShared(Message):
    """Frees what jobs share. It is made again for the next one that needs it."""

    names: frozenset[Shared]


class Save(Message):
    """Sends an entry to persistence, from the RAM tier or else from the sequence."""

    entry: Entry
    attempt: int | None = None


class Sync(Message):
    """Asks for `Freed`."""


class Parked(Message):
    """A sequence that an earlier scheduler started. It is halted, and waits for `Release`."""

    attempt: int
    tokens: bytes  # The computed ones, as the cache's keys hash them.


class Reading(Message):
    """Memory as the system sees it, twice a second."""

    resident: int  # What this runner holds on its device.
    spare: int  # What the device can still give. Negative when other programs have eaten into the floor.
    assured: int = 0  # Room beside the weights of all runners on the device together, however little is spare.
    unplanned: int = 0  # What it holds beyond its arrays and what its footprint allows for, such as a leak.


class Hello(Message):
    """Opens every link, once the model is loaded and measured."""

    model: str
    stamp: str | None = None  # Of the files that it loaded.
    setup: str  # Names all that cached state depends on. Safe as a folder name.
    device: str  # The same for all runners that share memory.
    compute_path: str
    steps: Steps
    drafter: str | None = None  # The name of the head or the model that it drafts with.
    reuse: Literal["anywhere", "checkpoints", "never"]  # Where state can be taken up again.
    context_limit: int
    positions: int | None = None  # The same, if the model cannot run at all past it.
    ceiling: int  # The fixed limit, whatever other programs hold.
    reading: Reading
    footprint: Footprint
    shard: Shard | None = None
    held: tuple[Entry, ...] = ()
    shared: frozenset[Shared] = frozenset()  # What jobs have needed since it was last dropped.
    parked: tuple[Parked, ...] = ()


class Advance(Message):
    """`computed` counts only tokens that the scheduler knows of, with these."""

    attempt: int
    computed: int
    position: int = 0  # Of the first of `tokens`, counted from the start of the reply.
    tokens: bytes = b""
    logprobs: tuple[Logprobs, ...] = ()
    prompt_logprobs: tuple[Logprobs, ...] = ()  # Of a chunk: for the token after each one that it computed.
    drafted: int = 0  # Tokens that were checked on the way to these.
    accepted: int = 0  # Of those, the ones that were right.
    results: bytes = b""  # They complete a pooling job.


class Chunk(Message):
    """What one step of prefill cost."""

    tokens: int
    context: int  # `computed` after it.
    seconds: float
    peak: int  # Bytes above the weights and all state.
    prompts: int = 1  # How many shared it. `context` is that of the longest.


class Stepped(Message):
    advances: tuple[Advance, ...]
    chunk: Chunk | None = None


class Halted(Message):
    """The sequence's reply is complete, or `Halt` stopped it. Its state covers exactly `computed` tokens."""

    attempt: int
    computed: int


class Faulted(Message):
    """These sequences are gone, with their state. A device error is not reported: it ends the process."""

    attempts: tuple[int, ...]
    cause: Cause
    message: str


class Loaded(Message):
    """An entry from persistence is in the RAM tier, or was of no use."""

    entry: Entry
    usable: bool


class Missed(Message):
    """These entries of `Keep`, `Release` or `Save` could not be made or sent."""

    keys: tuple[str, ...]


class Freed(Message):
    """Answers `Sync`: the memory that earlier commands gave up is free."""


Command = Start | Plan | Halt | Keep | Forget | Release | Drop | DropShared | Save | Sync
Report = Hello | Stepped | Halted | Faulted | Loaded | Missed | Freed | Reading

TO_RUNNER = End[Command, Report](peer="runner", receives=Report)
TO_SCHEDULER = End[Report, Command](peer="scheduler", receives=Command)
