"""A described model on the GPU: replayed as one graph for a few tokens, and launch by launch for a long chunk.

Its kernels work on one block of scratch and on state in place, where MLX does not see them. So a run is submitted
before it returns, and whatever is evaluated afterwards runs behind it. It keeps the addresses of weights and state, so
neither may be read on the host, which would move it.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from lungfish.engine.architecture.layers import Decoder
from lungfish.engine.architecture.ops import run_layer
from lungfish.engine.backends.cuda.driver import Driver, Graph
from lungfish.engine.backends.cuda.launches import (
    FEW_TOKENS,
    MOST_ROWS,
    Constants,
    Launch,
    Place,
    Product,
    StepShape,
    ceil_div,
)
from lungfish.engine.backends.cuda.ops import CudaOps, StepTable
from lungfish.engine.backends.cuda.projection import THREADS, norm_launch, project_launch, unpack_launch
from lungfish.engine.errors import UnsupportedError
from lungfish.engine.forward.batch import Row
from lungfish.engine.state import Buffers

KEPT_GRAPHS = 64  # One for each shape of step.
KEPT_CHUNKS = 4
WEIGHT_ALIGNMENT = 16  # The widest load.
# Between them they use every kernel. The third needs the most scratch of any graph.
_SAMPLE_SHAPES = [StepShape.of(lengths) for lengths in ([1], [16], [33] + [1] * (MOST_ROWS - 1), [FEW_TOKENS + 1])]

submit: Callable[..., None] = mx.async_eval


class CudaProgram:
    dtype = mx.bfloat16
    most_rows = MOST_ROWS

    def __init__(self, decoder: Decoder, driver: Driver) -> None:
        """Compiles all that any step will need."""
        self._decoder, self._driver, self._compiler = decoder, driver, driver.compiler
        self._constants = Constants()
        self._gains = self._constants.of(decoder.norm.weight, self.dtype)
        self._copy_in, self._copy_out = (self._compiler.kernel("copy", IN_PLACE=it) for it in (True, False))
        steps = [self._list_ops(shape, range(len(decoder.layers))) for shape in _SAMPLE_SHAPES]
        for shape in _SAMPLE_SHAPES:
            ids = mx.zeros(shape.tokens, mx.uint32)
            self._embedding(ids), self._norm(ids), self._head(ids)  # Making a launch starts to compile its kernel.
        self._compiler.wait()

        pointers = (pointer for step in steps for work in step.work for pointer in work.pointers)
        weights = {id(pointer): pointer for pointer in pointers if isinstance(pointer, mx.array)}
        self._scratch = _scratch(max(step.arena.size for step in steps if step.shape.few))
        self._scratch_address, *addresses = driver.addresses([self._scratch, *weights.values()])
        if any(
            address % WEIGHT_ALIGNMENT and array.nbytes >= WEIGHT_ALIGNMENT
            for address, array in zip(addresses, weights.values(), strict=True)
        ):
            raise UnsupportedError("a weight is not aligned in memory")
        self._addresses = dict(zip(weights, addresses, strict=True))
        self._states: WeakKeyDictionary[Buffers, NDArray[np.uint64]] = WeakKeyDictionary()
        self._graph = lru_cache(KEPT_GRAPHS)(self._record)
        self._chunk = lru_cache(KEPT_CHUNKS)(self._list_ops)

    def embed(self, ids: mx.array) -> mx.array:
        return self._driver.as_op(self._embedding(ids), (len(ids), self._decoder.width))

    def norm(self, stream: mx.array) -> mx.array:
        return self._driver.as_op(self._norm(stream), stream.shape)

    def head(self, hidden: mx.array) -> mx.array:
        return self._driver.as_op(self._head(hidden), (len(hidden), self._decoder.head.rows))

    def run(self, stream: mx.array, rows: Sequence[Row], layers: range) -> mx.array:
        driver, shape = self._driver, StepShape.of([row.length for row in rows])
        states = [self._state_addresses(row.state.buffers()) for row in rows]
        if shape.few:
            table, graph = self._graph(shape, layers)
            scratch, base = self._scratch, self._scratch_address
        else:
            ops = self._chunk(shape, layers)
            table, scratch = ops.table, _scratch(ops.arena.size)
            [base] = driver.addresses([scratch])
        contents = table.filled(rows, states)
        sizes = [stream.size], (ceil_div(stream.size, 8 * THREADS), 1, 1), THREADS
        submit(driver.as_op(Launch(self._copy_in, [stream, scratch, None], *sizes)))
        with driver.in_order():
            driver.upload(base + table.rows.offset, contents)
            if shape.few:
                driver.replay(graph)
            else:
                for work in ops.work:
                    driver.run(work, self._resolved(work, base))
        result = driver.as_op(Launch(self._copy_out, [scratch, None, None], *sizes), stream.shape)
        submit(result)
        return result

    def _embedding(self, ids: mx.array) -> Launch:
        return unpack_launch(self._compiler, self._decoder.embedding, ids, None)

    def _norm(self, stream: mx.array) -> Launch:
        return norm_launch(self._compiler, stream, self._gains, self._decoder.norm.epsilon, None, len(stream))

    def _head(self, hidden: mx.array) -> Launch:
        head = self._decoder.head
        return project_launch(self._compiler, hidden, [(head, 0)], None, head.rows, len(hidden))

    def _list_ops(self, shape: StepShape, layers: range) -> CudaOps:
        ops = CudaOps(self._decoder, shape, self._compiler, self._constants)
        for number in layers:
            run_layer(ops, ops.stream, self._decoder.layers[number], number)
        return ops

    def _record(self, shape: StepShape, layers: range) -> tuple[StepTable, Graph]:
        ops = self._list_ops(shape, layers)
        assert ops.arena.size <= self._scratch.nbytes
        launches = [(it, self._resolved(it, self._scratch_address)) for it in ops.work if isinstance(it, Launch)]
        return ops.table, self._driver.record(launches)

    def _resolved(self, work: Launch | Product, base: int) -> list[int]:
        return [
            0 if it is None else base + it.offset if isinstance(it, Place) else self._addresses[id(it)]
            for it in work.pointers
        ]

    def _state_addresses(self, buffers: Buffers) -> NDArray[np.uint64]:
        if buffers not in self._states:
            addresses = self._driver.addresses([array for layer in buffers.layers for array in layer])
            self._states[buffers] = np.array(addresses, np.uint64).reshape(len(buffers.layers), 2)
        return self._states[buffers]


def _scratch(size: int) -> mx.array:
    return mx.zeros(ceil_div(size, mx.float32.size))
