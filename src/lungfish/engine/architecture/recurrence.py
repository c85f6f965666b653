"""Layers in which each value head keeps a matrix of a fixed size, which a query reads."""

from dataclasses import dataclass

import mlx.core as mx

from lungfish.engine.architecture.attention import Shapes
from lungfish.engine.architecture.weights import Linear, Norm, require_sizes


@dataclass(frozen=True, eq=False)
class Recurrence:
    """Queries, keys and values are the channels of a short causal convolution, which SiLU follows.

    At each token a head's matrix decays by exp(-exp(log_rates) * step), where step = softplus(its input + step_bias).
    """

    inputs: tuple[Linear, ...]
    output: Linear
    convolution: mx.array  # (channels, taps, 1)
    log_rates: mx.array
    step_bias: mx.array
    norm: Norm
    key_heads: int
    key_size: int

    def __post_init__(self) -> None:
        require_sizes(
            "a recurrent layer",
            (self.output.columns, self.value_heads * self.value_size),
            (self.convolution.shape, (self.channels, self.taps, 1)),
            (self.value_heads % self.key_heads, 0),
            (self.step_bias.size, self.value_heads),
        )

    @property
    def value_heads(self) -> int:
        return self.log_rates.size

    @property
    def value_size(self) -> int:
        return self.output.columns // self.value_heads

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.output.columns

    @property
    def taps(self) -> int:
        return self.convolution.shape[1]

    def state(self, capacity: int, dtype: mx.Dtype) -> Shapes:
        """The convolution's last inputs, and the heads' matrices."""
        matrices = 1, self.value_heads, self.value_size, self.key_size
        return [((1, self.taps - 1, self.channels), dtype), (matrices, mx.float32)]


@dataclass(frozen=True, eq=False)
class GatedDelta(Recurrence):
    """The matrix is corrected towards each key's value, with a strength that is a sigmoid.

    Its `inputs` give the channels (queries, keys, values), the output's gates, the strengths and the steps. Queries and
    keys are scaled to length one. What a head reads passes `norm`, and then the SiLU of its gate.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        rows = [self.channels, self.output.columns, self.value_heads, self.value_heads]
        found = [linear.rows for linear in self.inputs]
        require_sizes("a gated delta layer", (found, rows), (self.norm.weight.size, self.value_size))


@dataclass(frozen=True, eq=False)
class StateSpace(Recurrence):
    """Mamba 2. The matrix gains each key's value, times the step. In its terms x is the value, B the key, C the query.

    Its `inputs` give the output's gates, the channels (values, keys, queries) and the steps. What a head reads, plus
    `skip` times its value, passes the SiLU of its gate. `norm` then takes the heads of each key head together.
    """

    convolution_bias: mx.array
    skip: mx.array
    step_limits: tuple[float, float]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(
            "a state-space layer",
            (sum(linear.rows for linear in self.inputs), self.output.columns + self.channels + self.value_heads),
            (self.norm.weight.size, self.output.columns),
            (self.convolution_bias.size, self.channels),
            (self.skip.size, self.value_heads),
        )
