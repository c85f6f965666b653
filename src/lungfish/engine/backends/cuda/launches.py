"""Kernel launches. They point into the scratch memory by offset, so they can be listed before it exists."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import mlx.core as mx

from lungfish.engine.backends.cuda.compiler import Kernel
from lungfish.messages.footprint import padding_step

WARP, THREADS = 32, 128  # The threads of a warp, and of a block in most kernels.
FEW_TOKENS = 64  # Up to here project.cu beats cuBLAS, which needs more launches around it.
ENTRY_BYTES = 16  # Of `Row`, `Arrays` and `Recurrent`, in prelude.cuh.
MOST_ROWS = 32  # A warp searches the table in one step.


@dataclass(frozen=True, slots=True)
class Place:
    offset: int  # In the scratch, in bytes.

    def __add__(self, size: int) -> "Place":
        return Place(self.offset + size)


Pointer = mx.array | Place | None


@dataclass(frozen=True, slots=True)
class Launch:
    """A kernel's parameters are `pointers`, the last of which is its result, and then `numbers`."""

    kernel: Kernel
    pointers: Sequence[Pointer]
    numbers: Sequence[int]
    blocks: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0  # The same in every launch of a kernel, since its limit is set at the first.


@dataclass(frozen=True, slots=True)
class Product:
    """For cuBLAS: out (tokens, rows) = x (tokens, depth) times the weights transposed, plus any bias."""

    pointers: tuple[Pointer, Pointer, Pointer, Place, Place]  # Weights, x, bias, workspace and out.
    tokens: int
    rows: int
    depth: int
    stride: int  # Of out.
    adds: bool  # To what out holds.


@dataclass(frozen=True, slots=True)
class Activations:
    """A row of bfloat16 for each token, or for each of its `choices` of experts."""

    place: Place
    width: int
    stride: int
    choices: int = 1


@dataclass(frozen=True)
class StepShape:
    """All that a step's launches depend on."""

    tokens: int
    rows: int
    longest: int  # The most tokens in a row.
    drafted: bool = False  # Whether recurrent state waits for a replay.
    mutual: bool = False  # As in `Row`. Such a row has the step to itself.

    @classmethod
    def of(cls, lengths: Sequence[int], drafted: bool = False, mutual: bool = False) -> Self:
        return cls(sum(lengths), len(lengths), max(lengths), drafted, mutual)

    @property
    def few(self) -> bool:
        return self.tokens <= FEW_TOKENS


class Constants:
    """Small weights in the type that a kernel wants. Each is made once, and then has one address."""

    def __init__(self) -> None:
        self._made: dict[tuple[int, mx.Dtype], tuple[mx.array, mx.array]] = {}

    def of(self, array: mx.array, dtype: mx.Dtype = mx.float32) -> mx.array:
        if (key := (id(array), dtype)) not in self._made:
            self._made[key] = array, mx.contiguous(array.astype(dtype))
        return self._made[key][1]


def padded_tokens(tokens: int) -> int:
    """Long chunks come in few sizes, so that MLX reuses their buffers and cuBLAS its kernels."""
    if tokens <= FEW_TOKENS:
        return tokens
    step = max(FEW_TOKENS, padding_step(tokens))
    return step * ceil_div(tokens, step)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def signed(word: int) -> int:
    """MLX passes a kernel only signed integers."""
    return word - 2**32 if word >= 2**31 else word
