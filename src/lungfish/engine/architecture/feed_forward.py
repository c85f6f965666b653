"""Layers that take each token by itself."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import mlx.core as mx
from mlx import nn

from lungfish.engine.architecture.weights import Linear, Norm, require_sizes
from lungfish.engine.errors import UnsupportedError


class Activation(IntEnum):
    """Of a gate g and an up projection u. Kernels know them by these numbers."""

    SILU = 1  # silu(g) * u
    GELU = 2  # gelu(g) * u, in the form with tanh
    CLAMPED = 3  # g * sigmoid(1.702 * g) * (u + 1), where g is at most 7 and u is within 7 of zero
    SQUARED_RELU = 4  # max(u, 0) squared, with no gate


@dataclass(frozen=True, eq=False)
class Dense:
    """down(activation(gate(x), up(x)))"""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation = Activation.SILU

    @classmethod
    def of(cls, mlp: nn.Module, activation: Activation = Activation.SILU) -> Self:
        gate = Linear.of(mlp.gate_proj) if "gate_proj" in mlp else None
        return cls(gate, Linear.of(mlp.up_proj), Linear.of(mlp.down_proj), activation)

    def __post_init__(self) -> None:
        shapes = [(it.stack, it.rows, it.columns) for it in self.inputs]
        require_sizes("an MLP", *((shape, (self.down.stack, self.down.columns, self.down.rows)) for shape in shapes))
        if (self.gate is None) != (self.activation == Activation.SQUARED_RELU):
            raise UnsupportedError("an MLP's activation does not suit its projections")

    @property
    def inputs(self) -> tuple[Linear, ...]:
        return (self.gate, self.up) if self.gate else (self.up,)

    @property
    def output(self) -> Linear:
        return self.down


@dataclass(frozen=True, eq=False)
class Router:
    """A token takes its `chosen` best experts, and the lower number among equals.

    Their weights are the softmax of all the scores. With a `correction` they are the scores' sigmoids instead, and it
    is added to those for the choice alone.
    """

    scores: Linear
    chosen: int
    renormalises: bool  # Whether the chosen weights are scaled to sum to one.
    correction: mx.array | None = None
    gains: mx.array | None = None  # For each expert: what its weight is multiplied by at the end.
    norm: Norm | None = None  # What it takes of its branch's input, in place of the branch's own norm.

    def __post_init__(self) -> None:
        require_sizes(
            "a router",
            (max(1, min(self.chosen, self.count)), self.chosen),
            *((array.shape, (self.count,)) for array in (self.correction, self.gains) if array is not None),
            *([(self.norm.weight.size, self.scores.columns)] if self.norm else []),
        )

    @property
    def count(self) -> int:
        return self.scores.rows


@dataclass(frozen=True, eq=False)
class Experts:
    router: Router
    stack: Dense
    shared: Dense | None = None  # Every token takes it,
    shared_gate: Linear | None = None  # weighted by the sigmoid of this.

    def __post_init__(self) -> None:
        width = self.output.rows
        pairs = [(self.output.stack, self.router.count), (self.router.scores.columns, width)]
        pairs += [(self.shared.output.rows, width)] if self.shared else []
        pairs += [(self.shared_gate.columns, width), (self.shared_gate.rows, 1)] if self.shared_gate else []
        require_sizes("a layer of experts", *pairs)

    @property
    def inputs(self) -> tuple[Linear, ...]:
        return self.stack.inputs

    @property
    def output(self) -> Linear:
        return self.stack.down


@dataclass(frozen=True, eq=False)
class InputGate:
    """output(gelu(gate(x)) * the layer's own input), for a decoder that has `LayerInputs`."""

    gate: Linear
    output: Linear

    def __post_init__(self) -> None:
        require_sizes("a layer's input", (self.output.columns, self.gate.rows))

    @property
    def inputs(self) -> tuple[Linear, ...]:
        return (self.gate,)
