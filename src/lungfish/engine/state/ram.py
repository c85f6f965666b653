"""The RAM tier's arrays. The scheduler decides what is here.

Consecutive blocks share their arrays, so moving a long conversation takes a few ops a layer and not one a block.
When some of them leave, the rest are copied out, so that the tier holds exactly the bytes of its entries.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby

import mlx.core as mx
import structlog

from lungfish.engine.arrays import materialise
from lungfish.engine.state import draft_parts, kv, packing
from lungfish.engine.state.draft_parts import DraftPart
from lungfish.engine.state.kv import KV
from lungfish.engine.state.layout import Layout
from lungfish.engine.state.sequence import State
from lungfish.engine.state.snapshot import Snapshot
from lungfish.messages.bulk import Packed
from lungfish.messages.entry import Entry, whole_blocks

log = structlog.get_logger()

# Bounds the copying that one eviction causes.
MAX_RUN_BLOCKS = 16


class AbsentError(Exception):
    """The tier does not hold these entries."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        super().__init__(f"{len(keys)} entries are not in the RAM tier")
        self.keys = keys


@dataclass(eq=False)
class _Run:
    """Consecutive blocks of one chain, or one checkpoint."""

    entries: list[Entry]
    snapshot: Snapshot | None = None
    layers: list[KV] = field(default_factory=list)  # Empty when it spans no tokens.
    drafts: dict[str, DraftPart] = field(default_factory=dict)  # By key.

    @property
    def start(self) -> int:
        return self.entries[0].start

    @property
    def end(self) -> int:
        return self.entries[-1].end


class RamTier:
    def __init__(self, layout: Layout, setup: str, drafter: tuple[Layout, str] | None = None) -> None:
        """A drafter has a layout and a setup of its own."""
        self._drafter = drafter
        self._layout = layout
        self._setup = setup
        self._held: dict[str, tuple[Entry, _Run]] = {}

    def held(self) -> tuple[Entry, ...]:
        """Parents come before their children."""
        return tuple(sorted((entry for entry, _ in self._held.values()), key=lambda entry: (entry.start, entry.end)))

    def restore(self, keys: Sequence[str], take: Collection[str] = (), reserved: int = 0) -> State:
        """Builds a sequence's state from a chain of entries. Those in `take` leave the tier, even if this raises."""
        try:
            self._split_off(take, keep_them=True)
            if absent := tuple(key for key in keys if key not in self._held):
                raise AbsentError(absent)
            chain = [self._held[key] for key in keys]
        except BaseException:
            self.drop(take)
            raise
        taken = {self._held.pop(key)[1] for key in take if key in self._held}
        state = self._layout.new_state()
        if chain:
            self._assemble(state, chain, taken, reserved)
        if self._drafter:
            parts = [(run.drafts.get(entry.key), run in taken) for entry, run in chain]
            state.attach(draft_parts.assemble(self._drafter[0], parts, reserved))
        return state

    def _assemble(self, state: State, chain: list[tuple[Entry, _Run]], taken: set[_Run], reserved: int) -> None:
        last, last_run = chain[-1]
        if [entry.start for entry, _ in chain] != [0, *(entry.end for entry, _ in chain[:-1])]:
            raise ValueError("the entries to restore are not a chain")
        if state.needs_snapshots and last_run.snapshot is None:
            raise ValueError("this model's state can only be restored at a checkpoint")
        # The span of each run that the chain uses.
        ends = {run: entry.end for entry, run in chain if entry.end > entry.start}
        starts = {run: entry.start for entry, run in reversed(chain)}
        spare = whole_blocks(max(last.end, reserved)) - last.end
        for number, layer in enumerate(state.full_attention):
            parts = [kv.view(run.layers[number], starts[run] - run.start, ends[run] - run.start) for run in ends]
            layer.fill(parts, spare)
            del parts
            for run in taken.intersection(ends):
                run.layers[number] = []
            materialise(layer.arrays())
        state.resume(last.end, last_run.snapshot)
        mx.eval(state.arrays())

    def keep(self, state: State | None, entries: Sequence[Entry]) -> tuple[str, ...]:
        """Copies entries from a sequence, and returns the keys of those that it could not give."""
        if state is not None:
            runs = self._runs_of(state, entries)
            for layer in state.full_attention:
                _cut_into(runs, layer.arrays(), 0)
            holders: list[_Run | DraftPart] = [*runs, *_cut_draft_parts(state, runs)]
            mx.eval([it.layers for it in holders], [it.snapshot.arrays for it in holders if it.snapshot])
            self._add(runs)
            for entry in entries:
                if entry.kind == "checkpoint":
                    state.forget(entry.end)
        return tuple(entry.key for entry in entries if entry.key not in self._held)

    def release(self, state: State | None, entries: Sequence[Entry]) -> tuple[str, ...]:
        """Like `keep`, but frees the sequence's state as it goes, so that only one layer is ever held twice."""
        if state is not None:
            runs = self._runs_of(state, entries)
            _cut_draft_parts(state, runs, releasing=True)
            layers = list(state.full_attention)
            state.free()
            for array in (array for run in runs if run.snapshot for array in run.snapshot.arrays):
                materialise([array])
            while layers:
                materialise(_cut_into(runs, layers.pop(0).arrays(), 0))
            self._add(runs)
        return tuple(entry.key for entry in entries if entry.key not in self._held)

    def drop(self, keys: Collection[str]) -> None:
        self._split_off(keys, keep_them=False)
        mx.clear_cache()

    def export(self, entry: Entry, state: State | None = None) -> Packed | None:
        """An entry for persistence, from this tier or else from the sequence, which keeps its snapshot."""
        if entry.key in self._held:
            run = self._held[entry.key][1]
            layers, origin, snapshot, drafts = run.layers, run.start, run.snapshot, run.drafts
        elif state is not None and self._can_give(state, entry):
            layers, origin, snapshot = [layer.arrays() for layer in state.full_attention], 0, _snapshot(state, entry)
            drafts = draft_parts.parts_of(state, [entry])
        else:
            return None
        start, end = entry.start - origin, entry.end - origin
        views = [kv.view(layer, start, end) for layer in layers if start < end]
        draft = (self._drafter[1], drafts[entry.key]) if self._drafter and entry.key in drafts else None
        return packing.pack(self._setup, entry, views, snapshot, draft)

    def admit(self, packed: Packed) -> bool:
        """Takes in an entry from disk, and tells whether it was of use."""
        entry = packed.entry
        if entry.key in self._held:
            return True
        try:
            if packed.setup != self._setup:
                raise ValueError("it is from another setup")
            layers, snapshot = packing.unpack(packed, self._layout.kv_shapes)
            if (snapshot is not None) != (entry.kind == "checkpoint" and self._layout.reuse == "checkpoints"):
                raise ValueError("it has the wrong kind of state")
            run = _Run([entry], snapshot, layers)
            if self._drafter and (part := packing.unpack_draft(packed, self._drafter[1], self._drafter[0].kv_shapes)):
                run.drafts[entry.key] = part
        except (KeyError, ValueError) as error:
            log.warning("a cache entry does not fit this model", key=entry.key, cause=str(error))
            return False
        self._add([run])
        return True

    def _can_give(self, state: State, entry: Entry) -> bool:
        if self._layout.reuse == "never" or entry.end > state.computed:
            return False
        return entry.kind == "block" or not state.needs_snapshots or entry.end in (state.computed, *state.snapshots)

    def _runs_of(self, state: State, entries: Sequence[Entry]) -> list[_Run]:
        new = {entry.key: entry for entry in entries if entry.key not in self._held and self._can_give(state, entry)}
        return [_Run(group, _snapshot(state, group[0])) for group in _consecutive(new.values())]

    def _add(self, runs: Iterable[_Run]) -> None:
        self._held |= {entry.key: (entry, run) for run in runs for entry in run.entries}

    def _split_off(self, keys: Collection[str], keep_them: bool) -> None:
        """Cuts these entries out of their runs, into runs of their own or to be freed."""
        chosen = set(keys)
        for run in {self._held[key][1] for key in chosen if key in self._held}:
            groups = [(inside, list(group)) for inside, group in groupby(run.entries, lambda e: e.key in chosen)]
            if keep_them and len(groups) == 1:
                continue
            for entry in run.entries:
                del self._held[entry.key]
            pieces = [_Run(group) for inside, group in groups if keep_them or not inside]
            _assign_draft_parts(run.drafts, pieces)
            # With no room to cut a run, all of it goes. The scheduler hears of that when it next asks for a part.
            with suppress(MemoryError):
                while pieces and run.layers:
                    materialise(_cut_into(pieces, run.layers.pop(0), run.start))
                self._add(pieces)


def _snapshot(state: State, entry: Entry) -> Snapshot | None:
    if entry.kind == "block" or not state.needs_snapshots:
        return None
    return state.snapshots.get(entry.end) or state.capture()


def _cut_draft_parts(state: State, runs: list[_Run], releasing: bool = False) -> Iterable[DraftPart]:
    parts = draft_parts.parts_of(state, [entry for run in runs for entry in run.entries], releasing)
    _assign_draft_parts(parts, runs)
    return parts.values()


def _assign_draft_parts(parts: dict[str, DraftPart], runs: list[_Run]) -> None:
    for run in runs:
        run.drafts = {entry.key: parts[entry.key] for entry in run.entries if entry.key in parts}


def _cut_into(runs: list[_Run], layer: KV, origin: int) -> list[mx.array]:
    """Gives each run its part of one more layer, whose first row is the token at `origin`."""
    filled = [run for run in runs if run.start < run.end]
    for run in filled:
        run.layers.append(kv.cut(layer, run.start - origin, run.end - origin))
    return [array for run in filled for array in run.layers[-1]]


def _consecutive(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    group: list[Entry] = []
    for entry in sorted(entries, key=lambda entry: (entry.kind, entry.start)):
        if group and not (entry.kind == "block" and entry.parent == group[-1].key and len(group) < MAX_RUN_BLOCKS):
            yield group
            group = []
        group.append(entry)
    if group:
        yield group
