"""The link between the supervisor and each of its children."""

from lungfish.message import Message
from lungfish.messages.ends import ActorName, Role
from lungfish.messages.shard import Shard
from lungfish.settings import ModelSpec


class Wire(Message):
    """A new link to `peer`, whose socket comes on the side channel."""

    peer: ActorName


class Share(Message):
    """The most that a runner may hold until it has greeted the scheduler, on a device that has other runners."""

    size: int
    flag: str | None = None  # The one that divides the device's memory, if any does.


class Assign(Message):
    """Turns a spare into a runner."""

    name: ActorName
    model: ModelSpec
    node: str = ""  # Goes before its device's name, to tell a worker's devices from this machine's.
    shard: Shard | None = None
    restarted: bool = False  # The model has fitted before, so the runner waits for memory instead of failing.
    setups: tuple[str, ...] = ()  # The cache setups that are on disk, newest first.
    share: Share | None = None


class ActorStatus(Message):
    role: Role
    pid: int | None  # None between a death and the restart.
    restarts: int
    ready: bool
    failure: str | None = None  # Why it could not start, until it has.
    model: str | None = None
    worker: str | None = None  # Where `pid` is, if not on this machine.


class ActorList(Message):
    """Tells the front of every change among the actors."""

    actors: tuple[ActorStatus, ...]


class Running(Message):
    """A new scheduler's first notice: the models that have runners."""

    models: tuple[ModelSpec, ...]
    restarted: bool = False  # The server has been ready, so a shortage of memory is waited out.


class ModelFailed(Message):
    """Tells the scheduler that a model which it asked for cannot be run."""

    model: str
    message: str


class ModelResized(Message):
    """Tells the scheduler that a model was stopped, since its files are no longer those that it had room for."""

    model: str


class Drain(Message):
    """Finish the work in progress, then return."""


class Accept(Message):
    """Lets the front begin to read requests."""

    restarted: bool  # Some have been waiting, perhaps more than the queue holds.


class HandOver(Message):
    """Has the front finish its replies and give up its connections, for a restart."""


class Kept(Message):
    """A client's connection for the next front, whose socket comes on the side channel."""


class HandedOver(Message):
    """The front has no connection left."""


class Heartbeat(Message):
    worked: bool  # It did useful work since the last one.


class Wired(Message):
    """Answers `Wire`."""


class StandingBy(Message):
    """A spare's imports are done."""


class Ready(Message):
    """It can do its job."""


class Stalled(Message):
    """The working thread is long past its deadline."""


class Fatal(Message):
    """A restart would not help."""

    message: str
    temporary: bool = False  # A restart some time later might.


class StartModel(Message):
    model: ModelSpec
    share: int | None = None  # What the ledger holds for each of its runners, if other models have the rest.


class StopModel(Message):
    model: str


class ResetBackoff(Message):
    """A request caused this runner's deaths, so they do not count as a crash loop."""

    runner: int


Notice = Assign | ActorList | Running | ModelFailed | ModelResized | Accept | HandOver
ToChild = Wire | Drain | Notice
FromChild = (
    Heartbeat | Wired | StandingBy | Ready | Stalled | Fatal | StartModel | StopModel | ResetBackoff | Kept | HandedOver
)
