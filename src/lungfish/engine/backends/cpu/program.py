"""Runs a described model's whole step in one native call."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np

from lungfish.engine.architecture.layers import Decoder
from lungfish.engine.architecture.weights import Linear, Norm
from lungfish.engine.arrays import to_host
from lungfish.engine.backends.cpu.matrices import address, blank, matrix_of
from lungfish.engine.backends.cpu.native import Kernels, Rowwise
from lungfish.engine.backends.cpu.ops import CACHE_LINE, CpuOps
from lungfish.engine.backends.cpu.step import NativeBatch, SequenceRow
from lungfish.engine.forward.batch import Replay, Row, positions_of
from lungfish.engine.state import Buffers


class CpuProgram:
    dtype = mx.float32
    most_rows = 1024  # They are listed on the stack.

    def __init__(self, decoder: Decoder, kernels: Kernels) -> None:
        self._library = kernels.library
        self._matrices = {it: matrix_of(it) for it in (*decoder.tables, *decoder.outer_linears)}
        self._ops = CpuOps(decoder, kernels, drafted=False)
        self._drafted_ops = CpuOps(decoder, kernels, drafted=True) if decoder.recurrent else self._ops
        self._addresses: WeakKeyDictionary[Buffers, ctypes.Array[ctypes.c_void_p]] = WeakKeyDictionary()

    def embed(self, ids: mx.array, table: Linear) -> mx.array:
        rows, matrix = np.ascontiguousarray(to_host(ids)), self._matrices[table]
        if rows.max() >= matrix.rows:
            raise ValueError(f"Token ids must be below {matrix.rows}.")
        embedded = np.empty((len(rows), matrix.columns), np.float32)
        self._library.lf_unpack_rows(matrix, address(rows), len(rows), address(embedded))
        return mx.array(embedded)

    def run(self, stream: mx.array, layer_inputs: mx.array | None, rows: Sequence[Row], layers: range) -> mx.array:
        ops = self._ops
        batch = self._batch(stream := mx.array(to_host(stream)), rows, ops)
        if layer_inputs is not None:
            batch.layer_inputs = address(layer_inputs)
        ops.run(ops.starts[layers.start], ops.starts[layers.stop], batch)
        return stream

    def run_drafted(self, stream: mx.array, rows: Sequence[Row]) -> tuple[mx.array, Replay]:
        ops = self._drafted_ops
        batch = self._batch(stream := mx.array(to_host(stream)), rows, ops)
        batch.drafted = True
        ops.run(0, ops.starts[-1], batch)

        def replay(kept: Sequence[int]) -> None:
            batch.drafted = False
            for number, length in enumerate(kept):
                batch.sequences[number].length = length
            ops.run(ops.starts[-1], len(ops.listed), batch)

        return stream, replay

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        weights, result = np.ascontiguousarray(to_host(norm.weight.astype(mx.float32))), blank(*x.shape)
        self._library.lf_rms_norm(Rowwise(address(x), address(result), *x.shape, address(weights), None, norm.epsilon))
        return result

    def project(self, x: mx.array, linear: Linear) -> mx.array:
        result = blank(len(x), linear.rows)
        self._library.lf_matmul(self._matrices[linear], address(x), len(x), address(result))
        return result

    def stage(self, stream: mx.array) -> None:
        """There is no launch to make quicker."""

    def drafting(self) -> None:
        """The host is the device."""

    def _batch(self, stream: mx.array, rows: Sequence[Row], ops: CpuOps) -> NativeBatch:
        scratch = blank(ops.arena.size * len(stream) + CACHE_LINE)
        lengths = [row.length for row in rows]
        sequences = (SequenceRow * len(rows))(*map(self._sequence, rows, accumulate(lengths, initial=0)))
        sequence_of, positions = np.repeat(np.arange(len(rows), dtype=np.int32), lengths), positions_of(rows)
        aligned = address(scratch) + -address(scratch) % (CACHE_LINE * scratch.itemsize)  # Rounded up.
        starts = map(address, (sequence_of, positions, stream))
        batch = NativeBatch(sequences, *starts, scratch=aligned, count=len(rows), tokens=len(stream))
        batch.pointed_to = stream, scratch, sequence_of, positions
        return batch

    def _sequence(self, row: Row, first: int) -> SequenceRow:
        if (buffers := row.state.buffers()) not in self._addresses:
            arrays = [array for layer in buffers.layers for array in layer]
            self._addresses[buffers] = (ctypes.c_void_p * len(arrays))(*map(address, arrays))
        room = buffers.capacity, buffers.window.start, len(buffers.window)
        return SequenceRow(address(self._addresses[buffers]), row.state.computed, *room, first, row.length, row.mutual)
