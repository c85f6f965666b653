"""A described model on the GPU: replayed as one graph for a few tokens, and launch by launch for a long chunk.

Its kernels work on one block of scratch and on state in place, where MLX does not see them. So a run is submitted
before it returns, and whatever is evaluated afterwards runs behind it. It keeps the addresses of weights and state, so
neither may be read on the host, which would move it.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import mlx.core as mx

from lungfish.engine.architecture.layers import Decoder, Linear, Norm
from lungfish.engine.architecture.ops import run_layer
from lungfish.engine.backends.cuda.compiler import Kernel
from lungfish.engine.backends.cuda.drafting import CudaDrafting
from lungfish.engine.backends.cuda.driver import Driver, Graph
from lungfish.engine.backends.cuda.launches import (
    FEW_TOKENS,
    MOST_ROWS,
    Constants,
    Launch,
    Pointer,
    StepShape,
    ceil_div,
)
from lungfish.engine.backends.cuda.ops import CudaOps, StepTable
from lungfish.engine.backends.cuda.projection import THREADS, norm_launch, project_launch, unpack_launch
from lungfish.engine.backends.cuda.replay import ReplayLog
from lungfish.engine.backends.cuda.scratch import Scratch, blank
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
            self._embedding(ids), self._norm(ids, decoder.norm)  # Making a launch starts to compile its kernel.
            for linear in decoder.outer_linears:
                self._projection(ids, linear)
        self._compiler.wait()

        size = max(step.arena.size for step in steps if step.shape.few)
        self._scratch = Scratch(driver, size, (work for step in steps for work in step.work))
        self._staged: mx.array | None = None
        self._graph = lru_cache(KEPT_GRAPHS)(self._record)
        self._chunk = lru_cache(KEPT_CHUNKS)(self._list_ops)

    def embed(self, ids: mx.array) -> mx.array:
        ids = mx.contiguous(ids)
        return self._driver.as_op(self._embedding(ids), (len(ids), self._decoder.width))

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        return self._driver.as_op(self._norm(x, norm), x.shape)

    def project(self, x: mx.array, linear: Linear) -> mx.array:
        return self._driver.as_op(self._projection(x, linear), (len(x), linear.rows))

    def run(self, stream: mx.array, rows: Sequence[Row], layers: range) -> mx.array:
        return self._run(stream, rows, StepShape.of([row.length for row in rows]), layers)

    def run_drafted(self, stream: mx.array, rows: Sequence[Row]) -> tuple[mx.array, Replay]:
        lengths = [row.length for row in rows]
        driver, shape = self._driver, StepShape.of(lengths, drafted=True)
        result = self._run(stream, rows, shape, self._layers)
        _, _, log, graph = self._graph(shape, self._layers)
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
        return None if self._decoder.recurrent else CudaDrafting(self._decoder, self._driver, self._constants)

    def _run(self, stream: mx.array, rows: Sequence[Row], shape: StepShape, layers: range) -> mx.array:
        driver = self._driver
        states = self._scratch.states(rows)
        if shape.few:
            table, graph, _, _ = self._graph(shape, layers)
            scratch, base = self._scratch.array, self._scratch.address
        else:
            ops = self._chunk(shape, layers)
            table, scratch = ops.table, blank(ops.arena.size)
            [base] = driver.addresses([scratch])
        contents = table.filled(rows, states)
        staged, self._staged = self._staged, None
        if stream is not staged:
            self._copy_in(stream, scratch)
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

    def _copy_in(self, stream: mx.array, scratch: mx.array) -> None:
        submit(self._driver.as_op(_copy(self._copies_in, [stream, scratch, None], stream.size)))

    def _embedding(self, ids: mx.array) -> Launch:
        return unpack_launch(self._compiler, self._decoder.embedding, ids, len(ids), None)

    def _norm(self, x: mx.array, norm: Norm) -> Launch:
        return norm_launch(self._compiler, x, self._constants.of(norm.weight, self.dtype), norm.epsilon, None, len(x))

    def _projection(self, x: mx.array, linear: Linear) -> Launch:
        return project_launch(self._compiler, x, [(linear, 0)], None, linear.rows, len(x))

    def _list_ops(self, shape: StepShape, layers: range) -> CudaOps:
        ops = CudaOps(self._decoder, shape, self._compiler, self._constants)
        for number in layers:
            run_layer(ops, ops.stream, self._decoder.layers[number], number)
        return ops

    def _record(self, shape: StepShape, layers: range) -> _Recorded:
        ops = self._list_ops(shape, layers)
        record = partial(self._scratch.record, size=ops.arena.size)
        replay = record(ops.log.launches(self._compiler)) if ops.log else None
        return _Recorded(ops.table, record(ops.work), ops.log, replay)


def _copy(kernel: Kernel, pointers: list[Pointer], size: int) -> Launch:
    return Launch(kernel, pointers, [size], (ceil_div(size, 8 * THREADS), 1, 1), THREADS)
