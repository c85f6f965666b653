"""The disk tier: every setup's files under one cap, shared with other servers."""

import errno
import heapq
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import structlog

from lungfish.cache import files
from lungfish.cache.folder import SetupFolder
from lungfish.cache.format import encode_header, read_entry
from lungfish.messages.bulk import Packed
from lungfish.messages.persistence import DiskUsage, Inventory, News, NotStored, Stored
from lungfish.sizes import format_size

log = structlog.get_logger()

_LOCK_PATIENCE = 5.0  # Longer than a frozen holder lives.
_FLOOR = 2 << 30  # Left free on the disk, or a tenth of a small one.


class Store:
    """One thread at a time may call it, but any number may `read`. No fault of the disk escapes the other methods."""

    def __init__(self, root: Path, cap: int, tell: Callable[[News], None]) -> None:
        self._root = root
        self._cap = cap
        self._tell = tell
        self._shelves: dict[str, SetupFolder] = {}
        self._reported: int | None = None
        self._trouble: int | None = None  # The error number of the last failure, until a write succeeds.

    @property
    def size(self) -> int:
        return sum(shelf.forest.size for shelf in self._shelves.values())

    def read(self, setup: str, key: str) -> Packed:
        """Raises DamagedError, NewerFormatError or OSError, which the caller hands to `reject`."""
        with files.open_to_read(files.path_of(self._root / setup, key)) as file:
            return read_entry(file, setup, key)

    def hold(self, setup: str, model: str) -> None:
        self.tidy()
        shelf = self._shelf(setup)
        shelf.model = model
        self._tell(Inventory(setup=setup, entries=shelf.forest.entries()))
        self._reported = None
        self.tidy()

    def write(self, packed: Packed) -> None:
        header = encode_header(packed)
        stored = False
        with self._absorbing(), self._changing():
            stored = self._write(packed, header)
        setup, entry = packed.setup, packed.entry
        self._tell(Stored(setup=setup, entry=entry) if stored else NotStored(setup=setup, key=entry.key))

    def _write(self, packed: Packed, header: bytes) -> bool:
        shelf, entry = self._shelf(packed.setup), packed.entry
        if entry.key in shelf.forest.records:
            shelf.touch([entry.key])
            return shelf.forest.entry(entry.key) is not None
        if not shelf.forest.fits(entry):
            return False
        size = len(header) + len(packed.payload)
        self._make_room(size, sum(record.size for record in shelf.forest.ancestors(entry)), (shelf.setup, entry.parent))
        shelf.claim()
        shelf.put(entry, header, packed.payload)
        self._trouble = None
        return True

    def touch(self, setup: str, keys: Sequence[str]) -> None:
        self._shelf(setup).touch(keys)

    def delete(self, setup: str, keys: Sequence[str]) -> None:
        with self._absorbing(), self._changing():
            self._shelf(setup).delete(keys)

    def reject(self, setup: str, key: str, error: Exception) -> None:
        if not isinstance(error, FileNotFoundError):
            self._shelf(setup).reject(key, error)
        self.tidy(closely=self._shelf(setup).forest.entry(key) is not None)

    def tidy(self, closely: bool = False) -> None:
        """Notices what others have done to the folder, and keeps it under the cap."""
        with self._absorbing(), self._changing(closely):
            self._evict(self.size - self._cap)
            for shelf in self._shelves.values():
                if shelf.model is None and not shelf.forest.records:
                    files.remove_if_empty(shelf.folder)

    def close(self) -> None:
        for shelf in self._shelves.values():
            shelf.close()

    def _shelf(self, setup: str) -> SetupFolder:
        if setup not in self._shelves:
            self._shelves[setup] = SetupFolder(self._root / setup, self._tell)
        return self._shelves[setup]

    def _look(self, closely: bool = False) -> None:
        present = {self._shelf(folder.name).setup for folder in files.setup_folders(self._root)}
        for shelf in list(self._shelves.values()):
            shelf.look(closely)
            if shelf.setup not in present and shelf.model is None:
                self._shelves.pop(shelf.setup).close()

    @contextmanager
    def _changing(self, closely: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                files.make_private(self._root)
                stack.enter_context(files.locked(self._root, 0 if self._trouble == errno.ETIMEDOUT else _LOCK_PATIENCE))
            finally:
                self._look(closely)  # What cannot be changed can still be read.
            if self._trouble == errno.ETIMEDOUT:
                self._trouble = None
            for shelf in self._shelves.values():
                shelf.sweep()
                if shelf.model is not None:
                    with suppress(OSError):  # A write reports it.
                        shelf.claim()
            yield

    @contextmanager
    def _absorbing(self) -> Iterator[None]:
        """A fault of the disk costs one line, however many writes it fails."""
        try:
            yield
        except OSError as error:
            if error.errno != self._trouble:
                log.warning("cannot save to the disk cache", folder=str(self._root), cause=error.strerror)
            self._trouble = error.errno
        if self.size != self._reported:
            self._reported = self.size
            self._tell(DiskUsage(bytes=self.size))

    def _make_room(self, size: int, chain: int, parent: tuple[str, str]) -> None:
        """`chain` is the bytes that the new entry depends on. Nothing is evicted for an entry that cannot fit."""
        if chain + size > self._cap:
            raise OSError(
                errno.EDQUOT,
                f"This conversation needs more than {format_size(self._cap)}. Raise --disk-cache to keep all of it.",
            )
        disk = shutil.disk_usage(self._root)
        floor = min(_FLOOR, disk.total // 10)
        needed = max(self.size + size - self._cap, floor + size - disk.free)
        if needed > self.size - chain:
            raise OSError(
                errno.ENOSPC,
                f"The disk has {format_size(disk.free)} free, and the cache leaves {format_size(floor)} to others.",
            )
        if not self._evict(needed, parent):
            raise OSError(errno.EACCES, "Old files cannot be deleted. Check the folder's permissions.")

    def _evict(self, needed: int, spared: tuple[str, str] | None = None) -> bool:
        """Takes leaves only: those of setups that no server holds, then the least recently used."""
        if needed <= 0:
            return True
        goal = self.size - needed
        held = {setup: files.is_held(shelf.folder) for setup, shelf in self._shelves.items()}

        def rank(shelf: SetupFolder, key: str) -> tuple[bool, int, str, str]:
            return held[shelf.setup], shelf.forest.records[key].used, shelf.setup, key

        leaves = [rank(shelf, key) for shelf in self._shelves.values() for key in shelf.forest.leaves]
        heapq.heapify(leaves)
        while leaves and self.size > goal:
            _, _, setup, key = heapq.heappop(leaves)
            shelf = self._shelves[setup]
            if (setup, key) == spared:
                continue
            if shelf.used_elsewhere(key):
                heapq.heappush(leaves, rank(shelf, key))
                continue
            entry = shelf.forest.entry(key)
            shelf.delete([key])
            if entry and entry.parent in shelf.forest.leaves:
                heapq.heappush(leaves, rank(shelf, entry.parent))
        return self.size <= goal
