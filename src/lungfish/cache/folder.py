"""One setup's folder, and what this process knows of it. The files are the truth."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import structlog

from lungfish.cache import files
from lungfish.cache.forest import CacheFile, Forest
from lungfish.cache.format import DamagedError, NewerFormatError, read_header
from lungfish.messages.entry import Entry
from lungfish.messages.persistence import Inventory, Lost, News, Stored

log = structlog.get_logger()


class SetupFolder:
    """`refresh` only reads. Whoever calls a method that changes the folder holds the root's lock."""

    def __init__(self, path: Path, tell: Callable[[News], None]) -> None:
        self.path = path
        self.setup = path.name
        self.forest = Forest()
        self._model: str | None = None
        self._tell = tell
        self._hold: int | None = None
        self._last_stamp: tuple[int, int] | None = None
        self._garbage: list[str] = []  # Files found to be of no use, which `sweep` deletes.
        self._swept = False
        self._warned_of_newer = False

    @property
    def in_use(self) -> bool:
        """By this server."""
        return self._model is not None

    def use(self, model: str) -> None:
        """Tells of all its entries now, and from then on of each change."""
        self._model = model
        self._tell(Inventory(setup=self.setup, entries=self.forest.entries()))

    def refresh(self, closely: bool = False) -> None:
        """Finds what other processes have changed. An unchanged folder costs one `stat`; `closely` checks each size."""
        stamp = self._read_stamp()
        if stamp == self._last_stamp and not closely:
            return
        self._last_stamp, self._swept = stamp, False
        before = {key for key, file in self.forest.files.items() if file.entry}
        present = files.keys_in(self.path)
        known = {key for key in present & self.forest.files.keys() if not (closely and self._resized(key))}
        for key in self.forest.files.keys() - known:
            self.forest.remove(key)
        for key in present - known:
            self._read_header(key)
        self._discard(self.forest.unreachable())
        after = {key: file.entry for key, file in self.forest.files.items() if file.entry}
        if self.in_use and (gone := before - present):
            log.info("cache files were removed by another process", folder=str(self.path), files=len(gone))
        self._report_lost(before - after.keys())
        if self.in_use:
            for entry in sorted((after[key] for key in after.keys() - before), key=lambda entry: entry.start):
                self._tell(Stored(setup=self.setup, entry=entry))

    def _read_header(self, key: str) -> None:
        path = self._file(key)
        try:
            status = path.lstat()
        except OSError:
            return
        entry: Entry | None = None
        try:
            with files.open_to_read(path) as file:
                entry = read_header(file, self.setup, key).entry
        except FileNotFoundError:
            return
        except (DamagedError, NewerFormatError, OSError) as error:
            self._report_unreadable(key, error)
        self.forest.add(key, CacheFile(entry, status.st_size, status.st_mtime_ns))

    def _report_unreadable(self, key: str, error: Exception) -> None:
        path = str(self._file(key))
        if not isinstance(error, NewerFormatError):
            log.warning("dropped a damaged cache file", file=path, cause=str(error))
            self._garbage.append(key)
        elif not self._warned_of_newer:
            log.warning("skipped cache files of a newer release", file=path, cause=str(error))
            self._warned_of_newer = True

    def reject(self, key: str, error: Exception) -> None:
        """Gives up an entry that could not be read, and all that follow it."""
        if self.forest.entry(key) is None:
            return
        *followers, _ = self.forest.subtree(key)
        self._discard(followers)
        self.forest.mark_unusable(key)
        self._report_unreadable(key, error)
        self._report_lost([*followers, key])

    def _discard(self, keys: list[str]) -> None:
        for key in keys:
            self.forest.mark_unusable(key)
        self._garbage += keys

    def sweep(self) -> None:
        """Deletes garbage, and the draft of a writer that was killed."""
        if self._swept and not self._garbage:
            return
        with suppress(OSError):
            (self.path / files.DRAFT).unlink()
        garbage, self._garbage, self._swept = self._garbage, [], True
        for key in garbage:
            if self.forest.entry(key) is None:
                self._unlink(key)

    def claim(self) -> None:
        """Makes the folder if need be, and locks it as in use for other processes to see."""
        with suppress(OSError):
            if self._hold is not None and os.path.samestat(os.fstat(self._hold), self.path.stat()):
                return
        self.close()
        files.make_private(self.path)
        self._hold = files.hold(self.path)
        if self._model and files.label_of(self.path) != self._model:
            with suppress(OSError):  # Only `lungfish cache list` reads it.
                files.publish(self.path / files.LABEL, self._model.encode(errors="replace"))

    def close(self) -> None:
        if self._hold is not None:
            os.close(self._hold)
            self._hold = None

    def put(self, entry: Entry, header: bytes, payload: bytes) -> None:
        files.publish(self._file(entry.key), header, payload)
        self.forest.add(entry.key, CacheFile(entry, len(header) + len(payload), 0))
        self.touch([entry.key])
        self._stamp()

    def touch(self, keys: Iterable[str]) -> None:
        now = time.time_ns()
        for key in keys:
            if key in self.forest.files:
                self.forest.touch(key, now)
                with suppress(OSError):
                    os.utime(self._file(key), ns=(now, now))

    def used_elsewhere(self, key: str) -> bool:
        """Whether another server has touched an entry since this one last looked."""
        with suppress(OSError):
            if (used := self._file(key).lstat().st_mtime_ns) > self.forest.files[key].used:
                self.forest.touch(key, used)
                return True
        return False

    def delete(self, keys: Iterable[str]) -> None:
        """Also deletes the entries that follow them."""
        deleted = dict.fromkeys(follower for key in keys for follower in self.forest.subtree(key))
        self._report_lost([key for key in deleted if self.forest.entry(key)])
        for key in deleted:
            self._unlink(key)

    def _file(self, key: str) -> Path:
        return files.path_of(self.path, key)

    def _unlink(self, key: str) -> None:
        try:
            self._file(key).unlink(missing_ok=True)
        except OSError:
            self.forest.mark_unusable(key)
        else:
            self.forest.remove(key)
            self._stamp()

    def _report_lost(self, keys: Iterable[str]) -> None:
        if self.in_use and (lost := tuple(keys)):
            self._tell(Lost(setup=self.setup, keys=lost))

    def _resized(self, key: str) -> bool:
        try:
            return self._file(key).lstat().st_size != self.forest.files[key].size
        except OSError:
            return True

    def _stamp(self) -> None:
        """Sets the folder's time, since the kernel's is too coarse to tell this change from another server's next."""
        now = time.time_ns()
        with suppress(OSError):
            os.utime(self.path, ns=(now, now))
        self._last_stamp = self._read_stamp()

    def _read_stamp(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns
