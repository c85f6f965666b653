"""A drafter's part of each entry in the prompt cache.

An entry is whole without it. So the cache is shared with servers that have no drafter, or another one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from lungfish.engine.arrays import materialise
from lungfish.engine.state import kv
from lungfish.engine.state.kv import KV
from lungfish.engine.state.layout import Layout
from lungfish.engine.state.sequence import DraftState, State
from lungfish.engine.state.snapshot import Snapshot
from lungfish.messages.entry import Entry, whole_blocks


class Span(NamedTuple):
    """What a drafter had done of an entry's tokens."""

    first: int  # The number that it had taken before them, which is where its KV of them belongs.
    taken: int
    reached: int  # The position that it had got to, at most the entry's end.


@dataclass(eq=False)
class DraftPart:
    span: Span
    layers: list[KV] = field(default_factory=list)
    snapshot: Snapshot | None = None


def parts_of(state: State, entries: Sequence[Entry], releasing: bool = False) -> dict[str, DraftPart]:
    """By key, and lazy, unless it is `releasing`: then the drafter's state is freed as they are made."""
    if not (draft := state.draft):
        return {}
    parts = {entry.key: DraftPart(_span(draft, entry), snapshot=_snapshot(state, draft, entry)) for entry in entries}
    filled = [part for part in parts.values() if part.span.taken]
    layers = list(draft.own.full_attention)
    if releasing:
        draft.own.free()
        materialise([array for part in parts.values() if part.snapshot for array in part.snapshot.arrays])
    while layers and filled:
        arrays = layers.pop(0).arrays()
        for part in filled:
            part.layers.append(kv.cut(arrays, part.span.first, part.span.first + part.span.taken))
        del arrays
        if releasing:
            materialise([array for part in filled for array in part.layers[-1]])
    return parts


def assemble(layout: Layout, chain: Sequence[tuple[DraftPart | None, bool]], reserved: int) -> DraftState:
    """From each entry's part, and whether that may be used up.

    Keys are rotated by their place, so it stops at a part that was computed after other tokens than these parts hold.
    """
    draft, usable, total = DraftState(layout.new_state()), [], 0
    for part, moved in chain:
        if part:
            if part.span.first != total:
                break
            usable.append((part, moved))
            total += part.span.taken
    last = chain[-1][0] if chain else None
    snapshot = last.snapshot if last else None
    if draft.own.needs_snapshots and not (snapshot and usable and usable[-1][0] is last):
        return draft
    filled = [(part, moved) for part, moved in usable if part.span.taken]
    for number, layer in enumerate(draft.own.full_attention if filled else []):
        layer.fill([part.layers[number] for part, _ in filled], whole_blocks(max(total, reserved)) - total)
        for part, moved in filled:
            if moved:
                part.layers[number] = []
        materialise(layer.arrays())
    for part, _ in filled:
        draft.skip_to(part.span.reached - part.span.taken)
        draft.own.resume(part.span.first + part.span.taken)
    if snapshot:
        draft.resume(snapshot)
    mx.eval(draft.own.arrays())
    return draft


def _span(draft: DraftState, entry: Entry) -> Span:
    first = draft.taken_before(entry.start)
    return Span(first, draft.taken_before(entry.end) - first, min(entry.end, draft.position))


def _snapshot(state: State, draft: DraftState, entry: Entry) -> Snapshot | None:
    if entry.kind == "block":
        return None
    return draft.snapshots.get(entry.end) or (draft.capture(entry.end) if entry.end == state.computed else None)
