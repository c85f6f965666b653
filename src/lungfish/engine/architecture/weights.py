"""Matrices and norms, as a checkpoint has them. Each piece of a description checks its sizes, since kernels do not."""

import math
from dataclasses import dataclass, replace
from typing import Self

import mlx.core as mx
from mlx import nn
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from lungfish.engine import patches
from lungfish.engine.errors import UnsupportedError

_PLAIN = (nn.Linear, nn.Embedding, SwitchLinear, MultiLinear)
_QUANTISED = (nn.QuantizedLinear, nn.QuantizedEmbedding, QuantizedSwitchLinear, QuantizedMultiLinear)
# By name, since importing them brings in mlx-lm's trainer, and transformers with it.
_ADAPTED = (("mlx_lm.tuner.lora", "LoRALinear"), ("mlx_lm.tuner.lora", "LoRASwitchLinear"))


def require_sizes(what: str, *pairs: tuple[object, object]) -> None:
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
    """A matrix with a row for each output, in the checkpoint's form. Experts, or heads, are a stack of them."""

    weight: mx.array
    bias: mx.array | None = None
    quantisation: Quantisation | None = None
    scales: mx.array | None = None
    minima: mx.array | None = None  # What code 0 stands for, in each group of an affine quantisation.
    adapter: "Adapter | None" = None

    @classmethod
    def of(cls, layer: nn.Module) -> Self:
        # By exact class, since a subclass computes something else.
        kind = patches.class_of(layer)
        if (kind.__module__, kind.__name__) in _ADAPTED:
            return replace(cls.of(layer.linear), adapter=Adapter.of(layer))
        if kind in _PLAIN:
            return cls(layer.weight, layer.get("bias"))
        if kind not in _QUANTISED:
            raise UnsupportedError(f"{kind.__name__} is not a plain linear layer")
        if layer.get("global_scale") is not None:
            raise UnsupportedError("a scale for each expert cannot be described")
        quantisation = Quantisation(layer.mode, layer.bits, layer.group_size)
        return cls(layer.weight, layer.get("bias"), quantisation, layer.scales, layer.get("biases"))

    def __post_init__(self) -> None:
        outputs = self.weight.shape[:-1]
        if self.bias is not None:
            require_sizes("a bias", (self.bias.shape, outputs))
        if form := self.quantisation:
            groups = (*outputs, self.columns / form.group_size)
            parts = (self.scales, self.minima) if form.mode == "affine" else (self.scales,)
            require_sizes("a quantised layer", *((None if it is None else it.shape, groups) for it in parts))
        if adapter := self.adapter:
            rank = adapter.down.rows
            shapes = (*outputs[:-1], rank, self.columns), (*outputs, rank)
            require_sizes("an adapter", ((adapter.down.weight.shape, adapter.up.weight.shape), shapes))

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
class Adapter:
    """LoRA: `scale * up(down(x))` is added to a matrix's result."""

    down: Linear
    up: Linear
    scale: float = 1.0

    @classmethod
    def of(cls, layer: nn.Module) -> Self:
        if layer.lora_a.ndim == 3:  # Experts' have a row for each output already.
            return cls(Linear(layer.lora_a), Linear(layer.lora_b), layer.scale)
        return cls(Linear(layer.lora_a.T), Linear(layer.lora_b.T), layer.scale)


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMS norm."""

    weight: mx.array
    epsilon: float

    @classmethod
    def of(cls, norm: nn.Module) -> Self:
        return cls(norm.weight, norm.eps)
