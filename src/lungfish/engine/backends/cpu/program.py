"""Runs a described model's whole step in one native call, for sequences of any mix of lengths."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np

from lungfish.engine.architecture.layers import Decoder
from lungfish.engine.architecture.ops import run_layer
from lungfish.engine.arrays import to_host
from lungfish.engine.backends.cpu import step
from lungfish.engine.backends.cpu.matrices import address, matrix_of
from lungfish.engine.backends.cpu.native import Kernels
from lungfish.engine.forward.batch import Row, positions_of
from lungfish.engine.state import Buffers

_LINE_BYTES = step.CACHE_LINE * mx.float32.size


class CpuProgram:
    dtype = mx.float32
    most_rows = 1024  # They are listed on the stack.

    def __init__(self, decoder: Decoder, kernels: Kernels) -> None:
        self._decoder = decoder
        self._library = kernels.library
        self._embedding, self._head = matrix_of(decoder.embedding), matrix_of(decoder.head)
        self._ops = step.CpuOps(kernels)
        self._starts = [0]  # Of each layer's ops.
        for number, layer in enumerate(decoder.layers):
            run_layer(self._ops, step.Buffer(step.STREAM, decoder.width), layer, number)
            self._starts.append(len(self._ops.listed))
        self._list = (step.Op * len(self._ops.listed))(*self._ops.listed)
        self._addresses: WeakKeyDictionary[Buffers, ctypes.Array[ctypes.c_void_p]] = WeakKeyDictionary()

    def embed(self, ids: mx.array) -> mx.array:
        rows = to_host(ids)
        if rows.max() >= self._embedding.rows:
            raise ValueError(f"Token ids must be below {self._embedding.rows}.")
        embedded = np.empty((len(rows), self._embedding.columns), np.float32)
        self._library.lf_unpack_rows(self._embedding, address(rows), len(rows), address(embedded))
        return mx.array(embedded)

    def run(self, stream: mx.array, rows: Sequence[Row], layers: range) -> mx.array:
        stream = mx.asarray(stream, copy=True)
        scratch = mx.zeros(self._ops.arena.size * len(stream) + step.CACHE_LINE)
        mx.eval(stream, scratch)
        lengths = [row.length for row in rows]
        sequences = (step.SequenceRow * len(rows))(*map(self._sequence, rows, accumulate(lengths, initial=0)))
        sequence_of, positions = np.repeat(np.arange(len(rows), dtype=np.int32), lengths), positions_of(rows)
        aligned = address(scratch) + -address(scratch) % _LINE_BYTES
        batch = step.Batch(
            sequences, address(sequence_of), address(positions), address(stream), aligned, len(rows), len(stream)
        )
        first, end = self._starts[layers.start], self._starts[layers.stop]
        self._library.lf_run(ctypes.byref(self._list[first]), end - first, ctypes.byref(batch))
        return stream

    def norm(self, stream: mx.array) -> mx.array:
        return mx.fast.rms_norm(stream, self._decoder.norm.weight, self._decoder.norm.epsilon)

    def head(self, hidden: mx.array) -> mx.array:
        logits = mx.zeros((len(hidden), self._head.rows))
        mx.eval(hidden, logits)
        self._library.lf_matmul(self._head, address(hidden), len(hidden), address(logits))
        return logits

    def _sequence(self, row: Row, first: int) -> step.SequenceRow:
        if (buffers := row.state.buffers()) not in self._addresses:
            arrays = [array for layer in buffers.layers for array in layer]
            self._addresses[buffers] = (ctypes.c_void_p * len(arrays))(*map(address, arrays))
        return step.SequenceRow(
            address(self._addresses[buffers]), row.state.computed, buffers.capacity, first, row.length
        )
