"""Layers that attend to the keys and values of earlier tokens."""

import math
from dataclasses import dataclass
from typing import Self

import mlx.core as mx
from mlx import nn
from mlx_lm.models.rope_utils import Llama3RoPE, ProportionalRoPE, YarnRoPE

from lungfish.engine import patches
from lungfish.engine.architecture.weights import Linear, Norm, Quantisation, require_sizes
from lungfish.engine.errors import UnsupportedError

Shapes = list[tuple[tuple[int, ...], mx.Dtype]]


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
    def of(cls, rope: nn.Module, neighbours: bool = False) -> Self:
        """`neighbours` says whether the layer that it is for pairs those instead."""
        if type(rope) not in (nn.RoPE, Llama3RoPE, YarnRoPE, ProportionalRoPE) or rope.traditional != neighbours:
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
    """Causal. Its input is projected to queries, then any keys, and then any values."""

    query: Linear
    key: Linear | None  # None if it has a `source`.
    value: Linear | None  # If None, the values are the keys from before their norm and rotation.
    output: Linear
    heads: int
    kv_heads: int
    scale: float
    rotary: Rotary | None
    query_norm: Norm | None = None  # These three are of each head.
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    gated: bool = False  # Whether each head's query is followed by a gate for its output.
    window: int | None = None  # The most tokens that a query sees, its own included.
    sinks: mx.array | None = None  # For each head: the score of a key that all queries see, and whose value is zero.
    source: "Attention | None" = None  # The earlier layer whose keys and values it reads.

    def __post_init__(self) -> None:
        size, owner = self.head_size, self.source or self
        require_sizes(
            "attention",
            (self.query.rows, self.heads * size * (2 if self.gated else 1)),
            *((linear.rows, self.kv_heads * size) for linear in self.inputs[1:]),
            (self.output.columns, self.heads * size),
            (self.heads % self.kv_heads, 0),
            (max(self.rotary.size if self.rotary else 0, size), size),  # No more than a head is rotated.
            *((norm.weight.shape, (size,)) for norm in (self.query_norm, self.key_norm, self.value_norm) if norm),
            *([] if self.sinks is None else [(self.sinks.shape, (self.heads,))]),
            ((self.kv_heads, size, self.window), (owner.kv_heads, owner.head_size, owner.window)),
        )
        if (self.key is None) != bool(self.source) or owner.source:
            raise UnsupportedError("attention needs either keys of its own or a layer that has them")

    @property
    def head_size(self) -> int:
        return self.output.columns // self.heads

    @property
    def inputs(self) -> tuple[Linear, ...]:
        return tuple(linear for linear in (self.query, self.key, self.value) if linear)

    def state(self, capacity: int, dtype: mx.Dtype, form: Quantisation | None = None) -> Shapes:
        """Its keys and its values. Quantised, each is codes, scales and minima."""
        tokens, size = (1, self.kv_heads, capacity), self.head_size
        if form is None:
            return [((*tokens, size), dtype)] * 2
        return [((*tokens, size * form.bits // 32), mx.uint32), *[((*tokens, size // form.group_size), dtype)] * 2] * 2


@dataclass(frozen=True, eq=False)
class LatentAttention:
    """A token keeps one latent and one rotated key, for all heads. Neither is ever expanded into a head's own.

    Instead each head's query is taken into the latents' space, and what it reads there is taken out again. A head's
    query is `absorb.columns` plain features, and then those that are rotated.
    """

    compress_query: Linear
    query_norm: Norm
    query: Linear
    compress: Linear  # To the latent, and then the key that is rotated.
    latent_norm: Norm
    absorb: Linear  # These two have a matrix for each head.
    expand: Linear
    output: Linear
    scale: float
    rotary: Rotary  # Its pairs are neighbours: feature 2i pairs with 2i + 1.

    def __post_init__(self) -> None:
        require_sizes(
            "latent attention",
            *((size, self.compress_query.rows) for size in (self.query_norm.weight.size, self.query.columns)),
            (self.query.rows, self.heads * (self.absorb.columns + self.rotary.size)),
            (self.compress.rows, self.latent_size + self.rotary.size),
            *((size, self.latent_size) for size in (self.absorb.rows, self.expand.columns)),
            (self.expand.stack, self.heads),
            (self.output.columns, self.heads * self.expand.rows),
        )

    @property
    def heads(self) -> int:
        return self.absorb.stack

    @property
    def latent_size(self) -> int:
        return self.latent_norm.weight.size

    @property
    def inputs(self) -> tuple[Linear, ...]:
        return self.compress_query, self.compress

    def state(self, capacity: int, dtype: mx.Dtype) -> Shapes:
        """Its latents and its rotated keys."""
        return [((1, 1, capacity, size), dtype) for size in (self.latent_size, self.rotary.size)]
