"""Attention over each sequence's own KV buffers, with long contexts split over the GPU."""

from lungfish.engine.architecture.layers import Attention
from lungfish.engine.backends.cuda.launches import Activations, Launch, Step, ceil_div
from lungfish.engine.errors import UnsupportedError

# For each size of head: the keys that a block takes at a time, and the blocks that one core holds at once.
HEAD_SIZES = {64: (64, 3), 128: (64, 3), 256: (32, 2)}
CORES = 120  # About as many as the largest GPUs have.
TILE = 64  # Of rows, as in attend.cu.
MAX_PARTIALS = 640  # Blocks that have room to leave a partial result.
THREADS, MERGE_THREADS = 128, 256
APPEND, ATTEND = 1, 2


def attend(step: Step, qkv: Activations, attention: Attention, layer: int) -> Activations:
    size, rotary, norms, shape = attention.head_size, attention.rotary, attention.head_norms, step.shape
    if size not in HEAD_SIZES or rotary.size % 16:
        raise UnsupportedError(f"heads of {size} that rotate {rotary.size} features have no kernel")
    if norms and norms[0].epsilon != norms[1].epsilon:
        raise UnsupportedError("the norms of queries and keys differ in their epsilon")
    keys, blocks_per_core = HEAD_SIZES[size]
    heads = {"HEADS": attention.heads, "KV_HEADS": attention.kv_heads, "HEAD": size, "GATED": attention.gated}
    kernel = step.compiler.kernel(
        "attend",
        **heads,
        KEYS=keys,
        BLOCKS_PER_CORE=blocks_per_core,
        SCALE=attention.scale,
        QK_NORM=bool(norms),
        EPSILON=norms[0].epsilon if norms else 0,
        ROTARY=rotary.size,
        GAIN=rotary.gain,
    )
    tiles = ceil_div(shape.longest * attention.heads // attention.kv_heads, TILE)
    parts = most_parts(shape.rows, attention.kv_heads * tiles, CORES * blocks_per_core)
    out = step.activations(attention.heads * size)
    partials = step.borrow(4 * MAX_PARTIALS * TILE * (size + 4))
    gains = [step.constants.of(norm.weight) for norm in norms] if norms else [None, None]
    table = step.rows, step.states_in(layer), step.positions
    pointers = [qkv.place, *gains, step.constants.of(rotary.frequencies), *table, partials, out.place]
    # With several tiles, blocks read keys that others append, and only the end of a launch orders them.
    for stages in (APPEND | ATTEND,) if tiles == 1 else (APPEND, ATTEND):
        numbers, blocks = (stages, shape.rows, shape.longest), (parts, attention.kv_heads, tiles)
        step.work.append(Launch(kernel, pointers, numbers, blocks, THREADS, shared_bytes=4 * keys * (size + 8) * 2))
    merge = step.compiler.kernel("merge", **heads)
    if parts > shape.rows:
        blocks = shape.longest, attention.heads, shape.rows
        step.work.append(Launch(merge, [qkv.place, step.rows, partials, out.place], [parts], blocks, MERGE_THREADS))
    return out


def most_parts(sequences: int, blocks_per_part: int, busy_blocks: int) -> int:
    """How many parts the sequences' keys may be cut into, whatever their lengths.

    The parts set the order of rounding. A draft that fits one tile leaves them, and so the reply, as they were.
    """
    return max(sequences, min(sequences - 1 + busy_blocks // blocks_per_part, MAX_PARTIALS // blocks_per_part))
