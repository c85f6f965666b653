"""A described model on the GPU: replayed as one graph for a few tokens, and launch by launch for a long chunk.

Its kernels work on one block of scratch and on state in place, where MLX does not see them. So a run is submitted
before it returns, and whatever is evaluated afterwards runs behind it. It keeps the addresses of weights and state, so
neither may be read on the host, which would move it.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import mlx.core as mx

from lungfish.engine.architecture.layers import Decoder
from lungfish.engine.architecture.ops import run_layer
from lungfish.engine.architecture.weights import Linear, Norm
from lungfish.engine.backends.cuda.compiler import Kernel
from lungfish.engine.backends.cuda.drafting import CudaDrafting
from lungfish.engine.backends.cuda.driver import Driver, Graph
from lungfish.engine.backends.cuda.launches import (
    FEW_TOKENS,
    MOST_ROWS,
    THREADS,
    Constants,
    Launch,
    Place,
    Pointer,
    StepShape,
    ceil_div,
)
from lungfish.engine.backends.cuda.ops import CudaOps
from lungfish.engine.backends.cuda.projection import norm_launch, plain_launch, unpack_launch
from lungfish.engine.backends.cuda.recurrence import ReplayLog
from lungfish.engine.backends.cuda.scratch import Scratch, blank
from lungfish.engine.backends.cuda.table import StepTable
from lungfish.engine.forward.batch import Replay, Row
from lungfish.memory.chunks import MIN_CHUNK

KEPT_GRAPHS = 128  # One for each shape of step.
KEPT_CHUNKS = 4
# Between them they use every kernel. The third needs the most scratch of any graph without drafts.
_SAMPLE_SHAPES = [StepShape.of(lengths) for lengths in ([1], [16], [33] + [1] * (MOST_ROWS - 1), [FEW_TOKENS + 1])]
_WIDEST_DRAFTS = StepShape.of([1] * MIN_CHUNK, drafted=True)

submit: Callable[..., None] = mx.async_eval


class _Recorded(NamedTuple):
    table: StepTable
    layer_inputs: Place
    graph: Graph
    log: ReplayLog | None
    replay: Graph | None


class CudaProgram:
    dtype = mx.bfloat16
    most_rows = MOST_ROWS

    def __init__(self, decoder: Decoder, driver: Driver) -> None:
        """Compiles all that any step will need."""
        self._decoder, self._driver, self._compiler = decoder, driver, driver.compiler
        self._constants = Constants()
        self._layers = range(len(decoder.layers))
        self._copies_in, self._copies_out = (self._compiler.kernel("copy", IN_PLACE=it) for it in (True, False))
        steps = [self._list_ops(shape, self._layers) for shape in _SAMPLE_SHAPES]
        if decoder.recurrent:
            steps.append(drafted := self._list_ops(_WIDEST_DRAFTS, self._layers))
            assert drafted.log
            drafted.log.launches(self._compiler)
        for shape in _SAMPLE_SHAPES:
            ids = mx.zeros(shape.tokens, mx.uint32)
            # Making a launch starts to compile its kernel.
            for table in decoder.tables:
                self._embedding(ids, table)
            for norm in decoder.outer_norms:
                self._norm(ids, norm)
            for linear in decoder.outer_linears:
                self._projection(ids, linear)
        self._compiler.wait()

        size = max(step.arena.size for step in steps if step.shape.few)
        self._scratch = Scratch(driver, size, (work for step in steps for work in step.work))
        self._staged: mx.array | None = None
        self._graph = lru_cache(KEPT_GRAPHS)(self._record)
        self._chunk = lru_cache(KEPT_CHUNKS)(self._list_ops)

    def embed(self, ids: mx.array, table: Linear) -> mx.array:
        ids = mx.contiguous(ids)
        return self._driver.as_op(self._embedding(ids, table), (len(ids), table.columns))

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        return self._driver.as_op(self._norm(x, norm), x.shape)

    def project(self, x: mx.array, linear: Linear) -> mx.array:
        return self._driver.as_op(self._projection(x, linear), (len(x), linear.rows))

    def run(self, stream: mx.array, layer_inputs: mx.array | None, rows: Sequence[Row], layers: range) -> mx.array:
        shape = StepShape.of([row.length for row in rows], mutual=rows[0].mutual)
        return self._run(stream, layer_inputs, rows, shape, layers)

    def run_drafted(self, stream: mx.array, rows: Sequence[Row]) -> tuple[mx.array, Replay]:
        lengths = [row.length for row in rows]
        driver, shape = self._driver, StepShape.of(lengths, drafted=True)
        result = self._run(stream, None, rows, shape, self._layers)
        *_, log, graph = self._graph(shape, self._layers)
        assert log
        assert graph
        table = log.filled(lengths, self._scratch.states(rows))

        def replay(kept: Sequence[int]) -> None:
            table[0, ..., 1] = kept
            with driver.in_order():
                driver.upload(self._scratch.address + log.table.offset, table.tobytes())
                driver.replay(graph)

        return result, replay

    def stage(self, stream: mx.array) -> None:
        self._copy_in(stream, self._scratch.array)
        self._staged = stream

    def drafting(self) -> CudaDrafting | None:
        return CudaDrafting(self._decoder, self._driver, self._constants) if CudaDrafting.takes(self._decoder) else None

    def _run(
        self, stream: mx.array, layer_inputs: mx.array | None, rows: Sequence[Row], shape: StepShape, layers: range
    ) -> mx.array:
        driver = self._driver
        states = self._scratch.states(rows)
        if shape.few:
            table, inputs_at, graph, _, _ = self._graph(shape, layers)
            scratch, base = self._scratch.array, self._scratch.address
        else:
            ops = self._chunk(shape, layers)
            table, inputs_at, scratch = ops.table, ops.layer_inputs.place, blank(ops.arena.size)
            [base] = driver.addresses([scratch])
        contents = table.filled(rows, states)
        staged, self._staged = self._staged, None
        if stream is not staged:
            self._copy_in(stream, scratch)
        if layer_inputs is not None:
            self._copy_in(layer_inputs, scratch, inputs_at.offset)
        with driver.in_order():
            driver.upload(base + table.rows.offset, contents)
            if shape.few:
                driver.replay(graph)
            else:
                for work in ops.work:
                    driver.run(work, self._scratch.resolved(work, base))
        result = driver.as_op(_copy(self._copies_out, [scratch, None, None], stream.size), stream.shape)
        submit(result)
        return result

    def _copy_in(self, array: mx.array, scratch: mx.array, offset: int = 0) -> None:
        submit(self._driver.as_op(_copy(self._copies_in, [array, scratch, None], array.size, offset // 2)))

    def _embedding(self, ids: mx.array, table: Linear) -> Launch:
        return unpack_launch(self._compiler, table, ids, len(ids), None)

    def _norm(self, x: mx.array, norm: Norm) -> Launch:
        return norm_launch(self._compiler, norm, (x, self._constants.of(norm.weight, self.dtype), None), len(x))

    def _projection(self, x: mx.array, linear: Linear) -> Launch:
        return plain_launch(self._compiler, x, linear, None, len(x))

    def _list_ops(self, shape: StepShape, layers: range) -> CudaOps:
        ops = CudaOps(self._decoder, shape, self._compiler, self._constants)
        for number in layers:
            run_layer(ops, self._decoder, number)
        return ops

    def _record(self, shape: StepShape, layers: range) -> _Recorded:
        ops = self._list_ops(shape, layers)
        record = partial(self._scratch.record, size=ops.arena.size)
        replay = record(ops.log.launches(self._compiler)) if ops.log else None
        return _Recorded(ops.table, ops.layer_inputs.place, record(ops.work), ops.log, replay)


def _copy(kernel: Kernel, pointers: list[Pointer], size: int, first: int = 0) -> Launch:
    return Launch(kernel, pointers, [size, first], (ceil_div(size, 8 * THREADS), 1, 1), THREADS)
