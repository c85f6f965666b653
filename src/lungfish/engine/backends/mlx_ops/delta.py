"""A gated delta layer, as a pure function of its input and its state."""

from functools import partial

import mlx.core as mx
from mlx_lm.models.gated_delta import gated_delta_update

from lungfish.engine.architecture.recurrence import GatedDelta
from lungfish.engine.backends.mlx_ops.merging import Room
from lungfish.engine.backends.mlx_ops.products import Projections

_LENGTH_EPSILON = 1e-6  # Added to a query's or a key's squared length.


@partial(mx.compile, shapeless=True)
def _convolution(inputs: list[mx.array], weights: list[mx.array]) -> mx.array:
    """With its SiLU, in one kernel."""
    terms = [x.astype(mx.float32) * weight for x, weight in zip(inputs, weights, strict=True)]
    total = sum(terms[1:], terms[0])
    return (total * mx.sigmoid(total)).astype(inputs[0].dtype)


@partial(mx.compile, shapeless=True)
def _gated(x: mx.array, gate: mx.array) -> mx.array:
    gate = gate.astype(mx.float32)
    return (gate * mx.sigmoid(gate) * x.astype(mx.float32)).astype(x.dtype)


class DeltaOps:
    def __init__(self, delta: GatedDelta, dtype: mx.Dtype, room: Room) -> None:
        self._delta = delta
        self._inputs = Projections(delta.inputs, dtype, room)
        self._output = Projections([delta.output], dtype, room)
        self._keys_end = 2 * delta.key_heads * delta.key_size
        self._taps = [mx.contiguous(delta.convolution[:, tap, 0]) for tap in range(delta.taps)]
        self._key_taps = [tap[: self._keys_end].reshape(2, 1, 1, -1) for tap in self._taps]
        self._value_taps = [tap[self._keys_end :] for tap in self._taps]
        self._to_unit_length = mx.full(delta.key_size, delta.key_size**-0.5, dtype)
        mx.eval(self._taps, self._key_taps, self._value_taps, self._to_unit_length)

    def __call__(self, x: mx.array, past: mx.array, matrices: mx.array) -> list[mx.array]:
        """Gives the layer's result, the two arrays of the state after it, and then what `replay` takes."""
        delta, count, length = self._delta, len(past), len(x) // len(past)
        qkv, gate, strength, step = self._inputs(x)
        window = mx.concatenate([past, qkv.reshape(count, length, -1)], axis=1)
        pairs, values = self._convolved(window, length)
        pairs = pairs.reshape(2 * count, length, delta.key_heads, delta.key_size)
        queries, keys = mx.split(mx.fast.rms_norm(pairs, self._to_unit_length, _LENGTH_EPSILON / delta.key_size), 2)
        values = values.reshape(count, length, delta.value_heads, delta.value_size)
        # mlx-lm picks the kernel: its own on Metal, and elsewhere the one that the back end has given it.
        rates = step.reshape(count, length, -1), strength.reshape(count, length, -1)
        mixed, matrices = gated_delta_update(queries, keys, values, *rates, delta.log_rates, delta.step_bias, matrices)
        # The queries were not divided by the root of their size. The norm undoes that, given an epsilon to match.
        mixed = mx.fast.rms_norm(mixed, delta.norm.weight, delta.norm.epsilon * delta.key_size)
        [result], past = self._output(_gated(mixed.reshape(gate.shape), gate)), window[:, length:]
        if length > 1:  # The view would keep every token's input alive, and so would a copy that is left lazy.
            past = mx.contiguous(past)
            result = mx.depends(result, past)
        return [result, past, matrices, window, keys, values, *rates]

    def replay(self, right: mx.array, last: mx.array, matrices: mx.array, *inputs: mx.array) -> list[mx.array]:
        """The state after only the tokens that are `right`. `last` indexes the convolution's inputs to keep."""
        delta, (window, keys, *rest) = self._delta, inputs
        _, matrices = gated_delta_update(keys, keys, *rest, delta.log_rates, delta.step_bias, matrices, right)
        return [mx.take_along_axis(window, last, axis=1), matrices]

    def _convolved(self, window: mx.array, length: int) -> tuple[mx.array, mx.array]:
        """All queries followed by all keys, and the values. Each is contiguous, or the next kernel would copy it."""

        def convolved(inputs: mx.array, taps: list[mx.array]) -> mx.array:
            result: mx.array = _convolution([inputs[..., at : at + length, :] for at in range(len(taps))], taps)
            return result

        if len(window) * length == 1:
            pairs, values = mx.split(convolved(window, self._taps), [self._keys_end], axis=-1)
            return pairs, values
        pairs, values = mx.split(window, [self._keys_end], axis=-1)
        pairs = mx.unflatten(pairs, -1, (2, -1)).transpose(2, 0, 1, 3)
        return convolved(pairs, self._key_taps), convolved(values, self._value_taps)
