"""The files of one setup, as trees of entries. Pure bookkeeping."""

from collections.abc import Iterator
from dataclasses import dataclass

from lungfish.messages.entry import ROOT, Entry


@dataclass
class Record:
    entry: Entry | None  # None for a file that takes room and is of no use: a newer format, or one we cannot delete.
    size: int
    used: int  # Nanoseconds since the epoch.


class Forest:
    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self.leaves: set[str] = set()  # Removing one of these leaves nothing unreachable.
        self.size = 0
        self._children: dict[str, set[str]] = {}

    def entry(self, key: str) -> Entry | None:
        record = self.records.get(key)
        return record.entry if record else None

    def entries(self) -> tuple[Entry, ...]:
        """Least recently used first."""
        return tuple(r.entry for r in sorted(self.records.values(), key=lambda record: record.used) if r.entry)

    def add(self, key: str, record: Record) -> None:
        self.remove(key)
        self.records[key] = record
        self.size += record.size
        if key not in self._children:
            self.leaves.add(key)
        if record.entry:
            self._children.setdefault(record.entry.parent, set()).add(key)
            self.leaves.discard(record.entry.parent)

    def remove(self, key: str) -> None:
        if (record := self.records.pop(key, None)) is None:
            return
        self.size -= record.size
        self.leaves.discard(key)
        if record.entry:
            parent = record.entry.parent
            self._children[parent].remove(key)
            if not self._children[parent]:
                del self._children[parent]
                if parent in self.records:
                    self.leaves.add(parent)

    def fits(self, entry: Entry) -> bool:
        """Whether the block that it follows is here."""
        if entry.parent == ROOT:
            return entry.start == 0
        parent = self.entry(entry.parent)
        return parent is not None and parent.kind == "block" and parent.end == entry.start

    def ancestors(self, entry: Entry) -> Iterator[Record]:
        while (record := self.records.get(entry.parent)) and record.entry and record.entry.start < entry.start:
            yield record
            entry = record.entry

    def subtree(self, key: str) -> list[str]:
        """A key and all that depend on it. Children come first, so deleting in this order never opens a hole."""
        found: dict[str, None] = {}
        waiting = [key]
        while waiting:
            if (current := waiting.pop()) not in found:
                found[current] = None
                waiting += self._children.get(current, ())
        return [key for key in reversed(found) if key in self.records]

    def unreachable(self) -> list[str]:
        roots = [key for key, record in self.records.items() if record.entry and not self.fits(record.entry)]
        return list(dict.fromkeys(key for root in roots for key in self.subtree(root)))
