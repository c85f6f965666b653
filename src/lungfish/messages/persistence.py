"""The link between the scheduler and persistence. State itself travels on the bulk link."""

from lungfish.message import Message
from lungfish.messages.ends import End
from lungfish.messages.entry import Entry


class Hold(Message):
    """This server uses a setup. Asks for its `Inventory`."""

    setup: str
    model: str


class Read(Message):
    """Sends an entry to a runner, which reports `Loaded`. If that cannot be done, the answer is `Lost`."""

    setup: str
    key: str
    runner: int


class Touch(Message):
    """These entries were just used, so they are the last to be evicted."""

    setup: str
    keys: tuple[str, ...]


class Delete(Message):
    setup: str
    keys: tuple[str, ...]


class Inventory(Message):
    setup: str
    entries: tuple[Entry, ...]  # Least recently used first.


class Stored(Message):
    """Answers a runner's write, or tells of one by another server that shares the home folder."""

    setup: str
    entry: Entry


class NotStored(Message):
    """Answers a runner's write: there is no room, or the disk refuses."""

    setup: str
    key: str


class Lost(Message):
    """These entries were evicted, deleted or damaged."""

    setup: str
    keys: tuple[str, ...]


class DiskUsage(Message):
    bytes: int = 0  # All setups together.
    written: int = 0  # In bytes, since persistence started.


Order = Hold | Read | Touch | Delete
News = Inventory | Stored | NotStored | Lost | DiskUsage

TO_PERSISTENCE = End[Order, News](peer="persistence", receives=News)
TO_SCHEDULER = End[News, Order](peer="scheduler", receives=Order)
