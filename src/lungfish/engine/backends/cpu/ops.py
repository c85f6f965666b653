"""Turns a described model into a list of native ops, which one call runs."""

import ctypes
from collections.abc import Sequence
from ctypes import Structure, c_void_p
from itertools import accumulate

import mlx.core as mx

from lungfish.engine.architecture.attention import Attention, LatentAttention, Rotary
from lungfish.engine.architecture.feed_forward import Activation, Dense, Router
from lungfish.engine.architecture.layers import Decoder, Slot
from lungfish.engine.architecture.ops import run_layer
from lungfish.engine.architecture.recurrence import Recurrence, StateSpace
from lungfish.engine.architecture.weights import Linear, Norm
from lungfish.engine.backends.arena import Arena
from lungfish.engine.backends.cpu import step
from lungfish.engine.backends.cpu.matrices import address, matrix_of
from lungfish.engine.backends.cpu.native import COLUMN_STEP, LARGEST_HEAD, Format, Heads, Kernels, Matrix
from lungfish.engine.backends.cpu.step import Buffer, Routes
from lungfish.engine.errors import UnsupportedError

CACHE_LINE = 16  # In floats.
_HEAD_STEP = 8
_ABSENT = Buffer()
_KV_FORMATS = {4: Format.AFFINE4, 8: Format.AFFINE8}


class CpuOps:
    """`Ops` that are noted in `listed`. They point into this object, and into the description."""

    def __init__(self, decoder: Decoder, kernels: Kernels, drafted: bool) -> None:
        """A `drafted` step's list goes on, after the last layer, with the ops of its replay."""
        self.stream = _whole(step.STREAM, decoder.width)
        self.layer_inputs = _whole(step.LAYER_INPUTS, decoder.layer_inputs.table.columns if decoder.layer_inputs else 0)
        self.listed: list[step.Op] = []
        self.starts = [0]  # Of each layer's ops.
        self.arena = Arena(CACHE_LINE)
        self._library = kernels.library
        self._held: list[object] = []
        self._drafted = drafted
        self._to_replay: list[tuple[Buffer, Recurrence, Slot]] = []
        for number in range(len(decoder.layers)):
            run_layer(self, decoder, number)
            self.starts.append(len(self.listed))
        for arguments in self._to_replay:
            self._note_recurrence(*arguments)
            self.release()
        self._list = (step.Op * len(self.listed))(*self.listed)

    def run(self, first: int, end: int, batch: step.NativeBatch) -> None:
        self._library.lf_run(ctypes.byref(self._list[first]), end - first, ctypes.byref(batch))

    def columns(self, x: Buffer, first: int, count: int) -> Buffer:
        return Buffer(x.offset, x.stride, x.first + first, count, x.choices)

    def norm(self, x: Buffer, norm: Norm, onto: Buffer | None = None, scale: float = 1.0) -> Buffer:
        output = onto or self._take(x.width)
        self._note("norm", step.NormOp(x, output, self._norm(norm), scale, bool(onto)))
        return output

    def project(
        self, x: Buffer, linears: Sequence[Linear], onto: Buffer | None = None, routes: Routes | None = None
    ) -> Buffer:
        if onto is None:
            return self._project(x, linears, routes, self._take(_rows(linears), routes.chosen if routes else 0))
        self._note("add", step.AddOp(self._project(x, linears, routes), onto))
        return onto

    def project_heads(self, x: Buffer, stack: Linear) -> Buffer:
        output, [gathered] = self._take(stack.stack * stack.rows), self._borrow([stack.stack * stack.columns])
        self._note("project_heads", step.ProjectHeadsOp(x, gathered, output, matrix_of(stack), stack.stack))
        return output

    def activate(self, activation: Activation, gate: Buffer | None, up: Buffer) -> Buffer:
        output = self._take(up.width, up.choices)
        self._note("activate", step.ActivateOp(gate or _ABSENT, up, output, activation))
        return output

    def inner(self, x: Buffer, mlp: Dense, routes: Routes | None) -> Buffer:
        """Unlike `project` and `activate`, it leaves the projection's room to the next op."""
        output = self._take(mlp.up.rows, routes.chosen if routes else 0)
        *gates, up = self._split(self._project(x, mlp.inputs, routes), [it.rows for it in mlp.inputs])
        self._note("activate", step.ActivateOp(gates[0] if gates else _ABSENT, up, output, mlp.activation))
        return output

    def route(self, scores: Buffer, router: Router) -> Routes:
        if router.count > step.MAX_EXPERTS:
            raise UnsupportedError(f"{router.count} experts have no kernel")
        routes = Routes(self._take(router.chosen * step.CHOICE_WIDTH), router.count, router.chosen)
        vectors = map(self._floats, (router.correction, router.gains))
        self._note("route", step.RouteOp(scores, routes, *vectors, router.renormalises))
        return routes

    def combine(
        self, results: Buffer, routes: Routes, shared: tuple[Buffer, Buffer] | None, onto: Buffer | None
    ) -> Buffer:
        output = onto or self._take(results.width)
        self._note("combine", step.CombineOp(results, *shared or (_ABSENT, _ABSENT), output, routes, bool(onto)))
        return output

    def attend(self, projected: Buffer, attention: Attention, slot: Slot) -> Buffer:
        size = attention.head_size
        if size % (COLUMN_STEP if attention.gated else _HEAD_STEP) or size > LARGEST_HEAD:
            raise UnsupportedError(f"attention with heads of {size} has no kernel")
        heads = Heads(attention.heads, attention.kv_heads, size, attention.scale)
        heads.window, heads.sinks = attention.window or 0, self._floats(attention.sinks)
        if form := slot.quantisation:
            heads.format, heads.group_size = _KV_FORMATS[form.bits], form.group_size
        queries, *own = self._split(projected, [linear.rows for linear in attention.inputs])
        keys, values = (own[0], own[-1]) if own else (_ABSENT, _ABSENT)
        output, [rotated] = self._take(attention.heads * size), self._borrow([attention.heads * size])
        norms = map(self._norm, (attention.query_norm, attention.key_norm, attention.value_norm))
        rest = self._rotary(attention.rotary), heads, slot.first, attention.gated
        self._note("attention", step.AttentionOp(queries, keys, values, rotated, output, *norms, *rest))
        return output

    def attend_latent(
        self, absorbed: Buffer, queries: Buffer, compressed: Buffer, attention: LatentAttention, slot: Slot
    ) -> Buffer:
        count, size, rotated = attention.heads, attention.latent_size, attention.rotary.size
        if size % _HEAD_STEP or not rotated or size + rotated > LARGEST_HEAD or slot.quantisation:
            raise UnsupportedError(f"latents of {size} with keys of {rotated}, in this form, have no kernel")
        output, [joined] = self._take(count * size), self._borrow([count * (size + rotated)])
        heads = Heads(count, 1, size, attention.scale, rotated=rotated)
        rest = self._norm(attention.latent_norm), self._rotary(attention.rotary), heads, slot.first
        self._note("latent_attention", step.LatentAttentionOp(absorbed, queries, compressed, joined, output, *rest))
        return output

    def recur(self, projected: Buffer, recurrence: Recurrence, slot: Slot) -> Buffer:
        keys, values = recurrence.key_size, recurrence.value_size
        if keys % COLUMN_STEP or values % COLUMN_STEP or keys > LARGEST_HEAD:
            raise UnsupportedError(f"a recurrence with heads of {keys} by {values} has no kernel")
        if self._drafted:
            self.arena.keep()
            self._to_replay.append((projected, recurrence, slot))
        return self._note_recurrence(projected, recurrence, slot)

    def release(self) -> None:
        self.arena.release()

    def _note_recurrence(self, projected: Buffer, layer: Recurrence, slot: Slot) -> Buffer:
        keys, values, heads = layer.key_heads * layer.key_size, layer.output.columns, layer.value_heads
        vectors: list[mx.array | None] = [layer.convolution[..., 0].T, layer.log_rates, layer.step_bias]
        if isinstance(layer, StateSpace):
            gates, channels, steps = self._split(projected, [values, layer.channels, heads])
            inputs = [channels, gates, _ABSENT, steps]
            vectors += [layer.convolution_bias, layer.skip, mx.array(layer.step_limits)]
        else:
            inputs = self._split(projected, [layer.channels, values, heads, heads])
            vectors += [None] * 3
        output = self._take(values)
        buffers = *inputs, *self._borrow([keys, keys, values, heads, heads]), output
        sizes = slot.first, layer.taps, layer.key_heads, heads, layer.key_size, layer.value_size
        op = step.RecurrenceOp(*buffers, self._norm(layer.norm), *map(self._floats, vectors), *sizes)
        self._note("recurrence", op)
        return output

    def _project(
        self, x: Buffer, linears: Sequence[Linear], routes: Routes | None, output: Buffer | None = None
    ) -> Buffer:
        """With no `output`, the result is in borrowed room."""
        gathers = routes is not None and not x.choices
        widths = [x.width if gathers else 0, 0 if output else _rows(linears)]
        gathered, borrowed = self._borrow(widths, routes.chosen if routes else 0)
        if gathers:
            self._note("gather", step.GatherOp(x, gathered, routes))
        matrices = (Matrix * len(linears))(*map(matrix_of, linears))
        op = step.ProjectOp(gathered if gathers else x, output or borrowed, matrices, len(linears))
        if routes:
            self._note("project_experts", step.ProjectExpertsOp(op, routes))
        else:
            self._note("project", op)
        return output or borrowed

    def _note(self, name: str, arguments: Structure) -> None:
        self._held.append(arguments)
        function = ctypes.cast(self._library[f"lf_{name}_op"], c_void_p)
        self.listed.append(step.Op(function, ctypes.addressof(arguments)))

    def _take(self, width: int, choices: int = 0) -> Buffer:
        return _whole(self.arena.take(width * max(1, choices)), width, choices)

    def _borrow(self, widths: Sequence[int], choices: int = 0) -> list[Buffer]:
        """They last only until more room is asked for."""
        sizes = [(width + -width % CACHE_LINE) * max(1, choices) for width in widths]
        offsets = accumulate(sizes, initial=self.arena.borrow(sum(sizes)))
        return [_whole(offset, width, choices) for offset, width in zip(offsets, widths, strict=False)]

    def _split(self, x: Buffer, widths: Sequence[int]) -> list[Buffer]:
        return [self.columns(x, end - width, width) for width, end in zip(widths, accumulate(widths), strict=True)]

    def _norm(self, norm: Norm | None) -> step.NormWeights:
        return step.NormWeights(self._floats(norm.weight), norm.epsilon) if norm else step.NormWeights()

    def _rotary(self, rotary: Rotary | None) -> step.NativeRotary:
        if rotary is None:
            return step.NativeRotary()
        return step.NativeRotary(self._floats(rotary.frequencies), rotary.gain, rotary.size // 2, rotary.sections)

    def _floats(self, array: mx.array | None) -> int | None:
        if array is None:
            return None
        self._held.append(floats := mx.contiguous(array.astype(mx.float32)))
        return address(floats)


def _whole(offset: int, width: int, choices: int = 0) -> Buffer:
    return Buffer(offset, width, 0, width, choices)


def _rows(linears: Sequence[Linear]) -> int:
    return sum(linear.rows for linear in linears)
