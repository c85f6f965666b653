"""The scheduler's picture of the disk tier."""

from lungfish.cache.index import Tier
from lungfish.messages.entry import Entry
from lungfish.messages.persistence import Delete, Hold, Inventory, Lost, NotStored, Read, Stored, Touch
from lungfish.scheduling.world import World

# A restarted persistence actor is back within this, and waiting for it beats reading a long prompt again.
INVENTORY_SECONDS = 5.0


class DiskTier:
    """What the disk holds for one setup. Empty, and not `open`, while persistence is away."""

    def __init__(self, world: World, setup: str, model: str) -> None:
        self.setup = setup
        self.tier = Tier()
        self.open = False
        self.refusing = False  # The last write was not stored.
        self._world = world
        self._model = model
        self._awaited_until = world.now + INVENTORY_SECONDS

    @property
    def opening(self) -> bool:
        return not self.open and self._world.now < self._awaited_until

    def ask_inventory(self) -> None:
        self._world.to_persistence(Hold(setup=self.setup, model=self._model))

    def hear(self, news: Inventory | Stored | NotStored | Lost) -> None:
        match news:
            case Inventory(entries=entries):
                self.tier, self.open = Tier(), True
                for entry in entries:
                    self.tier.add(entry)
            case Stored(entry=entry):
                self.tier.add(entry)
                self.refusing = False
            case NotStored():
                self.refusing = True
            case Lost(keys=keys):
                for key in keys:
                    self.tier.remove(key)

    def close(self) -> None:
        if self.open:
            self.tier, self.open, self._awaited_until = Tier(), False, self._world.now + INVENTORY_SECONDS

    def give_up(self) -> None:
        """Does without a disk that hangs. The inventory comes after the writes, so it says that the disk is back."""
        if self.open:
            self._world.log("the disk cache does not answer; going on without it", warning=True)
            self.tier, self.open, self._awaited_until = Tier(), False, self._world.now
            self.ask_inventory()

    def read(self, entry: Entry, runner: int) -> None:
        self._world.to_persistence(Read(setup=self.setup, key=entry.key, runner=runner))

    def touch(self, entries: list[Entry]) -> None:
        if keys := tuple(entry.key for entry in entries if entry.key in self.tier):
            self._world.to_persistence(Touch(setup=self.setup, keys=keys))

    def delete(self, entries: list[Entry]) -> None:
        for entry in entries:
            self.tier.remove(entry.key)
        if entries:
            self._world.to_persistence(Delete(setup=self.setup, keys=tuple(entry.key for entry in entries)))
