"""The state of one running sequence, in its model and in that model's drafter."""

from collections import deque
from dataclasses import dataclass, replace

import mlx.core as mx

from lungfish.engine.arrays import joined, require_memory
from lungfish.engine.state import kv
from lungfish.engine.state.kinds import FullKV, KVState, LayerState, Window
from lungfish.engine.state.kv import Cache, Make
from lungfish.engine.state.snapshot import Snapshot
from lungfish.messages.entry import BLOCK, whole_blocks

KEPT_STEPS = 12  # Whose hidden states wait for a head that is not drafting.


@dataclass(frozen=True, eq=False)
class Buffers:
    """Each layer's arrays, to be written in place. A state gives a new object whenever any of them moves."""

    layers: list[list[mx.array]]
    capacity: int  # Of full KV, in tokens.
    window: range  # The positions that a window's arrays have a place for.


class State:
    """A step is `begin`, a forward pass, and `commit`."""

    def __init__(self, caches: list[Cache], layers: list[LayerState], positions: int | None) -> None:
        self.layers = layers
        self.full_attention = [layer for layer in layers if isinstance(layer, FullKV)]
        self.computed = 0
        self.snapshots: dict[int, Snapshot] = {}
        self.draft: DraftState | None = None
        self._caches = caches
        self._snapshotted = [layer for layer in layers if layer.needs_snapshots]
        self._windows = [layer for layer in layers if isinstance(layer, Window)]
        self._commits_part = all(layer.commits_part for layer in layers)
        self._positions = positions
        self._buffers: Buffers | None = None
        self._step = 0
        self._divisible = False
        self._before_step: Snapshot | None = None

    @property
    def needs_snapshots(self) -> bool:
        return bool(self._snapshotted)

    @property
    def capacity(self) -> int:
        """The tokens that the KV buffers have room for."""
        return kv.length(self.full_attention[-1].arrays()) if self.full_attention else 0

    def attach(self, draft: "DraftState") -> None:
        self.draft = draft

    def caches(self) -> list[Cache]:
        """As mlx-lm's model takes them."""
        for layer in self.layers:
            layer.recall()
        self._mark_shared()
        return self._caches

    def buffers(self) -> Buffers:
        """As a back end's own step takes them, with room for the step that has begun."""
        if self._windows and ((span := self._windows[0].span) is None or self.computed + self._step > span.stop):
            self._slide(self.computed, max(self._step, BLOCK))
        if self._buffers is None:
            window = self._windows[0].span if self._windows else None
            buffers = Buffers([layer.writable() for layer in self.layers], self.capacity, window or range(0))
            require_memory(sum(layer.size().fixed for layer in self._snapshotted))
            mx.eval(buffers.layers)
            self._buffers = buffers
        return self._buffers

    def shrink_windows(self) -> None:
        """Gives up the room that a long step took in `buffers`. That step can then be committed only whole."""
        if self._windows and self._step > BLOCK:
            self._slide(self.computed + self._step, BLOCK)

    def arrays(self) -> list[mx.array]:
        return [array for layer in self.layers for array in layer.arrays()]

    def snapshot_arrays(self) -> list[mx.array]:
        """Those of the layers that need snapshots."""
        return [array for layer in self._snapshotted for array in layer.arrays()]

    def side_arrays(self) -> list[mx.array]:
        """Those that a step's logits may not depend on, and so have to be evaluated beside them.

        KV is never among them. A device holds what an evaluation names until all of it has run, so the next step,
        which is queued before then, would have to copy the buffer to append to it.
        """
        return [array for layer in self._snapshotted if not isinstance(layer, KVState) for array in layer.arrays()]

    def reserve(self, tokens: int) -> None:
        """Grows the KV buffers to the first block boundary that holds `tokens`. Only one layer is ever held twice."""
        if self.full_attention and (capacity := whole_blocks(tokens)) > self.capacity:
            self._buffers = None
            for layer in self.full_attention:
                layer.reserve(capacity)

    def begin(self, tokens: int, drafted: bool = False, replayed: bool = False) -> None:
        """Only a `drafted` step can be committed in part. Recurrent layers can do that if they are `replayed` first."""
        end = self.computed + tokens
        # MLX does not check an index, and would read outside the table.
        if self._positions is not None and end > self._positions:
            raise ValueError(f"The model has {self._positions} positions, and this sequence needs {end}.")
        self.reserve(end)
        self._step, self._divisible = tokens, self._commits_part or (drafted and replayed)
        if drafted and not self._divisible:
            self._before_step = self.capture()

    def commit(self, tokens: int) -> None:
        """Keeps the first `tokens` of the step. If a layer cannot keep a part, `computed` stays where it was."""
        before, self._before_step = self._before_step, None
        if tokens < self._step and before:
            self.resume(before.position, before)
        elif tokens == self._step or (0 < tokens < self._step and self._divisible):
            self.resume(self.computed + tokens)
        else:
            raise ValueError(f"this state cannot keep {tokens} of a step's {self._step} tokens")

    def resume(self, position: int, snapshot: Snapshot | None = None) -> None:
        """Goes on from there. Each layer must hold its state already, or find it in `snapshot`."""
        if snapshot:
            self._mark_shared()
            for layer, outline in zip(self._snapshotted, snapshot.outline, strict=True):
                layer.restore(outline, snapshot.arrays)
        self.computed, self._step = position, 0
        for layer in self.layers:
            layer.commit(position)

    def rewind(self, position: int, snapshot: Snapshot | None) -> None:
        """As `resume`, to where it has been. Windows that still hold those tokens stay in their buffers."""
        held = all(isinstance(layer, Window) and layer.reaches(position) for layer in self._snapshotted)
        self.resume(position, None if held else snapshot)

    def invent(self, position: int, make: Make = mx.zeros) -> None:
        """Made-up state of that many tokens, for a probe. No layer may be opaque."""
        self.reserve(position)
        self._mark_shared()
        for layer in self.layers:
            layer.invent(position, make)
            mx.eval(layer.arrays())
        self.resume(position)

    def capture(self) -> Snapshot:
        """A lazy snapshot. It costs nothing until its arrays are evaluated or the next step runs."""
        self._mark_shared()
        arrays: list[mx.array] = []
        return Snapshot(self.computed, [layer.snapshot(arrays) for layer in self._snapshotted], arrays)

    def snapshot(self) -> None:
        """Keeps a snapshot, for a checkpoint that will end at `computed`."""
        if self.needs_snapshots:
            self.snapshots[self.computed] = snapshot = self.capture()
            mx.eval(snapshot.arrays)
            if self.draft:
                self.draft.snapshot(self.computed)

    def forget(self, position: int) -> None:
        self.snapshots.pop(position, None)
        if self.draft:
            self.draft.snapshots.pop(position, None)

    def free(self) -> None:
        """Lets go of every buffer, even if someone still refers to this object."""
        self._buffers = self._before_step = self.draft = None
        for held in (self._caches, self.layers, self.full_attention, self._snapshotted, self._windows, self.snapshots):
            held.clear()

    def _slide(self, position: int, room: int) -> None:
        self._buffers = None
        for window in self._windows:
            window.slide(position, room)

    def _mark_shared(self) -> None:
        self._buffers = None
        for layer in self._snapshotted:
            layer.mark_shared()


class DraftState:
    """A drafter's state for the same tokens. It may lag behind them, and may have skipped some, which costs only speed.

    Positions here are those of the sequence. `own` counts only the tokens that were taken.
    """

    def __init__(self, own: State) -> None:
        self.own = own
        self.snapshots: dict[int, Snapshot] = {}
        self._skips: list[range] = []
        self._skipped = 0
        # For a head: the model's latest hidden states, each as its first position, a step's array, and its place there.
        self._hidden: deque[tuple[int, mx.array, slice]] = deque(maxlen=KEPT_STEPS)

    @property
    def position(self) -> int:
        """Of the next token that it takes."""
        return self.own.computed + self._skipped

    @property
    def first_hidden(self) -> int | None:
        return self._hidden[0][0] if self._hidden else None

    def skip_to(self, position: int) -> None:
        if position > self.position:
            joins = self._skips and self._skips[-1].stop == self.position
            self._skips.append(range(self._skips.pop().start if joins else self.position, position))
            self._skipped = position - self.own.computed

    def taken_before(self, position: int) -> int:
        skipped = sum(len(range(skip.start, min(skip.stop, position))) for skip in self._skips)
        return min(position - skipped, self.own.computed)

    def note_hidden(self, position: int, step: mx.array, span: slice) -> None:
        """They must follow any that it has."""
        self._hidden.append((position, step, span))

    def hidden(self, start: int, stop: int) -> mx.array:
        parts = []
        for position, step, span in self._hidden:
            low, high = max(span.start, span.start + start - position), min(span.stop, span.start + stop - position)
            if low < high:
                parts.append(step if high - low == len(step) else step[low:high])
        return joined(parts)

    def forget_hidden(self, before: int) -> None:
        while self._hidden and self._hidden[0][0] + self._hidden[0][2].stop - self._hidden[0][2].start <= before:
            self._hidden.popleft()

    def keep_last_hidden(self, position: int) -> None:
        """Copies out the state of the token before `position`, so that a whole chunk's can be freed."""
        last = mx.contiguous(self.hidden(position - 1, position))
        mx.eval(last)
        self._hidden.clear()
        self.note_hidden(position - 1, last, slice(0, 1))

    def capture(self, position: int) -> Snapshot | None:
        """All but its KV, if there is more, for a checkpoint at the model's present position."""
        if not (self.own.needs_snapshots or self._hidden):
            return None
        own = self.own.capture()
        last = [mx.contiguous(self.hidden(position - 1, position))] if self._hidden else []
        outline = {"layers": own.outline, "hidden": bool(last)}
        return Snapshot(position, outline, own.arrays + last)

    def snapshot(self, position: int) -> None:
        if snapshot := self.capture(position):
            self.snapshots[position] = snapshot
            mx.eval(snapshot.arrays)

    def resume(self, snapshot: Snapshot) -> None:
        """Its KV must be in place."""
        if self.own.needs_snapshots:
            self.own.resume(self.own.computed, replace(snapshot, outline=snapshot.outline["layers"]))
        if snapshot.outline["hidden"]:
            self.note_hidden(snapshot.position - 1, snapshot.arrays[-1], slice(0, 1))
