"""The ops that a back end supplies, and the order in which a layer uses them."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from lungfish.engine.architecture.layers import Attention, Dense, Experts, GatedDelta, Layer, Linear, Norm

T = TypeVar("T")


class Ops(Protocol[T]):
    """A `T` holds a row of activations for each token of a step. An op may compute, or only note what is to be done.

    An op whose name starts with `add` gives the residual stream with its result added, and ends a half of a layer:
    no other activations are needed after it. One that a back end lacks raises UnsupportedError.
    """

    def norm(self, x: T, norm: Norm, /) -> T: ...

    def project(self, x: T, linears: Sequence[Linear], /) -> T:
        """Their results side by side."""

    def swiglu(self, x: T, mlp: Dense, /) -> T:
        """All of the MLP but its last projection."""

    def attend(self, projected: T, attention: Attention, layer: int, /) -> T:
        """From the projection of its `inputs` to the input of its `output`. It appends to that layer's state."""

    def gated_delta(self, projected: T, delta: GatedDelta, layer: int, /) -> T:
        """As `attend`."""

    def add_projection(self, stream: T, x: T, linear: Linear, /) -> T: ...

    def add_experts(self, stream: T, x: T, experts: Experts, scores: T, shared: T | None, /) -> T:
        """`scores` are the router's, then the shared expert's gate. `shared` is that expert's result."""


def run_layer(ops: Ops[T], stream: T, layer: Layer, number: int) -> T:
    projected = ops.project(ops.norm(stream, layer.mixer_norm), layer.mixer.inputs)
    match layer.mixer:
        case Attention():
            mixed = ops.attend(projected, layer.mixer, number)
        case GatedDelta():
            mixed = ops.gated_delta(projected, layer.mixer, number)
    stream = ops.add_projection(stream, mixed, layer.mixer.output)

    x = ops.norm(stream, layer.feed_forward_norm)
    match layer.feed_forward:
        case Dense() as mlp:
            return ops.add_projection(stream, ops.swiglu(x, mlp), mlp.down)
        case Experts() as experts:
            if (shared := experts.shared) is None:
                return ops.add_experts(stream, x, experts, ops.project(x, [experts.router]), None)
            scores = ops.project(x, [experts.router, shared.gate])
            shared_result = ops.project(ops.swiglu(x, shared.mlp), [shared.mlp.down])
            return ops.add_experts(stream, x, experts, scores, shared_result)
