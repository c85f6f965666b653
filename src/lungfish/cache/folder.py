"""One setup's folder, and what this process knows of it. The files are the truth."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import structlog

from lungfish.cache import files
from lungfish.cache.forest import Forest, Record
from lungfish.cache.format import DamagedError, NewerFormatError, read_header
from lungfish.messages.entry import Entry
from lungfish.messages.persistence import Lost, News, Stored

log = structlog.get_logger()


class SetupFolder:
    """`look` only reads. Whoever calls a method that changes the folder holds the root's lock."""

    def __init__(self, folder: Path, tell: Callable[[News], None]) -> None:
        self.folder = folder
        self.setup = folder.name
        self.forest = Forest()
        self.model: str | None = None  # Set if this server uses the setup.
        self._tell = tell
        self._hold: int | None = None
        self._seen: tuple[int, int] | None = None
        self._litter: list[str] = []  # Files found to be of no use, which `sweep` deletes.
        self._swept = False
        self._warned_of_newer = False

    def look(self, closely: bool = False) -> None:
        """Catches up with what others have done. Unless it looks `closely`, an unchanged folder costs one `stat`."""
        signature = self._signature()
        if signature == self._seen and not closely:
            return
        self._seen, self._swept = signature, False
        before = {key for key, record in self.forest.records.items() if record.entry}
        present = files.keys_in(self.folder)
        known = {key for key in present & self.forest.records.keys() if not (closely and self._resized(key))}
        for key in self.forest.records.keys() - known:
            self.forest.remove(key)
        for key in present - known:
            self._examine(key)
        self._give_up(self.forest.unreachable())
        after = {key: record.entry for key, record in self.forest.records.items() if record.entry}
        if self.model is not None and (gone := before - present):
            log.info("cache files were removed by another process", folder=str(self.folder), files=len(gone))
        self._lose(before - after.keys())
        if self.model is not None:
            for entry in sorted((after[key] for key in after.keys() - before), key=lambda entry: entry.start):
                self._tell(Stored(setup=self.setup, entry=entry))

    def _examine(self, key: str) -> None:
        path = files.path_of(self.folder, key)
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
            self._condemn(key, error)
        self.forest.add(key, Record(entry, status.st_size, status.st_mtime_ns))

    def _condemn(self, key: str, error: Exception) -> None:
        path = str(files.path_of(self.folder, key))
        if not isinstance(error, NewerFormatError):
            log.warning("dropped a damaged cache file", file=path, cause=str(error))
            self._litter.append(key)
        elif not self._warned_of_newer:
            log.warning("skipped cache files of a newer release", file=path, cause=str(error))
            self._warned_of_newer = True

    def reject(self, key: str, error: Exception) -> None:
        """Gives up an entry that could not be read, and all that follow it."""
        if self.forest.entry(key) is None:
            return
        *followers, _ = self.forest.subtree(key)
        self._give_up(followers)
        self._disown(key)
        self._condemn(key, error)
        self._lose([*followers, key])

    def _give_up(self, keys: list[str]) -> None:
        for key in keys:
            self._disown(key)
        self._litter += keys

    def _disown(self, key: str) -> None:
        record = self.forest.records[key]
        self.forest.add(key, Record(None, record.size, record.used))

    def sweep(self) -> None:
        """Deletes litter, and the draft of a writer that was killed."""
        if self._swept and not self._litter:
            return
        with suppress(OSError):
            (self.folder / files.DRAFT).unlink()
        litter, self._litter, self._swept = self._litter, [], True
        for key in litter:
            if self.forest.entry(key) is None:
                self._unlink(key)

    def claim(self) -> None:
        """Makes the folder if need be, and marks it as in use."""
        with suppress(OSError):
            if self._hold is not None and os.path.samestat(os.fstat(self._hold), self.folder.stat()):
                return
        self.close()
        files.make_private(self.folder)
        self._hold = files.hold(self.folder)
        if self.model and files.label_of(self.folder) != self.model:
            with suppress(OSError):  # Only `lungfish cache list` reads it.
                files.publish(self.folder / files.LABEL, self.model.encode(errors="replace"))

    def close(self) -> None:
        if self._hold is not None:
            os.close(self._hold)
            self._hold = None

    def put(self, entry: Entry, header: bytes, payload: bytes) -> None:
        files.publish(files.path_of(self.folder, entry.key), header, payload)
        self.forest.add(entry.key, Record(entry, len(header) + len(payload), 0))
        self.touch([entry.key])
        self._sign()

    def touch(self, keys: Iterable[str]) -> None:
        now = time.time_ns()
        for key in keys:
            if record := self.forest.records.get(key):
                record.used = now
                with suppress(OSError):
                    os.utime(files.path_of(self.folder, key), ns=(now, now))

    def used_elsewhere(self, key: str) -> bool:
        """Whether another server has touched an entry since we last knew."""
        record = self.forest.records[key]
        with suppress(OSError):
            if (used := files.path_of(self.folder, key).lstat().st_mtime_ns) > record.used:
                record.used = used
                return True
        return False

    def delete(self, keys: Iterable[str]) -> None:
        """Takes all that follow them too."""
        doomed = dict.fromkeys(follower for key in keys for follower in self.forest.subtree(key))
        self._lose([key for key in doomed if self.forest.entry(key)])
        for key in doomed:
            self._unlink(key)

    def _unlink(self, key: str) -> None:
        try:
            files.path_of(self.folder, key).unlink(missing_ok=True)
        except OSError:
            if key in self.forest.records:
                self._disown(key)
        else:
            self.forest.remove(key)
            self._sign()

    def _lose(self, keys: Iterable[str]) -> None:
        if self.model is not None and (lost := tuple(keys)):
            self._tell(Lost(setup=self.setup, keys=lost))

    def _resized(self, key: str) -> bool:
        try:
            return files.path_of(self.folder, key).lstat().st_size != self.forest.records[key].size
        except OSError:
            return True

    def _sign(self) -> None:
        """The kernel's own stamp is too coarse to tell this change from another server's next one."""
        now = time.time_ns()
        with suppress(OSError):
            os.utime(self.folder, ns=(now, now))
        self._seen = self._signature()

    def _signature(self) -> tuple[int, int] | None:
        try:
            status = self.folder.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns
