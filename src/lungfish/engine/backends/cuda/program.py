"""A described model on the GPU: replayed as one graph for a few tokens, and launch by launch for a long chunk.

Its kernels work on one block of scratch and on state in place, where MLX does not see them. So a run is submitted
before it returns, and whatever is evaluated afterwards runs behind it. It keeps the addresses of weights and state, so
neither may be read on the host, which would move it.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from lungfish.engine.architecture.layers import Decoder, Experts
from lungfish.engine.architecture.ops import run_layer
from lungfish.engine.backends.cuda.driver import Driver, Graph
from lungfish.engine.backends.cuda.launches import (
    FEW_TOKENS,
    MOST_ROWS,
    Constants,
    Launch,
    Place,
    Product,
    Shape,
    Step,
    ceil_div,
)
from lungfish.engine.backends.cuda.ops import CudaOps
from lungfish.engine.backends.cuda.projection import norm_launch, project_launch, unpack_launch
from lungfish.engine.errors import UnsupportedError
from lungfish.engine.forward.batch import Row, positions_of
from lungfish.engine.state import Buffers

KEPT_GRAPHS = 64  # One for each shape of step.
KEPT_CHUNKS = 4
COPY_THREADS = 128
WEIGHT_ALIGNMENT = 16  # The widest load.
# Between them they use every kernel. The third needs the most scratch of any graph.
_EVERY_KIND = (
    Shape(1, 1, 1),
    Shape(16, 1, 16),
    Shape(FEW_TOKENS, MOST_ROWS, 33),
    Shape(FEW_TOKENS + 1, 1, FEW_TOKENS + 1),
)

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
        steps = [self._step(shape, range(len(decoder.layers))) for shape in _EVERY_KIND]
        for shape in _EVERY_KIND:
            ids = mx.zeros(shape.tokens, mx.uint32)
            self._embedding(ids), self._norm(ids), self._head(ids)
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
        self._chunk = lru_cache(KEPT_CHUNKS)(self._step)

    def embed(self, ids: mx.array) -> mx.array:
        return self._driver.as_op(self._embedding(ids), (len(ids), self._decoder.width))

    def norm(self, stream: mx.array) -> mx.array:
        return self._driver.as_op(self._norm(stream), stream.shape)

    def head(self, hidden: mx.array) -> mx.array:
        return self._driver.as_op(self._head(hidden), (len(hidden), self._decoder.head.rows))

    def run(self, stream: mx.array, rows: Sequence[Row], layers: range) -> mx.array:
        driver, shape = self._driver, Shape.of([row.length for row in rows])
        step, graph = self._graph(shape, layers) if shape.few else (self._chunk(shape, layers), None)
        table = self._table(step, rows)
        scratch = self._scratch if graph else _scratch(step.arena.size)
        [base] = [self._scratch_address] if graph else driver.addresses([scratch])
        blocks = ceil_div(stream.size, 8 * COPY_THREADS), 1, 1
        submit(driver.as_op(Launch(self._copy_in, [stream, scratch, None], [stream.size], blocks, COPY_THREADS)))
        with driver.in_order():
            driver.upload(base + step.rows.offset, table)
            if graph:
                driver.replay(graph)
            else:
                for work in step.work:
                    driver.run(work, self._resolved(work, base))
        result = driver.as_op(
            Launch(self._copy_out, [scratch, None, None], [stream.size], blocks, COPY_THREADS), stream.shape
        )
        submit(result)
        return result

    def _embedding(self, ids: mx.array) -> Launch:
        return unpack_launch(self._compiler, self._decoder.embedding, ids, None)

    def _norm(self, stream: mx.array) -> Launch:
        return norm_launch(self._compiler, stream, self._gains, self._decoder.norm.epsilon, None, len(stream))

    def _head(self, hidden: mx.array) -> Launch:
        head = self._decoder.head
        return project_launch(self._compiler, hidden, [(head, 0)], None, head.rows, len(hidden))

    def _step(self, shape: Shape, numbers: range) -> Step:
        layers = self._decoder.layers
        experts = [layer.feed_forward.router.rows for layer in layers if isinstance(layer.feed_forward, Experts)]
        step = Step(self._compiler, self._constants, shape, self._decoder.width, len(layers), max(experts, default=0))
        for number in numbers:
            run_layer(CudaOps(step), step.stream, layers[number], number)
        return step

    def _record(self, shape: Shape, layers: range) -> tuple[Step, Graph]:
        step = self._step(shape, layers)
        assert step.arena.size <= self._scratch.nbytes
        launches = [
            (work, self._resolved(work, self._scratch_address)) for work in step.work if isinstance(work, Launch)
        ]
        step.work.clear()  # Only the table's layout is needed from here on.
        return step, self._driver.record(launches)

    def _resolved(self, work: Launch | Product, base: int) -> list[int]:
        return [
            0 if it is None else base + it.offset if isinstance(it, Place) else self._addresses[id(it)]
            for it in work.pointers
        ]

    def _table(self, step: Step, rows: Sequence[Row]) -> bytes:
        buffers = [row.state.buffers() for row in rows]
        firsts = accumulate((row.length for row in rows), initial=0)
        entries = [
            (first, row.length, row.state.computed, own.capacity)
            for row, own, first in zip(rows, buffers, firsts, strict=False)
        ]
        table = bytearray(step.table_bytes)
        for place, values in (
            (step.rows, np.array(entries, np.int32)),
            (step.states, np.stack([self._state_addresses(own) for own in buffers], axis=1)),
            (step.positions, positions_of(rows)),
        ):
            start = place.offset - step.rows.offset
            table[start : start + values.nbytes] = values.tobytes()
        return bytes(table)

    def _state_addresses(self, buffers: Buffers) -> NDArray[np.uint64]:
        if buffers not in self._states:
            addresses = self._driver.addresses([array for layer in buffers.layers for array in layer])
            self._states[buffers] = np.array(addresses, np.uint64).reshape(len(buffers.layers), 2)
        return self._states[buffers]


def _scratch(size: int) -> mx.array:
    return mx.zeros(ceil_div(size, mx.float32.size))
