"""CUDA's ops, which list the launches of one step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import mlx.core as mx

from lungfish.engine.architecture.feed_forward import Activation, Dense
from lungfish.engine.architecture.layers import Decoder, Fusion, Slot
from lungfish.engine.architecture.ops import activated
from lungfish.engine.architecture.recurrence import Recurrence
from lungfish.engine.architecture.weights import Linear, Norm
from lungfish.engine.backends.arena import Arena
from lungfish.engine.backends.cuda import attention, recurrence, routing
from lungfish.engine.backends.cuda.blas import WORKSPACE_BYTES
from lungfish.engine.backends.cuda.compiler import Compiler
from lungfish.engine.backends.cuda.launches import (
    FEW_TOKENS,
    THREADS,
    Activations,
    Constants,
    Launch,
    Place,
    Pointer,
    Product,
    StepShape,
    ceil_div,
    padded_tokens,
)
from lungfish.engine.backends.cuda.listing import Listing
from lungfish.engine.backends.cuda.projection import (
    MATRICES,
    Ending,
    experts_launch,
    format_of,
    norm_launch,
    project_launch,
    unpack_launch,
)
from lungfish.engine.backends.cuda.routing import Routes
from lungfish.memory.chunks import MIN_CHUNK

Placed = list[tuple[Linear, int]]  # Each matrix, with the column at which its results start.


class CudaOps(Listing):
    attend = attention.attend
    attend_latent = attention.attend_latent
    route = routing.route
    combine = routing.combine

    def __init__(
        self, decoder: Decoder, shape: StepShape, compiler: Compiler, constants: Constants, arena: Arena | None = None
    ) -> None:
        super().__init__(decoder, shape, compiler, constants, arena)
        self.log = None
        if shape.drafted:
            self.arena.take(2 * self.stream.stride * MIN_CHUNK)  # The next step's stream may come before the replay.
            self.log = recurrence.ReplayLog(decoder, shape, self.arena)
        self.arena.keep()

    def embed(self, ids: Place, table: Linear, fusion: Fusion | None, hidden: Place) -> None:
        """Makes the stream, where no op of MLX's has done so."""
        embedded = self.activations(table.columns) if fusion else self.stream
        self.note(unpack_launch(self.compiler, table, ids, self.shape.tokens, embedded.place))
        if fusion:
            both = self.activations(2 * embedded.width)
            self.norm_into(embedded, fusion.embedding_norm, self.columns(both, 0, embedded.width))
            second = self.columns(both, embedded.width, embedded.width)
            self.norm_into(replace(embedded, place=hidden), fusion.hidden_norm, second)
            self._multiply(both, [(fusion.projection, 0)], self.stream, Ending())
            self.release()

    def columns(self, x: Activations, first: int, count: int) -> Activations:
        return replace(x, place=x.place + 2 * first, width=count)

    def norm(self, x: Activations, norm: Norm, onto: Activations | None = None, scale: float = 1.0) -> Activations:
        return self.norm_into(x, norm, onto or self.activations(x.width), scale if onto else None)

    def norm_into(self, x: Activations, norm: Norm, out: Activations, sum_scale: float | None = None) -> Activations:
        pointers, strides = (x.place, self.constant(norm.weight, mx.bfloat16), out.place), (x.stride, out.stride)
        self.note(norm_launch(self.compiler, norm, pointers, self.shape.tokens, strides, sum_scale))
        return out

    def project(
        self, x: Activations, linears: Sequence[Linear], onto: Activations | None = None, routes: Routes | None = None
    ) -> Activations:
        """One kernel serves a few tokens, and cuBLAS a long chunk."""
        out, ending = onto or self._results(sum(linear.rows for linear in linears), routes), Ending(adds=bool(onto))
        alike: dict[object, Placed] = defaultdict(list)
        for linear, column in zip(linears, accumulate((linear.rows for linear in linears), initial=0), strict=False):
            if routes:
                self._multiply(x, [(linear, column)], out, ending, routes)
            elif self.shape.few or linear.rows <= FEW_TOKENS or linear.rows % 8 or column % 8:
                alike[format_of(linear), linear.bias is None].append((linear, column))
            else:
                self._note_blas(x, linear, self.columns(out, column, linear.rows), ending.adds)
        for placed in alike.values():
            for first in range(0, len(placed), MATRICES):
                self._multiply(x, placed[first : first + MATRICES], out, ending)
        return out

    def project_heads(self, x: Activations, stack: Linear) -> Activations:
        out = self.activations(stack.stack * stack.rows)
        self._multiply(x, [(stack, 0)], out, Ending())
        return out

    def activate(self, activation: Activation, gate: Activations | None, up: Activations) -> Activations:
        out, gate = self.activations(up.width, up.choices), gate or up
        kernel = self.compiler.kernel("activate", ACTIVATION=int(activation))
        blocks = self.shape.tokens * up.choices, ceil_div(out.width, 8 * THREADS), 1
        self.note(
            Launch(kernel, (gate.place, up.place, out.place), (out.width, gate.stride, up.stride), blocks, THREADS)
        )
        return out

    def inner(self, x: Activations, mlp: Dense, routes: Routes | None) -> Activations:
        if not (routes or self.shape.few):
            return activated(self, self.project(x, mlp.inputs), mlp)
        out = self._results(mlp.up.rows, routes)
        self._multiply(x, [(linear, 0) for linear in mlp.inputs], out, Ending(mlp.activation), routes)
        return out

    def recur(self, projected: Activations, mixer: Recurrence, slot: Slot) -> Activations:
        return recurrence.recur(self, projected, mixer, slot, self.log)

    def release(self) -> None:
        self.arena.release()

    def _results(self, width: int, routes: Routes | None) -> Activations:
        return self.activations(width, routes.router.chosen if routes else 1)

    def _multiply(
        self, x: Activations, placed: Placed, out: Activations, ending: Ending, routes: Routes | None = None
    ) -> None:
        tokens = self.shape.tokens
        if routes and not self.shape.few:
            self.note(experts_launch(self.compiler, x, placed, out, tokens, ending, routes))
        else:
            self.note(project_launch(self.compiler, x, placed, out, tokens, ending, routes))

    def _note_blas(self, x: Activations, linear: Linear, out: Activations, adds: bool) -> None:
        """Quantised weights are unpacked just before."""
        weights: Pointer = linear.weight
        unpacked_bytes = 2 * linear.rows * linear.columns if format_of(linear).bits < 16 else 0
        workspace = Place(self.arena.borrow(WORKSPACE_BYTES + unpacked_bytes))
        if unpacked_bytes:
            weights = workspace + WORKSPACE_BYTES
            self.note(unpack_launch(self.compiler, linear, None, linear.rows, weights))
        pointers = weights, x.place, linear.bias, workspace, out.place
        self.note(Product(pointers, padded_tokens(self.shape.tokens), linear.rows, linear.columns, out.stride, adds))
