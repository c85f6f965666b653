"""Attention's launches: one that appends, one that attends, and one that merges where a long context was split."""

from typing import NamedTuple

import mlx.core as mx

from lungfish.engine.architecture.attention import Attention, LatentAttention, Rotary
from lungfish.engine.architecture.layers import Slot
from lungfish.engine.backends.cuda.compiler import Macro
from lungfish.engine.backends.cuda.launches import THREADS, WARP, Activations, Launch, Place, Pointer, ceil_div
from lungfish.engine.backends.cuda.listing import Listing
from lungfish.engine.errors import UnsupportedError

CORES = 120  # About as many as the largest GPUs have.
MAX_PARTIALS = 640  # Blocks that have room to leave a partial result.
MERGE_THREADS = 256
MANY_PARTS, NARROWEST_SLICE = 32, 32


class _Tiling(NamedTuple):
    """Of a block in attend.cu."""

    keys: int  # That it takes at a time.
    rows: int
    blocks_per_core: int


# By the features of a head, and those that latent attention adds to its keys.
_TILINGS = {
    (64, 0): _Tiling(64, 64, 3),
    (128, 0): _Tiling(64, 64, 3),
    (256, 0): _Tiling(32, 64, 2),
    (512, 0): _Tiling(16, 32, 2),
    (512, 64): _Tiling(32, 32, 2),
}


def attend(step: Listing, qkv: Activations, attention: Attention, slot: Slot) -> Activations:
    size, rotary = attention.head_size, attention.rotary
    norms = attention.query_norm, attention.key_norm, attention.value_norm
    epsilons = {norm.epsilon for norm in norms if norm} or {0}
    if len(epsilons) > 1:
        raise UnsupportedError("the norms of a layer's heads differ in their epsilon")
    if rotary and rotary.size % 4:
        raise UnsupportedError(f"heads that rotate {rotary.size} features have no kernel")
    kv = _kv_macros(attention.heads, attention.kv_heads, size, 0, slot)
    append = step.compiler.kernel(
        "append",
        **kv,
        **_rotary_macros(rotary),
        EPSILON=epsilons.pop(),
        GATED=attention.gated,
        APPENDS=not attention.source,
        VALUES_AT=attention.query.rows + (attention.value.rows if attention.value else 0),
    )
    rows, states = step.table.window_rows if attention.window else step.table.rows, step.table.states_in(slot)
    queries = step.activations(attention.heads * size)
    weights = map(
        step.constant, (*(norm.weight if norm else None for norm in norms), rotary.frequencies if rotary else None)
    )
    pointers = qkv.place, *weights, rows, states, step.table.positions, queries.place
    blocks = _head_blocks(step, attention.heads + (0 if attention.source else 2 * attention.kv_heads))
    step.note(Launch(append, pointers, [qkv.stride, step.shape.rows], blocks, THREADS))
    inputs = queries.place, None, step.constant(attention.sinks), states
    return _attend(step, kv, inputs, rows, attention.scale, attention.window, qkv if attention.gated else None)


def attend_latent(
    step: Listing,
    absorbed: Activations,
    queries: Activations,
    compressed: Activations,
    attention: LatentAttention,
    slot: Slot,
) -> Activations:
    heads, rotary, norm, table = attention.heads, attention.rotary, attention.latent_norm, step.table
    kv = _kv_macros(heads, 1, attention.latent_size, rotary.size, slot)
    macros = {"EPSILON": norm.epsilon, "QUERY_STEP": queries.width // heads}
    append = step.compiler.kernel("append_latent", **kv, **_rotary_macros(rotary), **macros)
    rotated, states = step.activations(heads * rotary.size), table.states_in(slot)
    weights = map(step.constant, (norm.weight, rotary.frequencies))
    pointers = queries.place, compressed.place, *weights, table.rows, states, table.positions, rotated.place
    step.note(Launch(append, pointers, [compressed.stride, step.shape.rows], _head_blocks(step, heads + 2), THREADS))
    return _attend(step, kv, (absorbed.place, rotated.place, None, states), table.rows, attention.scale)


def most_parts(sequences: int, blocks_per_part: int, busy_blocks: int) -> int:
    """How many parts the sequences' keys may be cut into, whatever their lengths.

    The parts set the order of rounding. A draft that fits one tile changes neither them nor the reply.
    """
    return max(sequences, min(sequences - 1 + busy_blocks // blocks_per_part, MAX_PARTIALS // blocks_per_part))


def _slices(size: int, heads: int, parts: int) -> int:
    """How many blocks share the merge of a head. With one each, a few heads of many parts leave most cores idle.

    `heads` are those of one token in every sequence: the slices set the order of rounding too.
    """
    slices = 1
    while parts >= MANY_PARTS and size > slices * NARROWEST_SLICE and heads * slices < 4 * CORES:
        slices *= 2
    return slices


def _attend(
    step: Listing,
    kv: dict[str, int],
    inputs: tuple[Pointer, ...],
    rows: Place,
    scale: float,
    window: int | None = None,
    gated: Activations | None = None,
) -> Activations:
    shape, heads, kv_heads, size = step.shape, kv["HEADS"], kv["KV_HEADS"], kv["HEAD"]
    tiling, gate_stride = _TILINGS[size, kv["ROTATED"]], gated.stride if gated else 0
    macros = {"KEYS": tiling.keys, "BLOCKS_PER_CORE": tiling.blocks_per_core, "SCALE": scale, "WINDOW": window or 0}
    kernel = step.compiler.kernel("attend", **kv, **macros, GATE_STRIDE=gate_stride)
    tiles = ceil_div(shape.longest * heads // kv_heads, tiling.rows)
    parts = most_parts(shape.rows, kv_heads * tiles, CORES * tiling.blocks_per_core)
    out = step.activations(heads * size)
    partials = Place(step.arena.borrow(4 * MAX_PARTIALS * tiling.rows * (size + 4)))
    shared = gated.place if gated else None, rows, partials, out.place
    tile_bytes = 2 * tiling.keys * (size + (kv["ROTATED"] or size) + 16)
    numbers = shape.rows, shape.longest, shape.mutual
    step.note(Launch(kernel, (*inputs, *shared), numbers, (parts, kv_heads, tiles), THREADS, 2 * tile_bytes))
    # Asked for in any case, so that it is compiled at start-up.
    merge = step.compiler.kernel("merge", HEADS=heads, HEAD=size, GATE_STRIDE=gate_stride)
    if parts > shape.rows:
        blocks = shape.longest, heads * _slices(size, heads * shape.rows, parts), shape.rows
        step.note(Launch(merge, shared, [parts], blocks, MERGE_THREADS))
    return out


def _kv_macros(heads: int, kv_heads: int, size: int, rotated: int, slot: Slot) -> dict[str, int]:
    if (size, rotated) not in _TILINGS:
        raise UnsupportedError(f"attention with heads of {size + rotated} has no kernel")
    bits, group = (form.bits, form.group_size) if (form := slot.quantisation) else (8 * mx.bfloat16.size, 64)
    return {"HEADS": heads, "KV_HEADS": kv_heads, "HEAD": size, "ROTATED": rotated, "KV_BITS": bits, "KV_GROUP": group}


def _rotary_macros(rotary: Rotary | None) -> dict[str, Macro]:
    values = (rotary.size, rotary.gain, *rotary.sections) if rotary else (0, 1, 0, 0)
    return dict(zip(("ROTARY", "GAIN", "ROW_PAIRS", "COLUMN_PAIRS"), values, strict=True))


def _head_blocks(step: Listing, heads: int) -> tuple[int, int, int]:
    return step.shape.tokens, ceil_div(heads, THREADS // WARP), 1
