"""What of a description these ops compute. All else is refused, so a field that is added later cannot be ignored."""

from dataclasses import fields, is_dataclass

import mlx.core as mx

from lungfish.engine.architecture.attention import Attention, Rotary
from lungfish.engine.architecture.feed_forward import Dense, Experts, Router
from lungfish.engine.architecture.layers import Branch, Decoder, Fusion, Mixer
from lungfish.engine.architecture.recurrence import GatedDelta
from lungfish.engine.architecture.weights import Adapter, Linear, Norm, Quantisation
from lungfish.engine.errors import UnsupportedError

# By exact class. A field that is not named must have its default, and one without a "?" must not be None.
_COMPUTED: dict[type, str] = {
    Decoder: "embedding layers norm head fusion? quantised_kv",
    Fusion: "embedding_norm hidden_norm projection",
    Branch: "norm body",
    Attention: "query key value output heads kv_heads scale rotary query_norm? key_norm? gated",
    Rotary: "frequencies gain sections",
    GatedDelta: "inputs output convolution log_rates step_bias norm key_heads key_size",
    Dense: "gate up down",
    Experts: "router stack shared? shared_gate?",
    Router: "scores chosen renormalises",
    Linear: "weight bias? quantisation? scales? minima? adapter?",
    Adapter: "down up scale",
    Quantisation: "mode bits group_size",
    Norm: "weight epsilon",
}


def require_ops(decoder: Decoder) -> None:
    """Raises UnsupportedError, with the first thing that has no op."""
    _require_fields(decoder)
    for layer in decoder.layers:
        match [branch.body for branch in layer]:
            case [mixer, Dense() | Experts()] if isinstance(mixer, Mixer):
                continue
        raise _lacking("a layer that is not one mixer and then one feed-forward")
    for experts in (piece for piece in decoder.pieces if isinstance(piece, Experts)):
        if any(linear.bias is not None for linear in (*experts.inputs, experts.output)):
            raise _lacking("experts with biases")
        if bool(experts.shared) != bool(experts.shared_gate):
            raise _lacking("a shared expert without a gate")


def _require_fields(part: object) -> None:
    if isinstance(part, list | tuple):
        for each in part:
            _require_fields(each)
    elif is_dataclass(part):
        kind = type(part)
        if kind not in _COMPUTED:
            raise _lacking(kind.__name__)
        names = _COMPUTED[kind].split()
        for field in fields(part):
            value = getattr(part, field.name)
            if field.name in names and value is None:
                raise _lacking(f"{kind.__name__} without `{field.name}`")
            if field.name in names or f"{field.name}?" in names:
                _require_fields(value)
            elif isinstance(value, mx.array) or value != field.default:
                raise _lacking(f"{kind.__name__} with this `{field.name}`")


def _lacking(what: str) -> UnsupportedError:
    return UnsupportedError(f"the fast path on MLX's own ops does not compute {what}")
