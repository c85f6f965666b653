"""MLPs and experts. They take and give a row for each token."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from lungfish.engine.architecture.feed_forward import Dense, Experts
from lungfish.engine.architecture.weights import Linear
from lungfish.engine.backends.mlx_ops.merging import Room, can_join, halves, stacked
from lungfish.engine.backends.mlx_ops.products import Projections, constant, gathered_adapted, gathered_product

# Sorting by expert costs ops, and pays only where several tokens take the same one.
_MOST_UNSORTED = 32


@partial(mx.compile, shapeless=True)
def _swiglu(gate: mx.array, up: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * up


class DenseOps:
    def __init__(self, mlp: Dense, dtype: mx.Dtype, room: Room) -> None:
        self._inputs = Projections(mlp.inputs, dtype, room)
        self._down = Projections([mlp.down], dtype, room)

    def __call__(self, x: mx.array) -> mx.array:
        return self._down(_swiglu(*self._inputs(x)))[0]


class ExpertOps:
    """Gates and ups are one stack. A shared expert of the same form joins it, as one more that every token takes.

    Adapters are used as they are, since a copy for every expert would be large. They keep a shared expert apart.
    """

    def __init__(self, experts: Experts, dtype: mx.Dtype, room: Room) -> None:
        routed, shared = experts.stack, experts.shared
        self._router = router = experts.router
        self._scores = Projections([it for it in (router.scores, experts.shared_gate) if it], dtype, room)
        mlps = [routed, shared] if shared else [routed]
        joinable = can_join(_inputs(mlps), room) and can_join([mlp.down for mlp in mlps], room)
        adapted = any(linear.adapter for mlp in mlps for linear in (*mlp.inputs, mlp.down))
        self._folded = bool(shared) and joinable and not adapted and router.chosen < router.count
        self._apart = DenseOps(mlps.pop(), dtype, room) if shared and not self._folded else None
        self._both = stacked(_inputs(mlps)) if can_join(_inputs(mlps), room) else None
        self._gate, self._up = halves(self._both) if self._both else routed.inputs
        self._down = stacked([mlp.down for mlp in mlps])
        self._input_adapters, self._down_adapter = [it.adapter for it in routed.inputs], routed.down.adapter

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
            chosen = mx.where(constant(np.arange(k + 1)) == 0, count, ranked[:, -k - 1 :])
        return chosen, weights

    def _unsorted(self, x: mx.array, chosen: mx.array) -> mx.array:
        tokens, k = chosen.shape
        own = np.repeat(np.arange(tokens), k).reshape(tokens, k)
        if self._both:
            experts = chosen + constant(np.array([0, self._gate.stack])[:, None, None])
            pair = list(mx.split(gathered_product(x, self._both, experts, constant(np.stack([own, own]))), 2))
            chosen = experts[:1].squeeze(0)  # The same values, so that one kernel computes all the indices.
        else:
            pair = [gathered_product(x, it, chosen, constant(own)) for it in (self._gate, self._up)]
        inner = self._activated(pair, x, chosen, constant(own)).reshape(tokens * k, 1, -1)
        each = constant(np.arange(tokens * k).reshape(tokens, k))
        return self._output(inner, chosen, each).squeeze(2)

    def _sorted(self, x: mx.array, chosen: mx.array) -> mx.array:
        order = mx.argsort(chosen.flatten())
        experts, x = chosen.flatten()[order], x[order // chosen.shape[1]]
        pair = [gathered_product(x, stack, experts, None) for stack in (self._gate, self._up)]
        inner = self._activated(pair, x, experts, None)
        return self._output(inner, experts, None)[mx.argsort(order)].reshape(*chosen.shape, -1)

    def _activated(self, pair: Sequence[mx.array], x: mx.array, experts: mx.array, inputs: mx.array | None) -> mx.array:
        halves = zip(pair, self._input_adapters, strict=True)
        inner: mx.array = _swiglu(*(gathered_adapted(half, x, adapter, experts, inputs) for half, adapter in halves))
        return inner

    def _output(self, inner: mx.array, experts: mx.array, inputs: mx.array | None) -> mx.array:
        result = gathered_product(inner, self._down, experts, inputs)
        return gathered_adapted(result, inner, self._down_adapter, experts, inputs)


def _inputs(mlps: list[Dense]) -> list[Linear]:
    """The gates, and then the ups."""
    return [mlp.inputs[half] for half in range(2) for mlp in mlps]
