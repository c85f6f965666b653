"""The disk tier: every setup's files under one cap, shared with other servers."""

import errno
import heapq
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import structlog

from lungfish import macos
from lungfish.cache import files
from lungfish.cache.folder import SetupFolder
from lungfish.cache.format import encode_header, read_entry
from lungfish.messages.bulk import Packed
from lungfish.messages.persistence import DiskUsage, News, NotStored, Stored
from lungfish.sizes import format_size

log = structlog.get_logger()

_LOCK_TIMEOUT = 5.0  # The supervisor kills a frozen holder sooner than this.
_MIN_FREE = 2 << 30  # Left free on the disk, or a tenth of a small one.


class Store:
    """One thread at a time may call it, but any number may `read`. No fault of the disk escapes the other methods."""

    def __init__(self, root: Path, cap: int, tell: Callable[[News], None]) -> None:
        self._root = root
        self._cap = cap
        self._tell = tell
        self._folders: dict[str, SetupFolder] = {}
        self._written = 0
        self._reported: DiskUsage | None = None
        self._last_errno: int | None = None  # The error number of the last failure, until a write succeeds.

    @property
    def size(self) -> int:
        return sum(folder.forest.size for folder in self._folders.values())

    def read(self, setup: str, key: str) -> Packed:
        """Raises DamagedError, NewerFormatError or OSError, which the caller hands to `reject`."""
        with files.open_to_read(files.path_of(self._root / setup, key)) as file:
            return read_entry(file, setup, key)

    def hold(self, setup: str, model: str) -> None:
        self.tidy()
        self._folder(setup).use(model)
        self._reported = None
        self.tidy()

    def write(self, packed: Packed) -> None:
        header = encode_header(packed)
        stored = False
        with self._catching_faults(), self._locked():
            stored = self._write(packed, header)
        setup, entry = packed.setup, packed.entry
        self._tell(Stored(setup=setup, entry=entry) if stored else NotStored(setup=setup, key=entry.key))

    def _write(self, packed: Packed, header: bytes) -> bool:
        folder, entry = self._folder(packed.setup), packed.entry
        if entry.key in folder.forest.files:
            folder.touch([entry.key])
            return folder.forest.entry(entry.key) is not None
        if not folder.forest.fits(entry):
            return False
        size = len(header) + len(packed.payload)
        chain = sum(file.size for file in folder.forest.ancestors(entry))
        self._make_room(size, chain, parent=(folder.setup, entry.parent))
        folder.claim()
        folder.put(entry, header, packed.payload)
        self._written += size
        self._last_errno = None
        return True

    def touch(self, setup: str, keys: Sequence[str]) -> None:
        self._folder(setup).touch(keys)

    def delete(self, setup: str, keys: Sequence[str]) -> None:
        with self._catching_faults(), self._locked():
            self._folder(setup).delete(keys)

    def reject(self, setup: str, key: str, error: Exception) -> None:
        folder = self._folder(setup)
        if not isinstance(error, FileNotFoundError):
            folder.reject(key, error)
        self.tidy(closely=folder.forest.entry(key) is not None)

    def tidy(self, closely: bool = False) -> None:
        """Notices what others have done to the folder, and keeps it under the cap."""
        with self._catching_faults(), self._locked(closely):
            self._evict(self.size - self._cap)
            for folder in self._folders.values():
                if not folder.in_use and not folder.forest.files:
                    files.remove_if_empty(folder.path)

    def close(self) -> None:
        for folder in self._folders.values():
            folder.close()

    def _folder(self, setup: str) -> SetupFolder:
        if setup not in self._folders:
            self._folders[setup] = SetupFolder(self._root / setup, self._tell)
        return self._folders[setup]

    def _refresh(self, closely: bool = False) -> None:
        present = {self._folder(path.name).setup for path in files.setup_folders(self._root)}
        for folder in list(self._folders.values()):
            folder.refresh(closely)
            if folder.setup not in present and not folder.in_use:
                self._folders.pop(folder.setup).close()

    @contextmanager
    def _locked(self, closely: bool = False) -> Iterator[None]:
        """Takes the root's lock and refreshes every folder. After one timeout, it does not wait for the lock."""
        timeout = 0 if self._last_errno == errno.ETIMEDOUT else _LOCK_TIMEOUT
        with ExitStack() as stack:
            try:
                files.make_private(self._root)
                if macos.is_mac():
                    macos.exclude_from_backups(self._root)
                stack.enter_context(files.locked(self._root, timeout))
            finally:
                self._refresh(closely)  # What cannot be changed can still be read.
            if self._last_errno == errno.ETIMEDOUT:
                self._last_errno = None
            for folder in self._folders.values():
                folder.sweep()
                if folder.in_use:
                    with suppress(OSError):  # A write reports it.
                        folder.claim()
            yield

    @contextmanager
    def _catching_faults(self) -> Iterator[None]:
        """Logs a fault of the disk once, however many writes it fails, and reports a change of size."""
        try:
            yield
        except OSError as error:
            if error.errno != self._last_errno:
                log.warning("cannot save to the disk cache", folder=str(self._root), cause=error.strerror)
            self._last_errno = error.errno
        if (usage := DiskUsage(bytes=self.size, written=self._written)) != self._reported:
            self._reported = usage
            self._tell(usage)

    def _make_room(self, size: int, chain: int, parent: tuple[str, str]) -> None:
        """`chain` is the bytes that the new entry depends on. Nothing is evicted for an entry that cannot fit."""
        if chain + size > self._cap:
            raise OSError(
                errno.EDQUOT,
                f"This conversation needs more than {format_size(self._cap)}. Raise --disk-cache to keep all of it.",
            )
        disk = shutil.disk_usage(self._root)
        floor = min(_MIN_FREE, disk.total // 10)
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
        held = {setup: files.is_held(folder.path) for setup, folder in self._folders.items()}

        def rank(folder: SetupFolder, key: str) -> tuple[bool, int, str, str]:
            return held[folder.setup], folder.forest.files[key].used, folder.setup, key

        leaves = [rank(folder, key) for folder in self._folders.values() for key in folder.forest.leaves]
        heapq.heapify(leaves)
        while leaves and self.size > goal:
            _, _, setup, key = heapq.heappop(leaves)
            folder = self._folders[setup]
            if (setup, key) == spared:
                continue
            if folder.used_elsewhere(key):
                heapq.heappush(leaves, rank(folder, key))
                continue
            entry = folder.forest.entry(key)
            folder.delete([key])
            if entry and entry.parent in folder.forest.leaves:
                heapq.heappush(leaves, rank(folder, entry.parent))
        return self.size <= goal
