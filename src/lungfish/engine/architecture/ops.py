"""The ops that a back end supplies, and the order in which a layer uses them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from lungfish.engine.architecture.attention import Attention, LatentAttention
from lungfish.engine.architecture.feed_forward import Activation, Dense, Experts, InputGate, Router
from lungfish.engine.architecture.layers import Branch, Decoder, Slot
from lungfish.engine.architecture.recurrence import Recurrence
from lungfish.engine.architecture.weights import Linear, Norm

T = TypeVar("T")
R = TypeVar("R")


class Ops(Protocol[T, R]):
    """An op may compute, or only note what is to be done. One that a back end lacks raises UnsupportedError.

    A `T` holds a row of activations for each token of a step, or for each of the choices in an `R`, which says what
    experts each token takes. An op adds its result `onto` activations in place if it is given any, and gives those.
    """

    stream: T
    layer_inputs: T  # Those of all the layers, side by side.

    def columns(self, x: T, first: int, count: int, /) -> T:
        """A view. It is never the input of `project` or `inner`."""

    def norm(self, x: T, norm: Norm, onto: T | None = None, scale: float = 1.0, /) -> T:
        """`scale` multiplies the sum."""

    def project(self, x: T, linears: Sequence[Linear], onto: T | None = None, routes: R | None = None, /) -> T:
        """Their results side by side, without their adapters. With `routes` they are stacks of experts."""

    def project_heads(self, x: T, stack: Linear, /) -> T:
        """A row is cut into a head for each matrix, which takes that head's first columns."""

    def activate(self, activation: Activation, gate: T | None, up: T, /) -> T: ...

    def inner(self, x: T, mlp: Dense, routes: R | None, /) -> T:
        """`project` to its inputs and then `activate`, which a back end may do at once."""

    def route(self, scores: T, router: Router, /) -> R: ...

    def combine(self, results: T, routes: R, shared: tuple[T, T] | None, onto: T | None, /) -> T:
        """The weighted sum of each token's choices. `shared` is one more result, and the gate of its sigmoid weight."""

    def attend(self, projected: T, attention: Attention, slot: Slot, /) -> T:
        """From the projection of its `inputs` to the input of its `output`. It appends any keys of its own."""

    def attend_latent(self, absorbed: T, queries: T, compressed: T, attention: LatentAttention, slot: Slot, /) -> T:
        """From the results of `absorb`, `query` and `compress` to the input of `expand`."""

    def recur(self, projected: T, recurrence: Recurrence, slot: Slot, /) -> T:
        """As `attend`."""

    def release(self) -> None:
        """No activations but `stream` and `layer_inputs` are needed from here on."""


def run_layer(ops: Ops[T, R], decoder: Decoder, number: int) -> None:
    for branch in decoder.layers[number]:
        _Layer(ops, decoder, number).branch(ops.stream, branch, onto=ops.stream)
        ops.release()


def activated(ops: Ops[T, R], projected: T, mlp: Dense) -> T:
    """From the projection of its `inputs`."""
    size = mlp.up.rows
    gate = ops.columns(projected, 0, size) if mlp.gate else None
    return ops.activate(mlp.activation, gate, ops.columns(projected, size if mlp.gate else 0, size))


@dataclass(frozen=True)
class _Layer(Generic[T, R]):
    ops: Ops[T, R]
    decoder: Decoder
    number: int

    def branch(self, x: T, branch: Branch, onto: T | None) -> T:
        if branch.post_norm is None:
            return self._body(x, branch, onto)
        return self.ops.norm(self._body(x, branch, None), branch.post_norm, onto, branch.scale)

    def _body(self, before_norm: T, branch: Branch, onto: T | None) -> T:
        ops, body = self.ops, branch.body
        x = ops.norm(before_norm, branch.norm) if branch.norm else before_norm
        match body:
            case tuple():
                for inner in body[:-1]:
                    onto = self.branch(x, inner, onto)
                return self.branch(x, body[-1], onto)
            case Experts():
                return self._experts(x, ops.norm(before_norm, body.router.norm) if body.router.norm else x, body, onto)
            case Dense():
                return self._mlp(x, body, onto)
            case Attention():
                mixed = ops.attend(self._project(x, body.inputs), body, self.decoder.slots[body])
            case LatentAttention():
                mixed = self._attend_latent(self._project(x, body.inputs), body)
            case Recurrence():
                mixed = ops.recur(self._project(x, body.inputs), body, self.decoder.slots[body])
            case InputGate():
                own = ops.columns(ops.layer_inputs, self.number * body.gate.rows, body.gate.rows)
                mixed = ops.activate(Activation.GELU, self._project(x, body.inputs), own)
        return self._project(mixed, (body.output,), onto)

    def _project(self, x: T, linears: tuple[Linear, ...], onto: T | None = None, routes: R | None = None) -> T:
        result = self.ops.project(x, linears, onto, routes)
        if adapter := self.decoder.adapters.of(linears):
            self.ops.project(self.ops.project(x, [adapter.down], None, routes), [adapter.up], result, routes)
        return result

    def _mlp(self, x: T, mlp: Dense, onto: T | None = None, routes: R | None = None) -> T:
        if self.decoder.adapters.of(mlp.inputs):
            inner = activated(self.ops, self._project(x, mlp.inputs, None, routes), mlp)
        else:
            inner = self.ops.inner(x, mlp, routes)
        return self._project(inner, (mlp.down,), onto, routes)

    def _experts(self, x: T, scored: T, experts: Experts, onto: T | None) -> T:
        ops, router, gate = self.ops, experts.router, experts.shared_gate
        scores = self._project(scored, (router.scores, gate) if gate else (router.scores,))
        shared = None
        if experts.shared and gate:
            shared = self._mlp(x, experts.shared), ops.columns(scores, router.count, 1)
        elif experts.shared:
            onto = self._mlp(x, experts.shared, onto)
        routes = ops.route(scores, router)
        return ops.combine(self._mlp(x, experts.stack, None, routes), routes, shared, onto)

    def _attend_latent(self, projected: T, attention: LatentAttention) -> T:
        ops, rank = self.ops, attention.compress_query.rows
        queries = self._project(ops.norm(ops.columns(projected, 0, rank), attention.query_norm), (attention.query,))
        compressed = ops.columns(projected, rank, attention.compress.rows)
        absorbed = ops.project_heads(queries, attention.absorb)
        attended = ops.attend_latent(absorbed, queries, compressed, attention, self.decoder.slots[attention])
        return ops.project_heads(attended, attention.expand)
