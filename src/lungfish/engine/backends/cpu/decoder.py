"""Runs a Llama-style model's whole step in one native call, for sequences of any mix of lengths."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models import llama, qwen2, qwen3, rope_utils
from numpy.typing import NDArray

from lungfish.engine.backends.base import Forward
from lungfish.engine.backends.cpu import native
from lungfish.engine.backends.cpu.kv import KVBuffers
from lungfish.engine.backends.cpu.layers import NativeLayer
from lungfish.engine.backends.cpu.matrices import address, format_of, matrix_of, optional_address

_MODELS = (llama.Model, qwen2.Model, qwen3.Model)  # Mistral and SmolLM2 are llama.
_ROPES = (nn.RoPE, rope_utils.Llama3RoPE, rope_utils.YarnRoPE)  # Their angles depend on the position alone.
_TURN_BLOCK = 128


def native_forward(model: nn.Module, kernels: native.Kernels) -> Forward | None:
    """None for another architecture, or for a model with an adapter or a sliding window."""
    if type(model) not in _MODELS or not all(map(_is_plain, model.layers)):
        return None
    return NativeDecoder(model, kernels) if _is_readable(model.model.embed_tokens) else None


class NativeDecoder:
    def __init__(self, model: nn.Module, kernels: native.Kernels) -> None:
        body, attention = model.model, model.layers[0].self_attn
        self._weights = model.parameters()  # The kernels hold their addresses.
        self._library = kernels.library
        self._head = model.lm_head if "lm_head" in model else body.embed_tokens.as_linear
        self._rope = attention.rope
        self._turn_block = lru_cache(maxsize=64)(self._measure_turns)
        heads = native.Heads(attention.n_heads, attention.n_kv_heads, _head_size(attention), attention.scale)
        layers = (native.Layer * len(model.layers))(*map(_describe, model.layers))
        self._decoder = native.Decoder(
            matrix_of(body.embed_tokens), layers, address(body.norm.weight), heads, len(layers), body.norm.eps
        )
        self._buffers = KVBuffers(heads.kv, heads.size)

    def __call__(self, tokens: mx.array, caches: Sequence[list[Any]]) -> mx.array:
        decoder = self._decoder
        ids = np.array(tokens, np.int32, order="C")
        sequences, length = ids.shape
        if ids.min() < 0 or ids.max() >= decoder.embedding.rows:
            raise ValueError(f"Token ids must be below {decoder.embedding.rows}.")
        if [len(layers) for layers in caches] != [decoder.depth] * sequences:
            raise ValueError(f"Each of the {sequences} sequences needs {decoder.depth} caches.")

        by_layer = [cache for layer in zip(*caches, strict=True) for cache in layer]
        states = (native.State * len(by_layer))(*(self._buffers.open(cache, length) for cache in by_layer))
        turns = np.concatenate([part for layers in caches for part in self._turns(layers[0].offset, length)])
        scratch = mx.empty((self._library.lf_scratch_size(decoder, ids.size),), mx.float32)
        hidden = mx.empty((sequences, length, decoder.embedding.columns), mx.float32)
        mx.eval(scratch, hidden)
        batch = native.Batch(address(ids), address(turns), ctypes.addressof(states), sequences, length)
        self._library.lf_decode(decoder, batch, address(scratch), address(hidden))
        for cache in by_layer:
            cache.offset += length
        logits: mx.array = self._head(hidden)
        return logits

    def _turns(self, start: int, length: int) -> list[NDArray[np.float32]]:
        firsts = range(start - start % _TURN_BLOCK, start + length, _TURN_BLOCK)
        return [self._turn_block(first)[max(start - first, 0) : start + length - first] for first in firsts]

    def _measure_turns(self, first: int) -> NDArray[np.float32]:
        """The model's own rotation takes (1, 0) to (cosine, sine), with whatever scaling it has."""
        size = self._decoder.heads.size
        unit = mx.broadcast_to((mx.arange(size) < size // 2).astype(mx.float32), (1, 1, _TURN_BLOCK, size))
        return np.array(self._rope(mx.contiguous(unit), offset=first)[0, 0])


def _projections(block: nn.Module) -> list[nn.Module]:
    attention, mlp = block.self_attn, block.mlp
    return [attention[f"{name}_proj"] for name in "qkvo"] + [mlp.gate_proj, mlp.up_proj, mlp.down_proj]


def _head_size(attention: nn.Module) -> int:
    return int(attention.q_proj.weight.shape[0] // attention.n_heads)


def _is_readable(layer: nn.Module) -> bool:
    is_known = isinstance(layer, NativeLayer) or type(layer) in (nn.Linear, nn.Embedding)
    return is_known and format_of(layer) is not None


def _is_plain(block: nn.Module) -> bool:
    attention, rope = block.self_attn, block.self_attn.rope
    return (
        all(map(_is_readable, _projections(block)))
        and not getattr(block, "use_sliding", False)
        and _head_size(attention) % 8 == 0
        and type(rope) in _ROPES
        and not rope.traditional
        and rope.dims == _head_size(attention)
    )


def _describe(block: nn.Module) -> native.Layer:
    attention = block.self_attn
    norms = block.input_layernorm, block.post_attention_layernorm, attention.get("q_norm"), attention.get("k_norm")
    weights = (optional_address(None if norm is None else norm.weight) for norm in norms)
    return native.Layer(*weights, *map(matrix_of, _projections(block)))
