"""Whole layers. All of one is compiled but its attention, whose shapes change as sequences grow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import mlx.core as mx

from lungfish.engine.architecture.attention import Attention
from lungfish.engine.architecture.feed_forward import Dense, Experts
from lungfish.engine.architecture.layers import Layer, Mixer, Slot
from lungfish.engine.architecture.recurrence import GatedDelta
from lungfish.engine.backends.mlx_ops.attention import AttentionOps, Span
from lungfish.engine.backends.mlx_ops.delta import DeltaOps
from lungfish.engine.backends.mlx_ops.feed_forward import DenseOps, ExpertOps
from lungfish.engine.backends.mlx_ops.merging import Room
from lungfish.engine.backends.mlx_ops.products import normed
from lungfish.engine.state.kinds import LayerState
from lungfish.engine.state.stack import Stack

Holders = Sequence[LayerState | Stack]
T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    """What all layers share."""

    starts: mx.array  # Each sequence's position.
    spans: list[Span]
    # For a drafted step: each recurrent layer adds a function, which takes `DeltaOps.replay`'s first two arguments.
    replays: list[Callable[[mx.array, mx.array], list[mx.array]]] | None = None


# From the residual stream, with the layer's state, to the next stream.
Run = Callable[[mx.array, Step, Holders], mx.array]


class LayerOps:
    def __init__(self, layer: Layer, slots: Mapping[Mixer, Slot], dtype: mx.Dtype, room: Room) -> None:
        """The layer must have passed `require_ops`."""
        mixer, half = (branch.body for branch in layer)
        assert isinstance(mixer, Attention | GatedDelta)
        assert isinstance(half, Dense | Experts)
        self._mixer_norm, self._feed_forward_norm = (branch.norm for branch in layer if branch.norm)
        self._mixer: AttentionOps | DeltaOps
        if isinstance(mixer, Attention):
            self._mixer = AttentionOps(mixer, slots[mixer].quantisation, dtype, room)
        else:
            self._mixer = DeltaOps(mixer, dtype, room)
        self._feed_forward = DenseOps(half, dtype, room) if isinstance(half, Dense) else ExpertOps(half, dtype, room)

    def runner(self, compiled: bool) -> Run:
        """Its traces last as long as it does."""
        if isinstance(self._mixer, DeltaOps):
            return self._with_delta(self._mixer, compiled)
        return self._with_attention(self._mixer, compiled)

    def _with_delta(self, mixer: DeltaOps, compiled: bool) -> Run:
        def layer(stream: mx.array, past: mx.array, matrices: mx.array) -> list[mx.array]:
            mixed, *rest = mixer(normed(stream, self._mixer_norm), past, matrices)
            return [self._second_half(stream + mixed), *rest]

        plain, drafted = _piece(lambda *arguments: layer(*arguments)[:3], compiled), _piece(layer, compiled)
        replayed = _piece(mixer.replay, compiled)

        def replay(holder: LayerState | Stack, inputs: list[mx.array], *kept: mx.array) -> list[mx.array]:
            holder.held()  # A stack takes back any views that it has handed out.
            holder.hold(state := replayed(*kept, *inputs))
            return state

        def run(stream: mx.array, step: Step, holders: Holders) -> mx.array:
            [holder] = holders
            past, before = holder.held()
            stream, past, matrices, *inputs = (plain if step.replays is None else drafted)(stream, past, before)
            holder.hold([past, matrices])
            if step.replays is not None:
                step.replays.append(partial(replay, holder, [before, *inputs]))
            return stream

        return run

    def _with_attention(self, mixer: AttentionOps, compiled: bool) -> Run:
        before = _piece(lambda stream, starts: mixer.heads(normed(stream, self._mixer_norm), starts), compiled)
        after = _piece(lambda stream, *attended: self._second_half(stream + mixer.output(*attended)), compiled)

        def run(stream: mx.array, step: Step, holders: Holders) -> mx.array:
            heads, gate = before(stream, step.starts)
            return after(stream, mixer.attend(heads, step.spans, holders), *gate)

        return run

    def _second_half(self, stream: mx.array) -> mx.array:
        return stream + self._feed_forward(normed(stream, self._feed_forward_norm))


def _piece(function: Callable[..., T], compiled: bool) -> Callable[..., T]:
    return mx.compile(function) if compiled else function
