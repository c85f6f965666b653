"""What a decoder is made of. Each piece checks that its sizes agree, since kernels do not."""

import math
from dataclasses import dataclass
from typing import Self

import mlx.core as mx
from mlx import nn
from mlx_lm.models.rope_utils import Llama3RoPE, YarnRoPE
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from lungfish.engine import patches
from lungfish.engine.errors import UnsupportedError

_PLAIN = (nn.Linear, nn.Embedding, SwitchLinear)
_QUANTISED = (nn.QuantizedLinear, nn.QuantizedEmbedding, QuantizedSwitchLinear)


def _require_sizes(what: str, *pairs: tuple[object, object]) -> None:
    for found, wanted in pairs:
        if found != wanted:
            raise UnsupportedError(f"{what} has a size of {found} where {wanted} is needed")


@dataclass(frozen=True)
class Quantisation:
    mode: str
    bits: int
    group_size: int


@dataclass(frozen=True, eq=False)
class Linear:
    """A matrix with a row for each output, in the checkpoint's form. Experts are a stack of them."""

    weight: mx.array
    bias: mx.array | None = None
    quantisation: Quantisation | None = None
    scales: mx.array | None = None
    minima: mx.array | None = None  # What code 0 stands for, in each group of an affine quantisation.

    @classmethod
    def of(cls, layer: nn.Module) -> Self:
        # By exact class, since a subclass or an adapter computes something else.
        if (kind := patches.class_of(layer)) in _PLAIN:
            return cls(layer.weight, layer.get("bias"))
        if kind not in _QUANTISED:
            raise UnsupportedError(f"{kind.__name__} is not a plain linear layer")
        quantisation = Quantisation(layer.mode, layer.bits, layer.group_size)
        return cls(layer.weight, layer.get("bias"), quantisation, layer.scales, layer.get("biases"))

    def __post_init__(self) -> None:
        outputs = self.weight.shape[:-1]
        if self.bias is not None:
            _require_sizes("a bias", (self.bias.shape, outputs))
        if form := self.quantisation:
            groups = (*outputs, self.columns / form.group_size)
            parts = (self.scales, self.minima) if form.mode == "affine" else (self.scales,)
            _require_sizes("a quantised layer", *((None if it is None else it.shape, groups) for it in parts))

    @property
    def rows(self) -> int:
        return self.weight.shape[-2]

    @property
    def columns(self) -> int:
        width = self.weight.shape[-1]
        return width * 32 // self.quantisation.bits if self.quantisation else width

    @property
    def stack(self) -> int:
        return math.prod(self.weight.shape[:-2])


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMS norm."""

    weight: mx.array
    epsilon: float

    @classmethod
    def of(cls, norm: nn.Module) -> Self:
        return cls(norm.weight, norm.eps)


def axes_of(pairs: int, sections: tuple[int, int]) -> list[int]:
    """The position that turns each pair: 0 is time, and an image's rows and columns take turns with it at first."""
    return [pair % 3 if pair < 3 * (pairs, *sections)[pair % 3] else 0 for pair in range(pairs)]


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotates the first `size` features of a head. Feature i pairs with i + size / 2."""

    frequencies: mx.array  # For each pair, in radians a position.
    gain: float = 1.0
    sections: tuple[int, int] = (0, 0)  # How many pairs follow an image's rows, and its columns.

    @classmethod
    def of(cls, rope: nn.Module) -> Self:
        if type(rope) not in (nn.RoPE, Llama3RoPE, YarnRoPE) or rope.traditional:
            raise UnsupportedError(f"this form of {type(rope).__name__} cannot be described")
        if type(rope) is nn.RoPE:
            pairs = rope.dims // 2
            # base ** (-i / pairs), for each pair i.
            return cls(mx.exp(mx.arange(0, -pairs, -1, mx.float32) * (math.log(rope.base) / pairs)) * rope.scale)
        return cls(mx.reciprocal(patches.periods_of(rope)), getattr(rope, "mscale", 1.0))

    @property
    def size(self) -> int:
        return 2 * self.frequencies.size


@dataclass(frozen=True, eq=False)
class Attention:
    """Causal, over every earlier token. If it is `gated`, each head's query is followed by a gate for its output."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int
    kv_heads: int
    scale: float
    rotary: Rotary
    head_norms: tuple[Norm, Norm] | None = None  # Of each query and key.
    gated: bool = False

    def __post_init__(self) -> None:
        size = self.head_size
        _require_sizes(
            "attention",
            (self.query.rows, self.heads * size * (2 if self.gated else 1)),
            (self.key.rows, self.kv_heads * size),
            (self.value.rows, self.kv_heads * size),
            (self.output.columns, self.heads * size),
            (self.heads % self.kv_heads, 0),
            (max(self.rotary.size, size), size),  # No more than a head is rotated.
            *((norm.weight.shape, (size,)) for norm in self.head_norms or ()),
        )

    @property
    def head_size(self) -> int:
        return self.key.rows // self.kv_heads

    @property
    def inputs(self) -> tuple[Linear, ...]:
        return self.query, self.key, self.value

    def state(self, capacity: int, dtype: mx.Dtype) -> list[tuple[tuple[int, ...], mx.Dtype]]:
        """Its keys and its values."""
        return [((1, self.kv_heads, capacity, self.head_size), dtype)] * 2


@dataclass(frozen=True, eq=False)
class GatedDelta:
    """Linear attention. Each value head keeps a matrix, which decays and is corrected towards each key's value.

    Queries, keys and values pass a short causal convolution and SiLU, and queries and keys are scaled to length one.
    A head's decay is exp(-exp(log_rates) * softplus(step + step_bias)), and its correction's strength a sigmoid.
    """

    qkv: Linear
    gate: Linear  # Of the output, after `norm`.
    strength: Linear
    step: Linear
    output: Linear
    convolution: mx.array  # (channels, taps, 1)
    log_rates: mx.array
    step_bias: mx.array
    norm: Norm
    key_heads: int
    key_size: int

    def __post_init__(self) -> None:
        heads, values = self.value_heads, self.value_heads * self.value_size
        _require_sizes(
            "a gated delta layer",
            (self.qkv.rows, 2 * self.key_heads * self.key_size + values),
            (self.gate.rows, values),
            (self.output.columns, values),
            (self.convolution.shape, (self.qkv.rows, self.taps, 1)),
            (heads % self.key_heads, 0),
            *((count, heads) for count in (self.step.rows, self.log_rates.size, self.step_bias.size)),
        )

    @property
    def value_heads(self) -> int:
        return self.strength.rows

    @property
    def value_size(self) -> int:
        return self.norm.weight.size

    @property
    def taps(self) -> int:
        return self.convolution.shape[1]

    @property
    def inputs(self) -> tuple[Linear, ...]:
        return self.qkv, self.gate, self.strength, self.step

    def state(self, capacity: int, dtype: mx.Dtype) -> list[tuple[tuple[int, ...], mx.Dtype]]:
        """The convolution's last inputs, and the heads' matrices."""
        matrices = 1, self.value_heads, self.value_size, self.key_size
        return [((1, self.taps - 1, self.qkv.rows), dtype), (matrices, mx.float32)]


@dataclass(frozen=True, eq=False)
class Dense:
    """down(silu(gate(x)) * up(x))"""

    gate: Linear
    up: Linear
    down: Linear

    @classmethod
    def of(cls, mlp: nn.Module) -> Self:
        return cls(*map(Linear.of, (mlp.gate_proj, mlp.up_proj, mlp.down_proj)))

    def __post_init__(self) -> None:
        shapes = [(it.stack, it.rows, it.columns) for it in (self.gate, self.up)]
        _require_sizes("an MLP", *((shape, (self.down.stack, self.down.columns, self.down.rows)) for shape in shapes))

    @property
    def width(self) -> int:
        return self.down.rows


@dataclass(frozen=True, eq=False)
class SharedExpert:
    """Every token takes it, weighted by the sigmoid of `gate`."""

    mlp: Dense
    gate: Linear


@dataclass(frozen=True, eq=False)
class Experts:
    """A token takes its `chosen` best, weighted by the router's softmax. If it `renormalises`, those sum to one."""

    router: Linear
    stack: Dense
    chosen: int
    renormalises: bool
    shared: SharedExpert | None = None

    def __post_init__(self) -> None:
        count = self.router.rows
        possible = max(1, min(self.chosen, count))
        pairs = [(self.stack.down.stack, count), (possible, self.chosen), (self.router.columns, self.width)]
        if shared := self.shared:
            pairs += [(shared.mlp.width, self.width), (shared.gate.columns, self.width), (shared.gate.rows, 1)]
        _require_sizes("a layer of experts", *pairs)

    @property
    def width(self) -> int:
        return self.stack.width


Mixer = Attention | GatedDelta
FeedForward = Dense | Experts


@dataclass(frozen=True, eq=False)
class Layer:
    """Each half takes a norm of the residual stream, and adds its result to the stream."""

    mixer_norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: FeedForward


@dataclass(frozen=True, eq=False)
class Fusion:
    """An MTP head's first stream: the projection of a token's normed embedding and the normed state before it."""

    embedding_norm: Norm
    hidden_norm: Norm
    projection: Linear

    def __post_init__(self) -> None:
        sizes = 2 * self.embedding_norm.weight.size, 2 * self.hidden_norm.weight.size, self.projection.columns
        _require_sizes("a head's input", *((size, 2 * self.projection.rows) for size in sizes))


@dataclass(frozen=True, eq=False)
class Decoder:
    embedding: Linear
    layers: list[Layer]
    norm: Norm
    head: Linear
    fusion: Fusion | None = None

    def __post_init__(self) -> None:
        widths = [self.norm.weight.size, self.head.columns, *([self.fusion.projection.rows] if self.fusion else [])]
        for layer in self.layers:
            widths += [layer.mixer_norm.weight.size, layer.feed_forward_norm.weight.size, layer.feed_forward.width]
            widths += [layer.mixer.output.rows, *(linear.columns for linear in layer.mixer.inputs)]
        _require_sizes("the residual stream", *((width, self.width) for width in widths))

    @property
    def width(self) -> int:
        return self.embedding.columns

    @property
    def recurrent(self) -> bool:
        return any(isinstance(layer.mixer, GatedDelta) for layer in self.layers)

    @property
    def outer_linears(self) -> list[Linear]:
        """The projections that are in no layer."""
        return [self.head, self.fusion.projection] if self.fusion else [self.head]
