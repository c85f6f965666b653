"""Which entries each tier holds, which of them a prompt can use, and which go first."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain as concatenate

from lungfish.cache.chain import Chain
from lungfish.messages.entry import BLOCK, ROOT, Entry

# System prompts are kept longest, but only the newest few: some clients make a new one for each conversation.
SYSTEM_TOKENS = 65_536


class Tier:
    """A tier's entries, least recently used first. A chain is touched from its end, so leaves go before roots."""

    def __init__(self, size_of: Callable[[Entry], int] = lambda _entry: 0) -> None:
        self.bytes = 0
        self._size_of = size_of
        self._ordinary: OrderedDict[str, Entry] = OrderedDict()
        self._system: OrderedDict[str, Entry] = OrderedDict()
        self._system_tokens = 0
        # Under each block, where its checkpoints end. At most BLOCK of them, so a lookup does not grow with the tier.
        self._ends: dict[str, Counter[int]] = {}

    def __len__(self) -> int:
        return len(self._ordinary) + len(self._system)

    def __contains__(self, key: str) -> bool:
        return key in self._ordinary or key in self._system

    def __iter__(self) -> Iterator[Entry]:
        """In the order of eviction."""
        return concatenate(self._ordinary.values(), self._system.values())

    def get(self, key: str) -> Entry | None:
        return self._ordinary.get(key) or self._system.get(key)

    def add(self, entry: Entry, oldest: bool = False) -> None:
        """Adds an entry, or marks it as just used. Once part of a system prompt, it stays so."""
        system = entry.system or entry.key in self._system
        self.remove(entry.key)
        queue = self._system if system else self._ordinary
        queue[entry.key] = entry
        queue.move_to_end(entry.key, last=not oldest)
        self.bytes += self._size_of(entry)
        if entry.kind == "checkpoint":
            self._ends.setdefault(entry.parent, Counter())[entry.end] += 1
        if system:
            self._system_tokens += _weight(entry)
        while self._system_tokens > SYSTEM_TOKENS:
            key, stale = self._system.popitem(last=False)
            self._system_tokens -= _weight(stale)
            self._ordinary[key] = stale

    def remove(self, key: str) -> None:
        if entry := self._system.pop(key, None):
            self._system_tokens -= _weight(entry)
        elif not (entry := self._ordinary.pop(key, None)):
            return
        self.bytes -= self._size_of(entry)
        if entry.kind == "checkpoint":
            self._ends[entry.parent] -= Counter([entry.end])
            if not self._ends[entry.parent]:
                del self._ends[entry.parent]

    def touch(self, entries: Sequence[Entry]) -> None:
        for entry in reversed(entries):
            if entry.key in self:
                self.add(entry)

    def checkpoints(self, chain: Chain, limit: int) -> Iterator[Entry]:
        """Those that lie on a chain and end within `limit`, the last first."""
        for depth in range(min(limit // BLOCK, len(chain.blocks)), -1, -1):
            ends = self._ends.get(chain.blocks[depth - 1].key if depth else ROOT, ())
            for end in sorted(ends, reverse=True):
                if end <= limit and (entry := chain.checkpoint(end)).key in self:
                    yield entry


def _weight(entry: Entry) -> int:
    # A checkpoint's few tokens say little about its size.
    return BLOCK if entry.kind == "block" else 4 * BLOCK


def match(chain: Chain, tiers: Iterable[Tier], anywhere: bool, live_blocks: int = 0) -> list[Entry]:
    """The longest run of entries that a sequence can start from: blocks, then perhaps a checkpoint.

    The last token is left out, since computing it gives the next. `live_blocks` leading blocks can be had from a
    running sequence. Unless state can be taken up `anywhere`, the run must end in a checkpoint.
    """
    tiers = list(tiers)
    limit = len(chain) - 1
    blocks: list[Entry] = []
    for block in chain.blocks[: limit // BLOCK]:
        if len(blocks) >= live_blocks and not any(block.key in tier for tier in tiers):
            break
        blocks.append(block)
    reach = min(limit, (len(blocks) + 1) * BLOCK - 1)
    found = [entry for tier in tiers if (entry := next(tier.checkpoints(chain, reach), None))]
    last = max(found, key=lambda entry: entry.end, default=None)
    if last and (not anywhere or last.end > len(blocks) * BLOCK):
        return [*blocks[: last.start // BLOCK], last]
    return blocks if anywhere else []


def end_of(entries: Sequence[Entry]) -> int:
    return entries[-1].end if entries else 0


def newest_chains(tier: Tier, entries: Sequence[Entry], conversations: int) -> Iterator[Entry]:
    """The newest system prompt, then the newest conversations, each from its root. `entries` are oldest first."""
    parents = {entry.parent for entry in entries}
    leaves = [entry for entry in reversed(entries) if entry.key not in parents]
    system = [entry for entry in leaves if entry.system][:1]
    seen: set[str] = set()
    # A conversation has a few leaves: the checkpoints before and after its last reply.
    for leaf in [*system, *leaves[: 3 * conversations]]:
        path = [leaf]
        while path[-1].parent not in seen and (parent := tier.get(path[-1].parent)):
            path.append(parent)
        if leaf.key not in seen and (path[-1].parent == ROOT or path[-1].parent in seen):
            seen.update(entry.key for entry in path)
            yield from reversed(path)
