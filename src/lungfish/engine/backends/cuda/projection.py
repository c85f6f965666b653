"""The launches that read weights, both within a layer and for the embedding, the final norm and the head."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from lungfish.engine.architecture.feed_forward import Activation
from lungfish.engine.architecture.weights import Linear, Norm
from lungfish.engine.backends.cuda.compiler import Compiler, Macro
from lungfish.engine.backends.cuda.launches import THREADS, WARP, Activations, Launch, Pointer, ceil_div
from lungfish.engine.backends.cuda.routing import Routes
from lungfish.engine.errors import UnsupportedError

STRIP = 128  # As in weights.cuh.
MATRICES = 4  # In one launch of project.cu.
NORM_THREADS = 256
# The WARPS and PAIRS that were fastest on an H200, for up to so many rows of weights in a launch. With few blocks, more
# warps are needed to keep memory busy.
TILINGS = ((4096, (16, 1)), (65536, (8, 2)), (math.inf, (4, 2)))
ROUTED_TILING = 4, 1


class Format(NamedTuple):
    bits: int  # In a weight.
    group: int
    floats: bool = False  # Whether its codes are MXFP4's.


@dataclass(frozen=True)
class Ending:
    """What a product does with its sums. For an activation with a gate, its two matrices are a gate and an up."""

    activation: Activation | None = None
    adds: bool = False

    @property
    def gated(self) -> bool:
        return self.activation not in (None, Activation.SQUARED_RELU)


class Rows(NamedTuple):
    """Whole rows outside a step's activations. MLX makes the result of a launch that is one of its ops."""

    place: Pointer
    stride: int
    choices: int = 1


def project_launch(
    compiler: Compiler,
    x: Activations | Rows,
    placed: Sequence[tuple[Linear, int]],
    out: Activations | Rows,
    tokens: int,
    ending: Ending,
    routes: Routes | None = None,
) -> Launch:
    """Each matrix comes with the column of `out` at which its results start. All have one form, unless gated.

    A stack without `routes` has a matrix for each head of `x`.
    """
    linears = [linear for linear, _ in placed]
    first, unused = linears[0], MATRICES - len(placed)
    heads = 1 if routes else first.stack
    tiles = 1 if routes or tokens <= 8 else 2 if tokens <= 16 else 4
    warps, pairs = tiling(linears, tiles, bool(routes))
    blocks = ceil_div(first.rows, 8 * pairs) if ending.gated else sum(ceil_div(it.rows, 16 * pairs) for it in linears)
    macros = {"TILES": tiles, "WARPS": warps, "PAIRS": pairs, "HEADS": heads, "HEAD": x.stride // heads}
    kernel = compiler.kernel("project", **_product_macros(linears, ending, routes, x.choices), **macros)
    matrices = [pointer for linear in linears for pointer in _pointers_of(linear)] + [None] * 4 * unused
    pointers = [x.place, *matrices, *(routes.lists if routes else [None] * 3), out.place]
    places = [number for linear, column in placed for number in (linear.rows, column)] + [0, 0] * unused
    grid = routes.most_tiles if routes else ceil_div(tokens, 8 * tiles), blocks, heads
    shared_bytes = 4 * warps * 8 * tiles * (16 * pairs + 4)  # A `Shares` for each warp.
    return Launch(kernel, pointers, [tokens, out.stride, *places], grid, WARP * warps, shared_bytes)


def plain_launch(compiler: Compiler, x: Pointer, linear: Linear, out: Pointer, tokens: int) -> Launch:
    return project_launch(compiler, Rows(x, linear.columns), [(linear, 0)], Rows(out, linear.rows), tokens, Ending())


def experts_launch(
    compiler: Compiler,
    x: Activations,
    placed: Sequence[tuple[Linear, int]],
    out: Activations,
    tokens: int,
    ending: Ending,
    routes: Routes,
) -> Launch:
    """As `project_launch`, for a long chunk and one stack, or a gate's and an up's."""
    stacks, results = [stack for stack, _ in placed], out.place + 2 * placed[0][1]
    kernel = compiler.kernel("experts", **_product_macros(stacks, ending, routes, x.choices))
    pointers = x.place, *_pointers_of(stacks[0]), *_pointers_of(stacks[-1]), *routes.lists, results
    blocks = ceil_div(len(stacks) * stacks[0].rows, THREADS), routes.most_tiles, 1
    return Launch(kernel, pointers, [tokens, stacks[0].rows, out.stride], blocks, THREADS)


def tiling(linears: Sequence[Linear], tiles: int, routed: bool) -> tuple[int, int]:
    """WARPS and PAIRS for project.cu. The warps set the order of rounding, so they must not depend on `tiles`."""
    rows, bits = sum(it.stack * it.rows for it in linears), max(format_of(linear).bits for linear in linears)
    warps, pairs = ROUTED_TILING if routed else next(both for most, both in TILINGS if rows <= most)
    fit_in_registers = 4 if bits <= 4 else 2 if bits <= 8 else 1
    return min(warps, ceil_div(linears[0].columns, STRIP)), min(pairs * (2 if tiles > 2 else 1), fit_in_registers)


def norm_launch(
    compiler: Compiler,
    norm: Norm,
    pointers: tuple[Pointer, Pointer, Pointer],
    tokens: int,
    strides: tuple[int, int] | None = None,
    sum_scale: float | None = None,
) -> Launch:
    """`pointers` are to the input, the gains and the result. With a `sum_scale` it adds to the result."""
    width = norm.weight.size
    x_stride, stride = strides or (width, width)
    macros = {"X_STRIDE": x_stride, "STRIDE": stride, "RESIDUAL": sum_scale is not None}
    kernel = compiler.kernel("norm", WIDTH=width, EPSILON=norm.epsilon, **macros)
    return Launch(kernel, pointers, struct.unpack("i", struct.pack("f", sum_scale or 0)), (tokens, 1, 1), NORM_THREADS)


def unpack_launch(compiler: Compiler, linear: Linear, ids: Pointer, count: int, out: Pointer) -> Launch:
    """The `count` rows that `ids` name, or else the first."""
    kernel = compiler.kernel("unpack", **_format_macros(linear), DEPTH=linear.columns, GATHERS=ids is not None)
    return Launch(kernel, [ids, *_pointers_of(linear), out], [linear.rows], (count, 1, 1), THREADS)


def format_of(linear: Linear) -> Format:
    form = linear.quantisation
    if form and (form.mode not in ("affine", "mxfp4") or form.group_size % 32):
        raise UnsupportedError(f"{form.mode} quantisation in groups of {form.group_size} has no kernel")
    mxfp4 = bool(form and form.mode == "mxfp4")
    floats = (linear.minima, None if mxfp4 else linear.scales) if form else (linear.weight,)
    if any(array is not None and array.dtype != mx.bfloat16 for array in (linear.bias, *floats)):
        raise UnsupportedError("the weights are neither bfloat16 nor quantised from it")
    if linear.columns % 8:
        raise UnsupportedError("a layer's width is not a multiple of 8")
    return Format(form.bits, form.group_size, mxfp4) if form else Format(16, 1)


def _product_macros(linears: Sequence[Linear], ending: Ending, routes: Routes | None, choices: int) -> dict[str, Macro]:
    """For product.cuh. The input has a row for each token, or for each of its `choices`."""
    if len({linear.bias is None for linear in linears}) > 1:
        raise UnsupportedError("a gate and its up projection differ in having a bias")
    return {
        **_format_macros(linears[0]),
        **_format_macros(linears[-1], "LOWER_"),
        "DEPTH": linears[0].columns,
        "ACTIVATION": int(ending.activation or 0),
        "BIAS": linears[0].bias is not None,
        "RESIDUAL": ending.adds,
        "ROUTED": routes.router.chosen // choices if routes else 0,
    }


def _format_macros(linear: Linear, prefix: str = "") -> dict[str, int]:
    return {prefix + name.upper(): value for name, value in format_of(linear)._asdict().items()}


def _pointers_of(linear: Linear) -> list[Pointer]:
    return [linear.weight, linear.scales, linear.minima, linear.bias]
