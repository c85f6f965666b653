"""Products with weights: one kernel for a few tokens, and for a long chunk cuBLAS, on weights unpacked just before."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import mlx.core as mx

from lungfish.engine.architecture.layers import Dense, Linear, Norm
from lungfish.engine.backends.cuda.blas import WORKSPACE_BYTES
from lungfish.engine.backends.cuda.compiler import Compiler, Macro
from lungfish.engine.backends.cuda.launches import (
    FEW_TOKENS,
    Activations,
    Launch,
    Pointer,
    Product,
    Step,
    ceil_div,
    padded_tokens,
)
from lungfish.engine.errors import UnsupportedError

STRIP = 128  # As in weights.cuh.
MATRICES = 4  # In one launch of project.cu.
THREADS = 128  # Of unpack.cu and swiglu.cu.
NORM_THREADS = 256
NARROW, WIDE = 4096, 65536  # Rows of weights in a launch.


@dataclass(frozen=True)
class Routes:
    """What route.cu has listed."""

    pointers: tuple[Pointer, Pointer, Pointer]  # Its counts, tiles and members.
    most_tiles: int
    choices_per_input: int


def norm(step: Step, x: Activations, by: Norm) -> Activations:
    out = step.activations(x.stride)
    gains = step.constants.of(by.weight, mx.bfloat16)
    step.work.append(norm_launch(step.compiler, x.place, gains, by.epsilon, out.place, step.shape.tokens))
    return out


def project(step: Step, x: Activations, linears: Sequence[Linear], onto: Activations | None = None) -> Activations:
    """Their results side by side, or added `onto` existing ones."""
    out = onto or step.activations(sum(linear.rows for linear in linears))
    alike: dict[object, list[tuple[Linear, int]]] = defaultdict(list)
    for linear, column in zip(linears, accumulate((linear.rows for linear in linears), initial=0), strict=False):
        if step.shape.few or linear.rows <= FEW_TOKENS or linear.rows % 8 or column % 8:
            alike[format_of(linear), linear.bias is None].append((linear, column))
        else:
            _multiply_long(step, x, linear, out, column, adds=bool(onto))
    for placed in alike.values():
        for first in range(0, len(placed), MATRICES):
            some = placed[first : first + MATRICES]
            step.work.append(
                project_launch(step.compiler, x.place, some, out.place, out.stride, step.shape.tokens, adds=bool(onto))
            )
    return out


def swiglu(step: Step, x: Activations, mlp: Dense) -> Activations:
    out = step.activations(mlp.gate.rows)
    if step.shape.few:
        halves = [(mlp.gate, 0), (mlp.up, 0)]
        step.work.append(
            project_launch(step.compiler, x.place, halves, out.place, out.stride, step.shape.tokens, gated=True)
        )
    else:
        both = project(step, x, [mlp.gate, mlp.up])
        blocks = step.shape.tokens, ceil_div(out.stride, 8 * THREADS), 1
        step.work.append(Launch(step.compiler.kernel("swiglu"), [both.place, out.place], [out.stride], blocks, THREADS))
    return out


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
    numbers = [
        tokens,
        stride,
        *(number for linear, column in placed for number in (linear.rows, column)),
        *[0, 0] * unused,
    ]
    token_blocks = routes.most_tiles if routes else ceil_div(tokens, 8 * tiles)
    return Launch(
        kernel,
        pointers,
        numbers,
        (token_blocks, blocks, 1),
        32 * warps,
        shared_bytes=4 * warps * 8 * tiles * (16 * pairs + 4),
    )


def tiling(linears: Sequence[Linear], tiles: int, routed: bool) -> tuple[int, int]:
    """The WARPS and PAIRS of project.cu that were fastest on an H200. Few blocks need more warps to keep memory busy.

    The warps set the order of rounding, so they must not follow the number of tokens.
    """
    rows, bits = sum(linear.rows for linear in linears), max(format_of(linear)[0] for linear in linears)
    warps, pairs = (4, 1) if routed else (16, 1) if rows <= NARROW else (8, 2) if rows <= WIDE else (4, 2)
    fit_in_registers = 4 if bits <= 4 else 2 if bits <= 8 else 1
    return min(warps, ceil_div(linears[0].columns, STRIP)), min(pairs * (2 if tiles > 2 else 1), fit_in_registers)


def norm_launch(compiler: Compiler, x: Pointer, gains: mx.array, epsilon: float, out: Pointer, tokens: int) -> Launch:
    kernel = compiler.kernel("norm", WIDTH=gains.size, EPSILON=epsilon)
    return Launch(kernel, [x, gains, out], [], (tokens, 1, 1), NORM_THREADS)


def unpack_launch(compiler: Compiler, linear: Linear, ids: mx.array | None, out: Pointer) -> Launch:
    """The rows that `ids` name, or else all."""
    bits, group = format_of(linear)
    kernel = compiler.kernel("unpack", BITS=bits, GROUP=group, DEPTH=linear.columns, GATHERS=ids is not None)
    blocks = linear.rows if ids is None else len(ids), 1, 1
    return Launch(kernel, [ids, *pointers_of(linear), out], [linear.rows], blocks, THREADS)


def _multiply_long(step: Step, x: Activations, linear: Linear, out: Activations, column: int, adds: bool) -> None:
    weights: Pointer = linear.weight
    quantised = format_of(linear)[0] < 16
    workspace = step.borrow(WORKSPACE_BYTES + quantised * 2 * linear.rows * linear.columns)
    if quantised:
        weights = workspace + WORKSPACE_BYTES
        step.work.append(unpack_launch(step.compiler, linear, None, weights))
    pointers = weights, x.place, linear.bias, workspace, out.place + 2 * column
    step.work.append(Product(pointers, padded_tokens(step.shape.tokens), linear.rows, linear.columns, out.stride, adds))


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
