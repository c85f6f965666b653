"""A drafter's part of each entry in the prompt cache.

An entry is whole without it. So the cache is shared with servers that have no drafter, or another one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from lungfish.engine.arrays import materialise
from lungfish.engine.state import kv
from lungfish.engine.state.kv import KV
from lungfish.engine.state.layout import Layout
from lungfish.engine.state.sequence import DraftState, State
from lungfish.engine.state.snapshot import Snapshot
from lungfish.messages.entry import Entry, whole_blocks


@dataclass(eq=False)
class DraftPart:
    layers: list[KV] = field(default_factory=list)  # Of those of the entry's tokens that the drafter took.
    snapshot: Snapshot | None = None

    @property
    def rows(self) -> int:
        return kv.length(self.layers[-1]) if self.layers else 0


def parts_of(state: State, entries: Sequence[Entry], releasing: bool = False) -> dict[str, DraftPart]:
    """By key, and lazy, unless it is `releasing`: then the drafter's state is freed as they are made."""
    if not (draft := state.draft):
        return {}
    parts = {entry.key: DraftPart(snapshot=_snapshot(state, draft, entry)) for entry in entries}
    rows = {entry.key: (draft.rows_before(entry.start), draft.rows_before(entry.end)) for entry in entries}
    filled = [key for key, (start, end) in rows.items() if start < end]
    layers = list(draft.own.full_attention)
    if releasing:
        draft.own.free()
        materialise([array for part in parts.values() if part.snapshot for array in part.snapshot.arrays])
    while layers and filled:
        arrays = layers.pop(0).arrays()
        for key in filled:
            parts[key].layers.append(kv.cut(arrays, *rows[key]))
        del arrays
        if releasing:
            materialise([array for key in filled for array in parts[key].layers[-1]])
    return parts


def assemble(layout: Layout, chain: Sequence[tuple[Entry, DraftPart, bool]], reserved: int) -> DraftState:
    """From each entry's part, and whether that may be used up."""
    draft = DraftState(layout.new_state())
    snapshot = chain[-1][1].snapshot if chain else None
    if draft.own.needs_snapshots and not snapshot:
        return draft
    filled = [(entry, part, taken, part.rows) for entry, part, taken in chain if part.rows]
    total = sum(rows for *_, rows in filled)
    for number, layer in enumerate(draft.own.full_attention if filled else []):
        layer.fill([part.layers[number] for _, part, _, _ in filled], whole_blocks(max(total, reserved)) - total)
        for _, part, taken, _ in filled:
            if taken:
                part.layers[number] = []
        materialise(layer.arrays())
    for entry, _, _, rows in filled:
        draft.skip_to(entry.start)
        draft.own.resume(draft.own.computed + rows)
    try:
        if snapshot:
            draft.resume(snapshot)
    except ValueError:  # Its entries come from runs in which the drafter skipped different tokens.
        return DraftState(layout.new_state())
    mx.eval(draft.own.arrays())
    return draft


def _snapshot(state: State, draft: DraftState, entry: Entry) -> Snapshot | None:
    if entry.kind == "block":
        return None
    return draft.snapshots.get(entry.end) or (draft.capture(entry.end) if entry.end == state.computed else None)
