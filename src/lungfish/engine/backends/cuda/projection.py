"""The launches that read weights, both within a layer and for the embedding, the final norm and the head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from lungfish.engine.architecture.weights import Linear
from lungfish.engine.backends.cuda.compiler import Compiler, Macro
from lungfish.engine.backends.cuda.launches import Launch, Pointer, ceil_div
from lungfish.engine.errors import UnsupportedError

STRIP = 128  # As in weights.cuh.
MATRICES = 4  # In one launch of project.cu.
THREADS = 128  # Of a block, in most kernels.
NORM_THREADS = 256
# The WARPS and PAIRS that were fastest on an H200, for up to so many rows of weights in a launch. With few blocks, more
# warps are needed to keep memory busy.
TILINGS = ((4096, (16, 1)), (65536, (8, 2)), (math.inf, (4, 2)))
ROUTED_TILING = 4, 1


@dataclass(frozen=True)
class Routes:
    """What route.cu has listed."""

    pointers: tuple[Pointer, Pointer, Pointer]  # Its counts, tiles and members.
    most_tiles: int
    choices_per_input: int


def project_launch(
    compiler: Compiler,
    x: Pointer,
    placed: Sequence[tuple[Linear, int]],
    out: Pointer,
    stride: int,
    tokens: int,
    *,
    gated: bool = False,
    adds: bool = False,
    routes: Routes | None = None,
) -> Launch:
    """Each matrix comes with the column of `out` at which its results start. All have one form, unless `gated`."""
    linears = [linear for linear, _ in placed]
    first, unused = linears[0], MATRICES - len(placed)
    if len({linear.bias is None for linear in linears}) > 1:
        raise UnsupportedError("a gate and its up projection differ in having a bias")
    tiles = 1 if routes or tokens <= 8 else 2 if tokens <= 16 else 4
    warps, pairs = tiling(linears, tiles, bool(routes))
    blocks = ceil_div(first.rows, 8 * pairs) if gated else sum(ceil_div(linear.rows, 16 * pairs) for linear in linears)
    kernel = compiler.kernel(
        "project",
        **product_macros(first, linears[-1], gated),
        TILES=tiles,
        WARPS=warps,
        PAIRS=pairs,
        BIAS=first.bias is not None,
        RESIDUAL=adds,
        ROUTED=routes.choices_per_input if routes else 0,
    )
    matrices = [pointer for linear in linears for pointer in pointers_of(linear)] + [None] * 4 * unused
    pointers = [x, *matrices, *(routes.pointers if routes else [None] * 3), out]
    places = [number for linear, column in placed for number in (linear.rows, column)] + [0, 0] * unused
    token_blocks = routes.most_tiles if routes else ceil_div(tokens, 8 * tiles)
    shared_bytes = 4 * warps * 8 * tiles * (16 * pairs + 4)  # A `Shares` for each warp.
    return Launch(kernel, pointers, [tokens, stride, *places], (token_blocks, blocks, 1), 32 * warps, shared_bytes)


def tiling(linears: Sequence[Linear], tiles: int, routed: bool) -> tuple[int, int]:
    """WARPS and PAIRS for project.cu. The warps set the order of rounding, so they must not depend on `tiles`."""
    rows, bits = sum(linear.rows for linear in linears), max(format_of(linear)[0] for linear in linears)
    warps, pairs = ROUTED_TILING if routed else next(both for most, both in TILINGS if rows <= most)
    fit_in_registers = 4 if bits <= 4 else 2 if bits <= 8 else 1
    return min(warps, ceil_div(linears[0].columns, STRIP)), min(pairs * (2 if tiles > 2 else 1), fit_in_registers)


def norm_launch(
    compiler: Compiler, x: Pointer, gains: mx.array, epsilon: float, out: Pointer, tokens: int, stride: int = 0
) -> Launch:
    kernel = compiler.kernel("norm", WIDTH=gains.size, EPSILON=epsilon, STRIDE=stride or gains.size)
    return Launch(kernel, [x, gains, out], [], (tokens, 1, 1), NORM_THREADS)


def unpack_launch(compiler: Compiler, linear: Linear, ids: Pointer, count: int, out: Pointer) -> Launch:
    """The `count` rows that `ids` name, or else the first."""
    bits, group = format_of(linear)
    kernel = compiler.kernel("unpack", BITS=bits, GROUP=group, DEPTH=linear.columns, GATHERS=ids is not None)
    return Launch(kernel, [ids, *pointers_of(linear), out], [linear.rows], (count, 1, 1), THREADS)


def product_macros(upper: Linear, lower: Linear, gated: bool) -> dict[str, Macro]:
    """For product.cuh."""
    names = "BITS", "GROUP", "LOWER_BITS", "LOWER_GROUP", "DEPTH", "GATED"
    return dict(zip(names, (*format_of(upper), *format_of(lower), upper.columns, gated), strict=True))


def pointers_of(linear: Linear) -> list[Pointer]:
    return [linear.weight, linear.scales, linear.minima, linear.bias]


def format_of(linear: Linear) -> tuple[int, int]:
    """Bits in a weight, and weights in a group."""
    form = linear.quantisation
    floats = (linear.bias, linear.scales, linear.minima) if form else (linear.bias, linear.weight)
    if form and (form.mode != "affine" or form.group_size % 32):
        raise UnsupportedError(f"{form.mode} quantisation in groups of {form.group_size} has no kernel")
    if any(array is not None and array.dtype != mx.bfloat16 for array in floats):
        raise UnsupportedError("the weights are neither bfloat16 nor quantised from it")
    if linear.columns % 8:
        raise UnsupportedError("a layer's width is not a multiple of 8")
    return (form.bits, form.group_size) if form else (16, 1)
