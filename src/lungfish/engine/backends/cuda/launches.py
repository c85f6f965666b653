"""How work is cut into blocks of threads. Pure arithmetic, so it is tested without a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

TILE = 64  # Of rows and of keys, as in attend.cu.
BUSY_BLOCKS = 360  # About as many attention blocks as the largest GPUs hold at once.
MAX_PARTIALS = 640  # Blocks that have room to leave a partial result.
FEW_TOKENS = 64  # Up to here project.cu beats cuBLAS, which needs more ops around it.


@dataclass(frozen=True)
class KeySplit:
    """Each sequence's keys in parts of `span`, numbered through all the sequences."""

    span: int
    first_parts: list[int]
    parts: int


def split_keys(lengths: Sequence[int], blocks_per_part: int) -> KeySplit:
    """Parts short enough to keep the GPU busy, so that one long sequence does not hold up the rest.

    The parts set the order of rounding. They do not follow a draft's width, so speculation leaves a reply as it was.
    """
    span = TILE * ceil_div(sum(lengths) * blocks_per_part, BUSY_BLOCKS * TILE)
    while True:
        *first_parts, parts = accumulate((ceil_div(length, span) for length in lengths), initial=0)
        if parts == len(lengths) or parts * blocks_per_part <= MAX_PARTIALS:
            return KeySplit(span, first_parts, parts)
        span *= 2


def most_parts(sequences: int, blocks_per_part: int) -> int:
    """A bound on `split_keys` for any lengths, so that one launch's shape serves them all."""
    return max(sequences, min(sequences + BUSY_BLOCKS // blocks_per_part, MAX_PARTIALS // blocks_per_part))


def padded_tokens(tokens: int) -> int:
    """Long chunks come in few sizes, so that MLX reuses their buffers and cuBLAS its kernels."""
    if tokens <= FEW_TOKENS:
        return tokens
    step = max(FEW_TOKENS, 1 << (tokens.bit_length() - 3))
    return step * ceil_div(tokens, step)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
