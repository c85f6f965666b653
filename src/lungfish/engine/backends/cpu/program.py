"""Runs a described model's whole step in one native call, from a list of ops in the structures of kernels/step.h."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_float, c_int32, c_int64, c_void_p
from itertools import accumulate
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np

from lungfish.engine.architecture.layers import Attention, Decoder, Dense, Experts, GatedDelta, Linear, Norm
from lungfish.engine.architecture.ops import run_layer
from lungfish.engine.arrays import to_host
from lungfish.engine.backends.arena import Arena
from lungfish.engine.backends.cpu.matrices import address, blank, matrix_of
from lungfish.engine.backends.cpu.native import COLUMN_STEP, LARGEST_HEAD, Heads, Kernels, Matrix, Rowwise, fields
from lungfish.engine.errors import UnsupportedError
from lungfish.engine.forward.batch import Replay, Row, positions_of
from lungfish.engine.state import Buffers

MAX_EXPERTS = 4096
CACHE_LINE = 16  # In floats.
STREAM = -1  # The offset that stands for the residual stream.
_CHOICE_WIDTH = 3  # Of `struct choice`, in floats.


class SequenceRow(Structure):
    _fields_ = (("buffers", c_void_p), *fields(c_int64, "past capacity"), *fields(c_int32, "first length"))


class NativeBatch(Structure):
    _fields_ = (
        ("sequences", POINTER(SequenceRow)),
        *fields(c_void_p, "sequence_of positions stream scratch"),
        *fields(c_int32, "count tokens drafted"),
    )


class Buffer(Structure):
    _fields_ = fields(c_int64, "offset width")


class Op(Structure):
    _fields_ = fields(c_void_p, "run arguments")


class NormWeights(Structure):
    _fields_ = (("weights", c_void_p), ("epsilon", c_float))


class NormOp(Structure):
    _fields_ = (*fields(Buffer, "input output"), ("norm", NormWeights))


class ProjectOp(Structure):
    _fields_ = (*fields(Buffer, "input output"), ("matrices", POINTER(Matrix)), ("count", c_int32))


class PointwiseOp(Structure):
    _fields_ = fields(Buffer, "input output")


class AttentionOp(Structure):
    _fields_ = (
        *fields(Buffer, "input queries output"),
        *fields(NormWeights, "query_norm key_norm"),
        ("frequencies", c_void_p),
        ("heads", Heads),
        ("gain", c_float),
        *fields(c_int32, "layer pairs gated"),
        ("sections", c_int32 * 2),
    )


class DeltaOp(Structure):
    _fields_ = (
        *fields(Buffer, "input queries keys values decays strengths output"),
        ("norm", NormWeights),
        *fields(c_void_p, "convolution log_rates step_bias"),
        *fields(c_int32, "layer taps key_heads value_heads key_size value_size"),
    )


class ExpertsOp(Structure):
    _fields_ = (
        *fields(Buffer, "input scores shared output choices gathered projected inner"),
        *fields(Matrix, "gate up down"),
        *fields(c_int32, "count chosen renormalises"),
    )


class CpuOps:
    """`Ops` that are noted in `listed`. They point into this object, and into the description."""

    def __init__(self, decoder: Decoder, kernels: Kernels, drafted: bool) -> None:
        """A `drafted` step's list goes on, after the last layer, with the ops of its replay."""
        self.listed: list[Op] = []
        self.starts = [0]  # Of each layer's ops.
        self.arena = Arena(CACHE_LINE)
        self._library = kernels.library
        self._held: list[object] = []
        self._drafted = drafted
        self._to_replay: list[tuple[Buffer, GatedDelta, int]] = []
        for number, layer in enumerate(decoder.layers):
            run_layer(self, Buffer(STREAM, decoder.width), layer, number)
            self.starts.append(len(self.listed))
        for arguments in self._to_replay:
            self._note_delta(*arguments)
            self.arena.release()
        self._list = (Op * len(self.listed))(*self.listed)

    def run(self, first: int, end: int, batch: NativeBatch) -> None:
        self._library.lf_run(ctypes.byref(self._list[first]), end - first, ctypes.byref(batch))

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        self._note("norm", NormOp(x, output := self._buffer(x.width), self._norm(norm)))
        return output

    def project(self, x: Buffer, linears: Sequence[Linear]) -> Buffer:
        output = self._buffer(sum(linear.rows for linear in linears))
        self._note("project", ProjectOp(x, output, (Matrix * len(linears))(*map(matrix_of, linears)), len(linears)))
        return output

    def swiglu(self, x: Buffer, mlp: Dense) -> Buffer:
        both, output = self.project(x, [mlp.gate, mlp.up]), self._buffer(mlp.gate.rows)
        self._note("swiglu", PointwiseOp(both, output))
        return output

    def attend(self, projected: Buffer, attention: Attention, layer: int) -> Buffer:
        size, rotary = attention.head_size, attention.rotary
        if size % (COLUMN_STEP if attention.gated else 8) or size > LARGEST_HEAD:
            raise UnsupportedError(f"attention with heads of {size} has no kernel")
        queries, output = (self._buffer(attention.heads * size) for _ in range(2))
        norms = map(self._norm, attention.head_norms) if attention.head_norms else (NormWeights(), NormWeights())
        heads = Heads(attention.heads, attention.kv_heads, size, attention.scale)
        rest = self._floats(rotary.frequencies), heads, rotary.gain, layer, rotary.size // 2, attention.gated
        self._note("attention", AttentionOp(projected, queries, output, *norms, *rest, rotary.sections))
        return output

    def gated_delta(self, projected: Buffer, delta: GatedDelta, layer: int) -> Buffer:
        if delta.key_size % COLUMN_STEP or delta.value_size % COLUMN_STEP or delta.key_size > LARGEST_HEAD:
            raise UnsupportedError(f"gated delta with heads of {delta.key_size} by {delta.value_size} has no kernel")
        if self._drafted:
            self.arena.keep()
            self._to_replay.append((projected, delta, layer))
        return self._note_delta(projected, delta, layer)

    def _note_delta(self, projected: Buffer, delta: GatedDelta, layer: int) -> Buffer:
        keys, values, heads = delta.key_heads * delta.key_size, delta.gate.rows, delta.value_heads
        buffers = [self._buffer(width) for width in (keys, keys, values, heads, heads, values)]
        vectors = map(self._floats, (delta.convolution[..., 0].T, delta.log_rates, delta.step_bias))
        sizes = delta.taps, delta.key_heads, heads, delta.key_size, delta.value_size
        self._note("delta", DeltaOp(projected, *buffers, self._norm(delta.norm), *vectors, layer, *sizes))
        return buffers[-1]

    def add_projection(self, stream: Buffer, x: Buffer, linear: Linear) -> Buffer:
        self._note("add", PointwiseOp(self.project(x, [linear]), stream))
        self.arena.release()
        return stream

    def add_experts(self, stream: Buffer, x: Buffer, experts: Experts, scores: Buffer, shared: Buffer | None) -> Buffer:
        stack, count = experts.stack, experts.router.rows
        if count > MAX_EXPERTS:
            raise UnsupportedError(f"{count} experts have no kernel")
        widths = _CHOICE_WIDTH, x.width, 2 * stack.gate.rows, stack.gate.rows
        buffers = [x, scores, shared or Buffer(), stream, *(self._buffer(experts.chosen * width) for width in widths)]
        matrices = map(matrix_of, (stack.gate, stack.up, stack.down))
        self._note("experts", ExpertsOp(*buffers, *matrices, count, experts.chosen, experts.renormalises))
        self.arena.release()
        return stream

    def _note(self, name: str, arguments: Structure) -> None:
        self._held.append(arguments)
        self.listed.append(Op(ctypes.cast(self._library[f"lf_{name}_op"], c_void_p), ctypes.addressof(arguments)))

    def _buffer(self, width: int) -> Buffer:
        return Buffer(self.arena.take(width), width)

    def _norm(self, norm: Norm) -> NormWeights:
        return NormWeights(self._floats(norm.weight), norm.epsilon)

    def _floats(self, array: mx.array) -> int:
        self._held.append(floats := mx.contiguous(array.astype(mx.float32)))
        return address(floats)


class CpuProgram:
    dtype = mx.float32
    most_rows = 1024  # They are listed on the stack.

    def __init__(self, decoder: Decoder, kernels: Kernels) -> None:
        self._decoder = decoder
        self._library = kernels.library
        self._embedding = matrix_of(decoder.embedding)
        self._matrices = {it: matrix_of(it) for it in decoder.outer_linears}
        self._ops = CpuOps(decoder, kernels, drafted=False)
        self._drafted_ops = CpuOps(decoder, kernels, drafted=True) if decoder.recurrent else self._ops
        self._addresses: WeakKeyDictionary[Buffers, ctypes.Array[ctypes.c_void_p]] = WeakKeyDictionary()

    def embed(self, ids: mx.array) -> mx.array:
        rows = np.ascontiguousarray(to_host(ids))
        if rows.max() >= self._embedding.rows:
            raise ValueError(f"Token ids must be below {self._embedding.rows}.")
        embedded = np.empty((len(rows), self._embedding.columns), np.float32)
        self._library.lf_unpack_rows(self._embedding, address(rows), len(rows), address(embedded))
        return mx.array(embedded)

    def run(self, stream: mx.array, rows: Sequence[Row], layers: range) -> mx.array:
        ops = self._ops
        batch = self._batch(stream := mx.array(to_host(stream)), rows, ops)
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
        batch = NativeBatch(
            sequences, address(sequence_of), address(positions), address(stream), aligned, len(rows), len(stream)
        )
        batch.pointed_to = stream, scratch, sequence_of, positions
        return batch

    def _sequence(self, row: Row, first: int) -> SequenceRow:
        if (buffers := row.state.buffers()) not in self._addresses:
            arrays = [array for layer in buffers.layers for array in layer]
            self._addresses[buffers] = (ctypes.c_void_p * len(arrays))(*map(address, arrays))
        return SequenceRow(address(self._addresses[buffers]), row.state.computed, buffers.capacity, first, row.length)
