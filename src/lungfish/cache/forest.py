"""The files of one setup, as trees of entries. Pure bookkeeping."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from lungfish.messages.entry import ROOT, Entry


@dataclass(frozen=True)
class CacheFile:
    entry: Entry | None  # None for a file that takes room and is of no use: a newer format, or one we cannot delete.
    size: int
    used: int  # Nanoseconds since the epoch.


class Forest:
    def __init__(self) -> None:
        self.files: dict[str, CacheFile] = {}
        self.leaves: set[str] = set()  # Removing one of these leaves nothing unreachable.
        self.size = 0
        self._children: dict[str, set[str]] = {}

    def entry(self, key: str) -> Entry | None:
        file = self.files.get(key)
        return file.entry if file else None

    def entries(self) -> tuple[Entry, ...]:
        """Least recently used first."""
        return tuple(file.entry for file in sorted(self.files.values(), key=lambda file: file.used) if file.entry)

    def add(self, key: str, file: CacheFile) -> None:
        self.remove(key)
        self.files[key] = file
        self.size += file.size
        if key not in self._children:
            self.leaves.add(key)
        if file.entry:
            self._children.setdefault(file.entry.parent, set()).add(key)
            self.leaves.discard(file.entry.parent)

    def remove(self, key: str) -> None:
        if (file := self.files.pop(key, None)) is None:
            return
        self.size -= file.size
        self.leaves.discard(key)
        if file.entry:
            parent = file.entry.parent
            self._children[parent].remove(key)
            if not self._children[parent]:
                del self._children[parent]
                if parent in self.files:
                    self.leaves.add(parent)

    def touch(self, key: str, used: int) -> None:
        self.files[key] = replace(self.files[key], used=used)

    def mark_unusable(self, key: str) -> None:
        """Forgets its entry. The file still takes room."""
        if file := self.files.get(key):
            self.add(key, replace(file, entry=None))

    def fits(self, entry: Entry) -> bool:
        """Whether the block that it follows is here."""
        if entry.parent == ROOT:
            return entry.start == 0
        parent = self.entry(entry.parent)
        return parent is not None and parent.kind == "block" and parent.end == entry.start

    def ancestors(self, entry: Entry) -> Iterator[CacheFile]:
        while (file := self.files.get(entry.parent)) and file.entry and file.entry.start < entry.start:
            yield file
            entry = file.entry

    def subtree(self, key: str) -> list[str]:
        """A key and all that depend on it. Children come first, so deleting in this order never opens a hole."""
        found: dict[str, None] = {}
        waiting = [key]
        while waiting:
            if (current := waiting.pop()) not in found:
                found[current] = None
                waiting += self._children.get(current, ())
        return [key for key in reversed(found) if key in self.files]

    def unreachable(self) -> list[str]:
        roots = [key for key, file in self.files.items() if file.entry and not self.fits(file.entry)]
        return list(dict.fromkeys(key for root in roots for key in self.subtree(root)))
