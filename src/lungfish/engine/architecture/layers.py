"""How a decoder's pieces are put together."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import mlx.core as mx

from lungfish.engine.architecture.adapters import JoinedAdapters
from lungfish.engine.architecture.attention import Attention, LatentAttention, Shapes
from lungfish.engine.architecture.feed_forward import Dense, Experts, InputGate
from lungfish.engine.architecture.recurrence import Recurrence
from lungfish.engine.architecture.weights import Linear, Norm, Quantisation, require_sizes
from lungfish.engine.errors import UnsupportedError

Mixer = Attention | LatentAttention | Recurrence
Piece = Mixer | Dense | Experts | InputGate


@dataclass(frozen=True, eq=False)
class Branch:
    """post_norm(body(norm(x))). A body of several branches is the sum of their results."""

    norm: Norm | None
    body: "Piece | tuple[Branch, ...]"
    post_norm: Norm | None = None
    scale: float = 1.0  # With a `post_norm`: what the stream is multiplied by, once the result has been added.

    def within(self) -> Iterator["Branch"]:
        """Itself, and all that it holds."""
        yield self
        for inner in self.body if isinstance(self.body, tuple) else ():
            yield from inner.within()


Layer = tuple[Branch, ...]  # Each in turn takes the residual stream, and its result is added to that.


@dataclass(frozen=True)
class Slot:
    """A mixer's state, among a sequence's arrays in the order of their layers."""

    first: int
    quantisation: Quantisation | None


@dataclass(frozen=True, eq=False)
class Fusion:
    """An MTP head's first stream: the projection of a token's normed embedding and the normed state before it."""

    embedding_norm: Norm
    hidden_norm: Norm
    projection: Linear

    def __post_init__(self) -> None:
        sizes = 2 * self.embedding_norm.weight.size, 2 * self.hidden_norm.weight.size, self.projection.columns
        require_sizes("a head's input", *((size, 2 * self.projection.rows) for size in sizes))


@dataclass(frozen=True, eq=False)
class LayerInputs:
    """Each layer's own input: the norm of its part of the first stream's projection, plus that of a token's row."""

    projection: Linear
    norm: Norm
    table: Linear
    table_scale: float


@dataclass(frozen=True, eq=False)
class Decoder:
    embedding: Linear
    layers: list[Layer]
    norm: Norm
    head: Linear
    fusion: Fusion | None = None
    embedding_scale: float = 1.0  # Also of embeddings that are given in place of ids.
    layer_inputs: LayerInputs | None = None
    logit_limit: float | None = None  # Logits become limit * tanh(logit / limit).
    quantised_kv: Mapping[int, Quantisation] = field(default_factory=dict)  # By the number in `mixers`.
    room: int = sys.maxsize  # The bytes that `adapters` may take.

    def __post_init__(self) -> None:
        widths = [self.norm.weight.size, self.head.columns, *([self.fusion.projection.rows] if self.fusion else [])]
        widths += [norm.weight.size for it in self._branches() for norm in (it.norm, it.post_norm) if norm]
        for piece in self.pieces:
            widths += [piece.output.rows, *(linear.columns for linear in piece.inputs)]
        require_sizes("the residual stream", *((width, self.width) for width in widths))
        size = self.layer_inputs.norm.weight.size if self.layer_inputs else 0
        pairs = [(piece.gate.rows, size) for piece in self.pieces if isinstance(piece, InputGate)]
        if inputs := self.layer_inputs:
            pairs += [(width, size * len(self.layers)) for width in (inputs.projection.rows, inputs.table.columns)]
            pairs += [(inputs.projection.columns, self.width)]
        require_sizes("the layers' inputs", *pairs)
        if len({piece.window for piece in self.pieces if isinstance(piece, Attention)} - {None}) > 1:
            raise UnsupportedError("windows of several sizes cannot be described")
        if any(linear.adapter for linear in self.outer_linears):
            raise UnsupportedError("an adapter outside the layers cannot be described")

    @property
    def width(self) -> int:
        return self.embedding.columns

    @cached_property
    def pieces(self) -> list[Piece]:
        return [branch.body for branch in self._branches() if not isinstance(branch.body, tuple)]

    @cached_property
    def mixers(self) -> list[Mixer]:
        """Those that keep state, in order."""
        return [it for it in self.pieces if isinstance(it, Mixer) and not (isinstance(it, Attention) and it.source)]

    @cached_property
    def layers_to_last_state(self) -> range:
        """All that a prompt needs. Gemma 4's small models keep no state in nearly half of theirs."""
        keeps = [any(it.body in self.mixers for branch in layer for it in branch.within()) for layer in self.layers]
        return range(len(keeps) - keeps[::-1].index(True))

    @property
    def recurrent(self) -> bool:
        return any(isinstance(mixer, Recurrence) for mixer in self.mixers)

    @property
    def windowed(self) -> bool:
        return any(isinstance(mixer, Attention) and mixer.window for mixer in self.mixers)

    @property
    def outer_linears(self) -> list[Linear]:
        """The projections that are in no layer."""
        return [self.head, *(it.projection for it in (self.fusion, self.layer_inputs) if it)]

    @property
    def outer_norms(self) -> list[Norm]:
        fusion, inputs = self.fusion, self.layer_inputs
        fused = [fusion.embedding_norm, fusion.hidden_norm] if fusion else []
        return [self.norm, *fused, *([inputs.norm] if inputs else [])]

    @property
    def tables(self) -> list[Linear]:
        """What tokens are looked up in."""
        return [self.embedding, self.layer_inputs.table] if self.layer_inputs else [self.embedding]

    def states(self, capacity: int, window_capacity: int, dtype: mx.Dtype) -> list[Shapes]:
        """The arrays of each of `mixers`, when KV has room for that many tokens."""
        return [
            mixer.state(window_capacity if mixer.window else capacity, dtype, self.quantised_kv.get(number))
            if isinstance(mixer, Attention)
            else mixer.state(capacity, dtype)
            for number, mixer in enumerate(self.mixers)
        ]

    @cached_property
    def slots(self) -> dict[Mixer, Slot]:
        slots, first = {}, 0
        for number, arrays in enumerate(self.states(0, 0, mx.float32)):
            slots[self.mixers[number]] = Slot(first, self.quantised_kv.get(number))
            first += len(arrays)
        return slots | {it: slots[it.source] for it in self.pieces if isinstance(it, Attention) and it.source}

    @cached_property
    def adapters(self) -> JoinedAdapters:
        return JoinedAdapters(self.norm.weight.dtype, self.room)

    def _branches(self) -> Iterator[Branch]:
        return (inner for layer in self.layers for branch in layer for inner in branch.within())
