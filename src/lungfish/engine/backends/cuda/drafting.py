"""All of a drafter's passes as one graph, queued behind the step that checks its last drafts.

The GPU itself finds how many of those were right. So it is drafting while the host reads that step's tokens and
launches the next, which takes the host about as long.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from lungfish.engine.architecture.layers import Decoder
from lungfish.engine.architecture.ops import run_layer
from lungfish.engine.backends.arena import Arena
from lungfish.engine.backends.cuda import sampler
from lungfish.engine.backends.cuda.driver import Driver, Graph
from lungfish.engine.backends.cuda.launches import Constants, Launch, Place, StepShape
from lungfish.engine.backends.cuda.listing import ALIGNMENT
from lungfish.engine.backends.cuda.ops import CudaOps
from lungfish.engine.backends.cuda.projection import NORM_THREADS, plain_launch
from lungfish.engine.backends.cuda.scratch import Scratch
from lungfish.engine.backends.cuda.transfer import send
from lungfish.engine.forward.batch import Checked, Row
from lungfish.engine.sampling import key_at, rules_of
from lungfish.memory.chunks import MIN_CHUNK, MOST_DEPTH
from lungfish.messages.job import Sampling

KEPT_GRAPHS = 64
_COLUMN_BYTES = 4 * MIN_CHUNK  # A token for each row.
_KEY_BYTES, _RULES_BYTES = 8, 20


class _Passes:
    """The launches of that many passes. The first takes all of the checked step's tokens, and the others one a row."""

    def __init__(self, decoder: Decoder, shape: StepShape, depth: int, driver: Driver, constants: Constants) -> None:
        self.arena = arena = Arena(ALIGNMENT)
        rows, row_bytes, compiler = shape.rows, 2 * decoder.width, driver.compiler
        sizes = 4 * shape.tokens, 4 * shape.tokens, row_bytes * shape.tokens, _RULES_BYTES * rows
        self.inputs, self.drawn, self.hidden, self.rules = (Place(arena.take(size)) for size in sizes)
        self.keys = Place(arena.take(_KEY_BYTES * depth * shape.tokens))
        # Each row's last right token, and then its drafts.
        self.columns = Place(arena.take(_COLUMN_BYTES * (1 + depth)))
        sizes = 4 * rows, row_bytes * rows, row_bytes * shape.tokens, 2 * decoder.head.rows * rows
        lasts, last_hidden, all_hidden, logits = (Place(arena.take(size)) for size in sizes)
        shapes = [shape, *[StepShape.of([1] * rows)] * (depth - 1)]
        self.steps = [CudaOps(decoder, it, compiler, constants, arena) for it in shapes]
        self.work = []
        for number, ops in enumerate(self.steps):
            ids, hidden = (self._column(number), last_hidden) if number else (self.drawn, self.hidden)
            ops.embed(ids, decoder.embedding, decoder.fusion, hidden)
            for index in range(len(decoder.layers)):
                run_layer(ops, decoder, index)
            ops.norm_into(ops.stream, decoder.norm, replace(ops.stream, place=last_hidden if number else all_hidden))
            self.work += ops.work
            if not number:
                self.work.append(self._accept(decoder, driver, all_hidden, lasts, last_hidden))
            self.work.append(plain_launch(compiler, last_hidden, decoder.head, logits, rows))
            kernel = sampler.draw_kernel(compiler, mx.bfloat16, listed_keys=True)
            keys = self.keys + _KEY_BYTES * number * shape.tokens
            pointers = logits, self.rules, keys, lasts, self._column(number + 1)
            self.work.append(Launch(kernel, pointers, [decoder.head.rows, 0], (rows, 1, 1), sampler.THREADS))

    def _column(self, number: int) -> Place:
        return self.columns + _COLUMN_BYTES * number

    def _accept(self, decoder: Decoder, driver: Driver, hidden: Place, lasts: Place, last_hidden: Place) -> Launch:
        first, *later = (ops.table for ops in self.steps)
        patched = (later[0].rows, later[0].positions) if later else (None, None)
        stride = later[1].rows.offset - later[0].rows.offset if len(later) > 1 else 0
        pointers = self.inputs, self.drawn, first.rows, hidden, *patched, lasts, self.columns, last_hidden
        kernel, blocks = driver.compiler.kernel("accept", WIDTH=decoder.width), (self.steps[0].shape.rows, 1, 1)
        return Launch(kernel, pointers, [len(later), stride], blocks, NORM_THREADS)


class _Recorded(NamedTuple):
    passes: _Passes
    graph: Graph


class CudaDrafting:
    @staticmethod
    def takes(decoder: Decoder) -> bool:
        """Its passes only append to KV, and have none of MLX's ops around their layers."""
        rescales = decoder.embedding_scale != 1 or decoder.logit_limit
        return not (decoder.recurrent or decoder.windowed or decoder.layer_inputs or rescales)

    def __init__(self, decoder: Decoder, driver: Driver, constants: Constants) -> None:
        """Compiles all that it will need."""
        self._decoder, self._driver, self._constants = decoder, driver, constants
        shapes = [StepShape.of([1] * rows) for rows in (1, MIN_CHUNK // 2, MIN_CHUNK)]
        samples = [_Passes(decoder, shape, MOST_DEPTH, driver, constants) for shape in shapes]
        self._transpose = driver.compiler.kernel("transpose")
        driver.compiler.wait()
        self._scratch = Scratch(driver, samples[-1].arena.size, (work for it in samples for work in it.work))
        self._graph = lru_cache(KEPT_GRAPHS)(self._record)

    def __call__(
        self, checked: Checked, rows: Sequence[Row], samplings: Sequence[Sampling], positions: Sequence[int], depth: int
    ) -> mx.array:
        driver, base = self._driver, self._scratch.address
        passes, graph = self._graph(StepShape.of([row.length for row in rows]), depth)
        states, single = self._scratch.states(rows), [Row(row.state, 1) for row in rows]
        keys = [
            key_at(sampling.seed, position + column + number)
            for number in range(depth)
            for row, sampling, position in zip(rows, samplings, positions, strict=True)
            for column in range(row.length)
        ]
        uploads = [
            (passes.keys, np.array(keys, np.uint32).tobytes()),
            (passes.rules, np.array(list(map(rules_of, samplings)), np.float32).tobytes()),
            *(
                (ops.table.rows, ops.table.filled(single if number else rows, states, ahead=number))
                for number, ops in enumerate(passes.steps)
            ),
        ]
        arrays = (checked.inputs, passes.inputs), (checked.drawn, passes.drawn), (checked.hidden, passes.hidden)
        mx.async_eval([send(driver, it, base + to.offset) for it, to in arrays if it is not None])  # type: ignore[no-untyped-call]
        with driver.in_order():
            for place, contents in uploads:
                driver.upload(base + place.offset, contents)
            driver.replay(graph)
        numbers = passes.columns.offset // 4, _COLUMN_BYTES // 4
        launch = Launch(self._transpose, [self._scratch.array, None], numbers, (len(rows), 1, 1), 1 + depth)
        return driver.as_op(launch, (len(rows) * (1 + depth),), mx.uint32)

    def _record(self, shape: StepShape, depth: int) -> _Recorded:
        passes = _Passes(self._decoder, shape, depth, self._driver, self._constants)
        return _Recorded(passes, self._scratch.record(passes.work, passes.arena.size))
