"""Attention over each sequence's own KV buffers, in one op a layer whatever their lengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
from mlx import nn
from mlx_lm.models.cache import KVCache
from mlx_lm.models.rope_utils import Llama3RoPE

from lungfish.engine.backends.cuda.compiler import Compiler, Kernel, UnsupportedError
from lungfish.engine.backends.cuda.launches import MAX_PARTIALS, TILE, ceil_div, split_keys

SLOT_COUNTS = (2, 8, 32)  # Sequences in one launch. Every count is a kernel of its own.
HEAD_SIZES = (64, 128)
THREADS = 128
APPEND, ATTEND = 1, 2
NO_PART = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Step:
    """What the launches of one step share, in all layers."""

    kernel: Kernel
    slots: list[list[Any]]  # Each sequence's caches. Spare slots repeat the first, and no block takes them.
    numbers: list[int]
    blocks: tuple[int, int, int]


class Attention:
    """For layers that differ in nothing but their weights."""

    def __init__(self, compiler: Compiler, layers: Sequence[nn.Module], head_size: int) -> None:
        if head_size not in HEAD_SIZES:
            raise UnsupportedError(f"heads of size {head_size} have no kernel")
        first = layers[0]
        self._heads, self._kv_heads, self._head_size = first.n_heads, first.n_kv_heads, head_size
        normed = "q_norm" in first
        self._shared_bytes = 4 * TILE * (head_size + 8) * 2

        frequencies = _frequencies(first.rope, head_size)
        scratch = [mx.zeros((MAX_PARTIALS, TILE, head_size + 4)), mx.zeros((MAX_PARTIALS,), mx.int32)]
        gains = [[layer.q_norm.weight, layer.k_norm.weight] if normed else [] for layer in layers]
        if any(gain.dtype != mx.bfloat16 for pair in gains for gain in pair):
            raise UnsupportedError("a norm's weights are not bfloat16")
        self._inputs = [[*(pair or [frequencies] * 2), frequencies, *scratch] for pair in gains]
        mx.eval(self._inputs)

        macros = {"HEADS": self._heads, "KV_HEADS": self._kv_heads, "HEAD": head_size, "QK_NORM": int(normed)}
        macros |= {"SCALE": first.scale, "EPSILON": first.q_norm.eps if normed else 0}
        self._kernels = {
            count: compiler.kernel("attend", {**macros, "EACH_SLOT(F)": " ".join(f"F({i})" for i in range(count))})
            for count in SLOT_COUNTS
        }
        self._prepared: WeakValueDictionary[int, mx.array] = WeakValueDictionary()

    def plan(self, sequences: Sequence[list[Any]], length: int) -> Step:
        """Makes room for `length` more tokens in each sequence."""
        count = next(count for count in SLOT_COUNTS if count >= len(sequences))
        tiles = ceil_div(length * self._heads // self._kv_heads, TILE)
        split = split_keys([caches[0].offset + length for caches in sequences], self._kv_heads * tiles)
        numbers = [length, split.span]
        for caches, first_part in zip(sequences, split.first_parts, strict=True):
            numbers += (first_part, caches[0].offset, self._prepare(caches, caches[0].offset + length))
        spare = count - len(sequences)
        slots = [*sequences, *[sequences[0]] * spare]
        return Step(
            self._kernels[count], slots, numbers + [NO_PART, 0, 0] * spare, (split.parts, self._kv_heads, tiles)
        )

    def __call__(self, step: Step, layer: int, qkv: mx.array, shape: tuple[int, ...]) -> mx.array:
        inputs = [qkv, qkv, *self._inputs[layer]]
        for caches in step.slots:
            cache = caches[layer]
            inputs += (cache.keys, cache.values)

        def launch(stages: int, result: tuple[int, ...]) -> mx.array:
            return step.kernel(inputs, result, [stages, *step.numbers], step.blocks, THREADS, self._shared_bytes)

        result = (*shape, self._heads * self._head_size)
        if step.blocks[2] == 1:
            return launch(APPEND | ATTEND, result)
        # Blocks will read keys that other blocks append, and only the end of a launch orders them.
        inputs[1] = launch(APPEND, (TILE,))
        return launch(ATTEND, result)

    def _prepare(self, caches: list[Any], needed: int) -> int:
        """The kernel trusts that all of a sequence's buffers are contiguous and of the capacity returned here."""
        if not isinstance(caches[0], KVCache):
            raise UnsupportedError(f"{type(caches[0]).__name__} has no kernel")
        keys = caches[0].keys
        capacity: int = 0 if keys is None else keys.shape[2]
        if capacity >= needed and self._prepared.get(id(keys)) is keys:
            return capacity
        if capacity < needed:
            capacity = KVCache.step * ceil_div(needed, KVCache.step)
        for cache in caches:
            cache.keys = self._resized(cache.keys, cache.offset, capacity)
            cache.values = self._resized(cache.values, cache.offset, capacity)
        self._prepared[id(caches[0].keys)] = caches[0].keys
        return capacity

    def _resized(self, buffer: mx.array | None, used: int, capacity: int) -> mx.array:
        if buffer is not None and buffer.shape[2] == capacity:
            return mx.contiguous(buffer)
        room = mx.zeros((1, self._kv_heads, capacity - used, self._head_size), mx.bfloat16)
        return room if buffer is None else mx.concatenate([buffer[:, :, :used], room], axis=2)


def _frequencies(rope: nn.Module, head_size: int) -> mx.array:
    """Radians that each pair of a head turns by, from one position to the next."""
    if type(rope) not in (nn.RoPE, Llama3RoPE) or rope.traditional or rope.dims != head_size:
        raise UnsupportedError(f"this form of {type(rope).__name__} has no kernel")
    if type(rope) is Llama3RoPE:
        return mx.reciprocal(rope._freqs)
    return mx.power(float(rope.base), mx.arange(0, head_size, 2) / -head_size) * float(rope.scale)
