"""MLPs and experts. They take and give a row for each token."""

from functools import partial

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from lungfish.engine.architecture.feed_forward import Dense, Experts
from lungfish.engine.architecture.weights import Linear
from lungfish.engine.backends.mlx_ops.merging import can_join, halves, stacked
from lungfish.engine.backends.mlx_ops.products import Projections, gathered_product, product

# Sorting by expert costs ops, and pays only where several tokens take the same one.
_MOST_UNSORTED = 32


@partial(mx.compile, shapeless=True)
def _swiglu(gate: mx.array, up: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * up


class DenseOps:
    def __init__(self, mlp: Dense, room: int) -> None:
        self._inputs = Projections(mlp.inputs, room)
        self._down = mlp.down

    def __call__(self, x: mx.array) -> mx.array:
        return product(_swiglu(*self._inputs(x)), self._down)


class ExpertOps:
    """Gates and ups are one stack. A shared expert of the same form joins it, as one more that every token takes."""

    def __init__(self, experts: Experts, room: int) -> None:
        routed, shared = experts.stack, experts.shared
        self._router = router = experts.router
        self._scores = Projections([it for it in (router.scores, experts.shared_gate) if it], room)
        mlps = [routed, shared] if shared else [routed]
        joinable = can_join(_inputs(mlps), room) and can_join([mlp.down for mlp in mlps], room)
        self._folded = bool(shared) and joinable and router.chosen < router.count
        self._apart = DenseOps(mlps.pop(), room) if shared and not self._folded else None
        self._both = stacked(_inputs(mlps)) if can_join(_inputs(mlps), room) else None
        self._gate, self._up = halves(self._both) if self._both else routed.inputs
        self._down = stacked([mlp.down for mlp in mlps])

    def __call__(self, x: mx.array) -> mx.array:
        scores, *shared_gate = self._scores(x)
        chosen, weights = self._route(scores)
        results = (self._unsorted if len(x) <= _MOST_UNSORTED else self._sorted)(x[:, None], chosen)
        if self._folded:
            shared, results = results[:, 0], results[:, 1:]
        elif self._apart:
            shared = self._apart(x)
        routed = (results * weights[..., None]).sum(axis=1)
        return routed + mx.sigmoid(shared_gate[0]) * shared if shared_gate else routed

    def _route(self, scores: mx.array) -> tuple[mx.array, mx.array]:
        """Each token's experts, after the shared one if that is in the stack, and the weights of the others."""
        count, k = self._router.count, self._router.chosen
        if not self._router.renormalises:
            scores = mx.softmax(scores, axis=-1, precise=True)
        ranked = mx.argpartition(scores, count - k, axis=-1)
        chosen = ranked[:, -k:]
        weights = mx.take_along_axis(scores, chosen, axis=-1)
        if self._router.renormalises:
            weights = mx.softmax(weights, axis=-1, precise=True)
        if self._folded:  # It takes a loser's place. Unlike a concatenation, that compiles into the next kernel.
            chosen = mx.where(_constant(np.arange(k + 1)) == 0, count, ranked[:, -k - 1 :])
        return chosen, weights

    def _unsorted(self, x: mx.array, chosen: mx.array) -> mx.array:
        """Indices that depend only on the shapes are made on the host, once for a compiled step."""
        tokens, k = chosen.shape
        own = np.repeat(np.arange(tokens), k).reshape(tokens, k)
        if self._both:
            experts = chosen + _constant(np.array([0, self._gate.stack])[:, None, None])
            gate, up = mx.split(gathered_product(x, self._both, experts, _constant(np.stack([own, own]))), 2)
            chosen = experts[:1].squeeze(0)  # The same values, so that one kernel computes all the indices.
        else:
            gate, up = (gathered_product(x, it, chosen, _constant(own)) for it in (self._gate, self._up))
        inner = _swiglu(gate, up).reshape(tokens * k, 1, -1)
        each = _constant(np.arange(tokens * k).reshape(tokens, k))
        return gathered_product(inner, self._down, chosen, each).squeeze(2)

    def _sorted(self, x: mx.array, chosen: mx.array) -> mx.array:
        order = mx.argsort(chosen.flatten())
        experts, x = chosen.flatten()[order], x[order // chosen.shape[1]]
        inner = _swiglu(*(gathered_product(x, stack, experts, None) for stack in (self._gate, self._up)))
        return gathered_product(inner, self._down, experts, None)[mx.argsort(order)].reshape(*chosen.shape, -1)


def _inputs(mlps: list[Dense]) -> list[Linear]:
    """The gates, and then the ups."""
    return [mlp.inputs[half] for half in range(2) for mlp in mlps]


def _constant(indices: NDArray[np.int64]) -> mx.array:
    return mx.array(indices.astype(np.uint32))
