"""CUDA's ops, which list the launches of one step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from lungfish.engine.architecture.attention import Attention
from lungfish.engine.architecture.feed_forward import Dense, Experts
from lungfish.engine.architecture.layers import Decoder, Fusion
from lungfish.engine.architecture.recurrence import GatedDelta
from lungfish.engine.architecture.weights import Linear, Norm
from lungfish.engine.backends.arena import Arena
from lungfish.engine.backends.cuda.blas import WORKSPACE_BYTES
from lungfish.engine.backends.cuda.compiler import Compiler
from lungfish.engine.backends.cuda.launches import (
    ENTRY_BYTES,
    FEW_TOKENS,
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
from lungfish.engine.backends.cuda.projection import (
    MATRICES,
    THREADS,
    Routes,
    format_of,
    norm_launch,
    pointers_of,
    product_macros,
    project_launch,
    unpack_launch,
)
from lungfish.engine.backends.cuda.replay import ReplayLog, delta_sizes, mixed_bytes, recur_launch
from lungfish.engine.errors import UnsupportedError
from lungfish.engine.forward.batch import Row, positions_of
from lungfish.memory.chunks import MIN_CHUNK

ALIGNMENT = 256
WARP, MERGE_THREADS = 32, 256

# For each size of attention head: the keys that a block takes at a time, and the blocks that one core holds at once.
ATTENTION_HEADS = {64: (64, 3), 128: (64, 3), 256: (32, 2)}
CORES = 120  # About as many as the largest GPUs have.
ATTENTION_TILE = 64  # Of rows, as in attend.cu.
MAX_PARTIALS = 640  # Blocks that have room to leave a partial result.
APPEND, ATTEND = 1, 2

DELTA_HEADS = (32, 64, 128)
SPAN = 8  # Tokens that one warp convolves.

MOST_EXPERTS, MOST_CHOSEN = 1024, 32  # A warp holds a token's scores in registers, and a lane keeps each choice.
FEW_TILE, LONG_TILE = 8, 64  # The choices in a block of project.cu, and of experts.cu.


class StepTable:
    """Where the kernels find a step's lengths and addresses. The host fills it before each run."""

    def __init__(self, arena: Arena, shape: StepShape, layers: int, experts: int) -> None:
        self._layer_bytes = shape.rows * ENTRY_BYTES
        sizes = self._layer_bytes, layers * self._layer_bytes, 3 * 4 * shape.tokens, 4 * (1 + experts), 0
        # The counts are route.cu's, and start as zeros.
        self.rows, self._states, self.positions, self.counts, self._end = (Place(arena.take(size)) for size in sizes)

    def states_in(self, layer: int) -> Place:
        return self._states + layer * self._layer_bytes

    def filled(self, rows: Sequence[Row], addresses: list[NDArray[np.uint64]], ahead: int = 0) -> bytes:
        """What to put at `rows`. Each row's `addresses` are those of its state, two for each layer.

        The step starts that many tokens `ahead` of what the states have committed.
        """
        firsts = accumulate((row.length for row in rows), initial=0)
        entries = [
            (first, row.length, row.state.computed + ahead, row.state.buffers().capacity)
            for row, first in zip(rows, firsts, strict=False)
        ]
        table = bytearray(self._end.offset - self.rows.offset)
        for place, values in (
            (self.rows, np.array(entries, np.int32)),
            (self._states, np.stack(addresses, axis=1)),
            (self.positions, positions_of(rows) + ahead),
        ):
            start = place.offset - self.rows.offset
            table[start : start + values.nbytes] = values.tobytes()
        return bytes(table)


class CudaOps:
    """`Ops` that are noted in `work`. The step's scratch starts with the residual stream, and then the table."""

    def __init__(
        self, decoder: Decoder, shape: StepShape, compiler: Compiler, constants: Constants, arena: Arena | None = None
    ) -> None:
        """Steps that run in one graph share an `arena`."""
        self.shape = shape
        self.work: list[Launch | Product] = []
        self.arena = arena or Arena(ALIGNMENT)
        self.stream = self._activations(decoder.width)
        experts = [it.feed_forward.router.rows for it in decoder.layers if isinstance(it.feed_forward, Experts)]
        self.table = StepTable(self.arena, shape, len(decoder.layers), max(experts, default=0))
        self.log = None
        if shape.drafted:
            self._take(2 * self.stream.stride * MIN_CHUNK)  # The next step's stream may come before the replay.
            self.log = ReplayLog(decoder, shape, self.arena)
        self.arena.keep()
        self._compiler = compiler
        self._constants = constants

    def embed(self, ids: Place, table: Linear, fusion: Fusion | None, hidden: Place) -> None:
        """Makes the stream, where no op of MLX's has done so."""
        embedded = self._activations(table.columns) if fusion else self.stream
        self.work.append(unpack_launch(self._compiler, table, ids, self.shape.tokens, embedded.place))
        if fusion:
            both = self._activations(2 * embedded.stride)
            self.norm(embedded, fusion.embedding_norm, both)
            self.norm(
                replace(embedded, place=hidden), fusion.hidden_norm, replace(both, place=both.place + both.stride)
            )
            self._note_project(both, [(fusion.projection, 0)], self.stream)
            self.arena.release()

    def norm(self, x: Activations, norm: Norm, out: Activations | None = None) -> Activations:
        out, gains = out or self._activations(x.stride), self._constants.of(norm.weight, mx.bfloat16)
        tokens = self.shape.tokens
        self.work.append(norm_launch(self._compiler, x.place, gains, norm.epsilon, out.place, tokens, out.stride))
        return out

    def project(self, x: Activations, linears: Sequence[Linear], onto: Activations | None = None) -> Activations:
        """One kernel serves a few tokens, and cuBLAS a long chunk. The results are added `onto` existing ones."""
        out, adds = onto or self._activations(sum(linear.rows for linear in linears)), bool(onto)
        alike: dict[object, list[tuple[Linear, int]]] = defaultdict(list)
        for linear, column in zip(linears, accumulate((linear.rows for linear in linears), initial=0), strict=False):
            if self.shape.few or linear.rows <= FEW_TOKENS or linear.rows % 8 or column % 8:
                alike[format_of(linear), linear.bias is None].append((linear, column))
            else:
                self._note_blas(x, linear, out, column, adds)
        for placed in alike.values():
            for first in range(0, len(placed), MATRICES):
                self._note_project(x, placed[first : first + MATRICES], out, adds=adds)
        return out

    def swiglu(self, x: Activations, mlp: Dense) -> Activations:
        out = self._activations(mlp.gate.rows)
        if self.shape.few:
            self._note_project(x, [(mlp.gate, 0), (mlp.up, 0)], out, gated=True)
        else:
            pointers = self.project(x, [mlp.gate, mlp.up]).place, out.place
            blocks = self.shape.tokens, ceil_div(out.stride, 8 * THREADS), 1
            self.work.append(Launch(self._compiler.kernel("swiglu"), pointers, [out.stride], blocks, THREADS))
        return out

    def attend(self, qkv: Activations, attention: Attention, layer: int) -> Activations:
        """A long context is split over the GPU, and its parts' results are then merged."""
        size, rotary, norms = attention.head_size, attention.rotary, attention.head_norms
        if size not in ATTENTION_HEADS or rotary.size % 16:
            raise UnsupportedError(f"heads of {size} that rotate {rotary.size} features have no kernel")
        if norms and norms[0].epsilon != norms[1].epsilon:
            raise UnsupportedError("the norms of queries and keys differ in their epsilon")
        keys, blocks_per_core = ATTENTION_HEADS[size]
        heads = {"HEADS": attention.heads, "KV_HEADS": attention.kv_heads, "HEAD": size, "GATED": attention.gated}
        kernel = self._compiler.kernel(
            "attend",
            **heads,
            KEYS=keys,
            BLOCKS_PER_CORE=blocks_per_core,
            SCALE=attention.scale,
            QK_NORM=bool(norms),
            EPSILON=norms[0].epsilon if norms else 0,
            ROTARY=rotary.size,
            GAIN=rotary.gain,
            ROW_PAIRS=rotary.sections[0],
            COLUMN_PAIRS=rotary.sections[1],
        )
        shape, table = self.shape, self.table
        tiles = ceil_div(shape.longest * attention.heads // attention.kv_heads, ATTENTION_TILE)
        parts = most_parts(shape.rows, attention.kv_heads * tiles, CORES * blocks_per_core)
        out = self._activations(attention.heads * size)
        partials = Place(self.arena.borrow(4 * MAX_PARTIALS * ATTENTION_TILE * (size + 4)))
        gains = [self._constants.of(norm.weight) for norm in norms] if norms else [None, None]
        inputs = qkv.place, *gains, self._constants.of(rotary.frequencies)
        results = partials, out.place
        pointers = *inputs, table.rows, table.states_in(layer), table.positions, *results
        # With several tiles, blocks read keys that others append, and only the end of a launch orders them.
        for stages in [APPEND | ATTEND] if tiles == 1 else [APPEND, ATTEND]:
            numbers, blocks = (stages, shape.rows, shape.longest), (parts, attention.kv_heads, tiles)
            self.work.append(Launch(kernel, pointers, numbers, blocks, THREADS, shared_bytes=4 * keys * (size + 8) * 2))
        merge = self._compiler.kernel("merge", **heads)  # Asked for in any case, so that it is compiled at start-up.
        if parts > shape.rows:
            blocks = shape.longest, attention.heads, shape.rows
            self.work.append(Launch(merge, (qkv.place, table.rows, *results), [parts], blocks, MERGE_THREADS))
        return out

    def gated_delta(self, projected: Activations, delta: GatedDelta, layer: int) -> Activations:
        size, heads, shape = delta.key_size, delta.value_heads, self.shape
        if size not in DELTA_HEADS or delta.value_size != size or not 1 < delta.taps <= SPAN:
            raise UnsupportedError(f"gated delta with heads of {size} by {delta.value_size} has no kernel")
        logged, mixed = (
            self.log.places_in(layer)
            if self.log
            else (None, self._take(mixed_bytes(delta) * padded_tokens(shape.tokens)))
        )
        read = self._take(4 * padded_tokens(shape.tokens) * heads * size)
        out = self._activations(heads * size)
        table = self.table.rows, self.table.states_in(layer)

        convolve = self._compiler.kernel("convolve", **delta_sizes(delta), TAPS=delta.taps, SPAN=SPAN)
        weights = map(self._constants.of, (delta.convolution, delta.log_rates, delta.step_bias))
        blocks = 2 * delta.key_heads + heads, ceil_div(shape.longest, SPAN), shape.rows
        inputs = [projected.place, *weights, *table, logged, mixed]
        self.work.append(Launch(convolve, inputs, [projected.stride], blocks, WARP))
        self.work.append(recur_launch(self._compiler, delta, [mixed, *table, read], shape.rows, shape.drafted))
        gate = self._compiler.kernel("gate", **delta_sizes(delta), EPSILON=delta.norm.epsilon)
        pointers = read, projected.place, self._constants.of(delta.norm.weight), out.place
        self.work.append(Launch(gate, pointers, [projected.stride], (shape.tokens, heads, 1), WARP))
        return out

    def add_projection(self, stream: Activations, x: Activations, linear: Linear) -> Activations:
        self.project(x, [linear], onto=stream)
        self.arena.release()
        return stream

    def add_experts(
        self, stream: Activations, x: Activations, experts: Experts, scores: Activations, shared: Activations | None
    ) -> Activations:
        """The GPU routes and groups the tokens itself, so the launches do not depend on the choices."""
        stack, count, chosen, tokens = experts.stack, experts.router.rows, experts.chosen, self.shape.tokens
        if count > MOST_EXPERTS or chosen > MOST_CHOSEN:
            raise UnsupportedError(f"choosing {chosen} of {count} experts has no kernel")
        if any(linear.bias is not None for linear in (stack.gate, stack.up, stack.down)):
            raise UnsupportedError("experts with a bias have no kernel")
        tile = FEW_TILE if self.shape.few else LONG_TILE
        sizes, counts, padded = {"EXPERTS": count, "CHOSEN": chosen}, self.table.counts, padded_tokens(tokens)

        def most_tiles(tokens: int) -> int:
            return min(tokens * chosen, count + tokens * chosen // tile)

        lists = counts, self._take(8 * most_tiles(padded)), self._take(4 * count * padded)
        weights = self._take(4 * padded * chosen)
        route = self._compiler.kernel("route", **sizes, RENORMALISES=experts.renormalises)
        numbers = tokens, scores.stride, tile
        self.work.append(Launch(route, [scores.place, *lists, weights], numbers, (tokens, 1, 1), WARP))
        inner = self._note_experts(x, [stack.gate, stack.up], Routes(lists, most_tiles(tokens), chosen), chosen)
        results = self._note_experts(inner, [stack.down], Routes(lists, most_tiles(tokens), 1), chosen)
        combine = self._compiler.kernel("combine", **sizes, SHARED=bool(shared))
        pointers = results.place, weights, shared.place if shared else None, scores.place, counts, stream.place
        blocks = tokens, ceil_div(experts.width, 8 * THREADS), 1
        self.work.append(Launch(combine, pointers, [experts.width, scores.stride], blocks, THREADS))
        self.arena.release()
        return stream

    def _note_experts(self, x: Activations, stacks: list[Linear], routes: Routes, chosen: int) -> Activations:
        """A row for each choice. Two stacks are a gate and its up projection."""
        first, last, gated = stacks[0], stacks[-1], len(stacks) == 2
        out = replace(self._activations(chosen * first.rows), stride=first.rows)
        if self.shape.few:
            self._note_project(x, [(stack, 0) for stack in stacks], out, gated=gated, routes=routes)
        else:
            macros = product_macros(first, last, gated)
            kernel = self._compiler.kernel("experts", **macros, ROUTED=routes.choices_per_input)
            pointers = x.place, *pointers_of(first), *pointers_of(last), *routes.pointers, out.place
            blocks = ceil_div(len(stacks) * first.rows, THREADS), routes.most_tiles, 1
            self.work.append(Launch(kernel, pointers, [self.shape.tokens, first.rows], blocks, THREADS))
        return out

    def _note_project(self, x: Activations, placed: list[tuple[Linear, int]], out: Activations, **how: Any) -> None:
        launch = project_launch(self._compiler, x.place, placed, out.place, out.stride, self.shape.tokens, **how)
        self.work.append(launch)

    def _note_blas(self, x: Activations, linear: Linear, out: Activations, column: int, adds: bool) -> None:
        """Quantised weights are unpacked just before."""
        weights: Pointer = linear.weight
        bits, _ = format_of(linear)
        unpacked_bytes = 2 * linear.rows * linear.columns if bits < 16 else 0
        workspace = Place(self.arena.borrow(WORKSPACE_BYTES + unpacked_bytes))
        if unpacked_bytes:
            weights = workspace + WORKSPACE_BYTES
            self.work.append(unpack_launch(self._compiler, linear, None, linear.rows, weights))
        pointers = weights, x.place, linear.bias, workspace, out.place + 2 * column
        tokens = padded_tokens(self.shape.tokens)
        self.work.append(Product(pointers, tokens, linear.rows, linear.columns, out.stride, adds))

    def _take(self, size: int) -> Place:
        return Place(self.arena.take(size))

    def _activations(self, width: int) -> Activations:
        stride = 8 * ceil_div(width, 8)
        return Activations(self._take(2 * stride * padded_tokens(self.shape.tokens)), stride)


def most_parts(sequences: int, blocks_per_part: int, busy_blocks: int) -> int:
    """How many parts the sequences' keys may be cut into, whatever their lengths.

    The parts set the order of rounding. A draft that fits one tile changes neither them nor the reply.
    """
    return max(sequences, min(sequences - 1 + busy_blocks // blocks_per_part, MAX_PARTIALS // blocks_per_part))
