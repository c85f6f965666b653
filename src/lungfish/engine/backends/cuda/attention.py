"""Attention over each sequence's own KV buffers, in one kernel a layer whatever their lengths."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
from mlx import nn
from mlx_lm.models.cache import KVCache
from mlx_lm.models.rope_utils import Llama3RoPE

from lungfish.engine.backends.cuda.compiler import Compiler, Launch, UnsupportedError
from lungfish.engine.backends.cuda.launches import MAX_PARTIALS, TILE, ceil_div, most_parts, split_keys

MAX_SEQUENCES = 32  # A warp searches the table in one step.
HEAD_SIZES = (64, 128)
THREADS = 128
APPEND, ATTEND = 1, 2


class Attention:
    """For layers that differ in nothing but their weights."""

    def __init__(self, compiler: Compiler, layers: Sequence[nn.Module], head_size: int) -> None:
        if head_size not in HEAD_SIZES:
            raise UnsupportedError(f"heads of size {head_size} have no kernel")
        first = layers[0]
        self._heads, self._kv_heads, self._head_size = first.n_heads, first.n_kv_heads, head_size
        self.columns = self._heads * head_size
        normed = "q_norm" in first
        self._shared_bytes = 4 * TILE * (head_size + 8) * 2

        frequencies = _frequencies(first.rope, head_size)
        scratch = [mx.zeros((MAX_PARTIALS, TILE, head_size + 4)), mx.zeros((MAX_PARTIALS,), mx.int32)]
        self._table = mx.zeros((MAX_SEQUENCES, 1 + len(layers), 2), mx.uint64)  # Of `Sequence`, in prelude.cu.
        gains = [[layer.q_norm.weight, layer.k_norm.weight] if normed else [] for layer in layers]
        if any(gain.dtype != mx.bfloat16 for pair in gains for gain in pair):
            raise UnsupportedError("a norm's weights are not bfloat16")
        self._inputs = [[*(pair or [frequencies] * 2), frequencies, self._table, *scratch] for pair in gains]
        mx.eval(self._inputs)

        macros = {"HEADS": self._heads, "KV_HEADS": self._kv_heads, "HEAD": head_size, "QK_NORM": int(normed)}
        macros |= {"SCALE": first.scale, "EPSILON": first.q_norm.eps if normed else 0}
        self._attend = compiler.kernel("attend", macros | {"LAYERS": len(layers)})
        each_layer = " ".join(f"F({index})" for index in range(len(layers)))
        self._enrol = compiler.kernel("enrol", {"LAYERS": len(layers), "EACH_LAYER(F)": each_layer})
        self._prepared: WeakValueDictionary[int, mx.array] = WeakValueDictionary()

    def enrol(self, sequences: Sequence[list[Any]], length: int) -> list[mx.array]:
        """Makes room for `length` more tokens in each sequence. Evaluate the result before the step's launches."""
        ends = [caches[0].offset + length for caches in sequences]
        split = split_keys(ends, self._kv_heads * self._tiles(length))
        enrolled = []
        for index, caches in enumerate(sequences):
            numbers = (
                index,
                split.first_parts[index],
                split.span,
                caches[0].offset,
                self._prepare(caches, ends[index]),
            )
            enrolled.append(Launch(self._enrol, [self._table, *buffers_of(caches)], numbers, (1, 1, 1), 1).run())
        return enrolled

    def passes(self, length: int) -> tuple[int, ...]:
        """With several tiles, blocks read keys that others append, and only the end of a launch orders them."""
        return (APPEND | ATTEND,) if self._tiles(length) == 1 else (APPEND, ATTEND)

    def launch(self, layer: int, qkv: mx.array, after: mx.array, sequences: int, length: int, stages: int) -> Launch:
        tiles = self._tiles(length)
        blocks = (most_parts(sequences, self._kv_heads * tiles), self._kv_heads, tiles)
        numbers = (stages, layer, sequences, length)
        return Launch(self._attend, [qkv, after, *self._inputs[layer]], numbers, blocks, THREADS, self._shared_bytes)

    def __call__(self, layer: int, qkv: mx.array, sequences: int, length: int) -> mx.array:
        result = qkv
        for stages in self.passes(length):
            launch = self.launch(layer, qkv, result, sequences, length, stages)
            result = launch.run((len(qkv), self.columns)) if stages & ATTEND else launch.run()
        return result

    def _tiles(self, length: int) -> int:
        return ceil_div(length * self._heads // self._kv_heads, TILE)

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


def buffers_of(caches: list[Any]) -> list[mx.array]:
    return [buffer for cache in caches for buffer in (cache.keys, cache.values)]


def _frequencies(rope: nn.Module, head_size: int) -> mx.array:
    """Radians that each pair of a head turns by, from one position to the next."""
    if type(rope) not in (nn.RoPE, Llama3RoPE) or rope.traditional or rope.dims != head_size:
        raise UnsupportedError(f"this form of {type(rope).__name__} has no kernel")
    if type(rope) is Llama3RoPE:
        return mx.reciprocal(rope._freqs)
    return mx.power(float(rope.base), mx.arange(0, head_size, 2) / -head_size) * float(rope.scale)
