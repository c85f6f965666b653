"""Llama, Qwen2 and Qwen3 in five ops a layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx
from mlx import nn

from lungfish.engine.backends.cuda.attention import SLOT_COUNTS, Attention
from lungfish.engine.backends.cuda.compiler import Compiler, UnsupportedError
from lungfish.engine.backends.cuda.launches import FEW_TOKENS, padded_tokens
from lungfish.engine.backends.cuda.projection import Projection

FAMILIES = ("mlx_lm.models.llama", "mlx_lm.models.qwen2", "mlx_lm.models.qwen3")
MAX_SEQUENCES = SLOT_COUNTS[-1]
LAYERS_PER_SUBMISSION = 12  # The GPU starts on these while the host describes the next.


@dataclass(frozen=True, slots=True)
class Layer:
    qkv: Projection
    output: Projection
    gate_and_up: Projection
    down: Projection

    @classmethod
    def of(cls, compiler: Compiler, block: nn.Module) -> Self:
        attention, mlp = block.self_attn, block.mlp
        return cls(
            Projection(compiler, [attention.q_proj, attention.k_proj, attention.v_proj], norm=block.input_layernorm),
            Projection(compiler, [attention.o_proj], residual=True),
            Projection(compiler, [mlp.gate_proj, mlp.up_proj], norm=block.post_attention_layernorm, gated=True),
            Projection(compiler, [mlp.down_proj], residual=True),
        )


class DenseForward:
    """A `Forward` that writes KV in place, where MLX does not see it.

    So the layers are submitted before it returns: whatever is evaluated afterwards runs behind them, and reads the
    new KV. Only the vocabulary head stays lazy.
    """

    def __init__(self, model: nn.Module, compiler: Compiler) -> None:
        if type(model).__module__ not in FAMILIES:
            raise UnsupportedError(f"{type(model).__module__} is not a dense Llama or Qwen")
        if any(getattr(block, "use_sliding", False) for block in model.layers):
            raise UnsupportedError("sliding windows have no kernel")
        args, trunk = model.args, model.model
        head_size = getattr(args, "head_dim", None) or args.hidden_size // args.num_attention_heads
        self._embed = trunk.embed_tokens
        self._attention = Attention(compiler, [block.self_attn for block in model.layers], head_size)
        self._layers = [Layer.of(compiler, block) for block in model.layers]
        self._head = Projection(compiler, [model.get("lm_head", trunk.embed_tokens)], norm=trunk.norm)

    def __call__(self, tokens: mx.array, sequences: Sequence[list[Any]]) -> mx.array:
        if len(sequences) > MAX_SEQUENCES:
            groups = [slice(start, start + MAX_SEQUENCES) for start in range(0, len(sequences), MAX_SEQUENCES)]
            return mx.concatenate([self(tokens[group], sequences[group]) for group in groups])
        length = tokens.shape[1]
        hidden = self._run_layers(tokens, sequences)
        for caches in sequences:
            for cache in caches:
                cache.offset += length
        return self._head.in_one_op(hidden, tokens.shape)

    def _run_layers(self, tokens: mx.array, sequences: Sequence[list[Any]]) -> mx.array:
        step = self._attention.plan(sequences, tokens.shape[1])
        long = tokens.size > FEW_TOKENS
        if long:
            tokens = mx.pad(tokens.flatten(), (0, padded_tokens(tokens.size) - tokens.size))
        shape = tokens.shape
        x: mx.array = self._embed(tokens)
        for index, layer in enumerate(self._layers):
            before = x
            x = layer.output(self._attention(step, index, layer.qkv(x, shape), shape), shape, x)
            x = layer.down(layer.gate_and_up(x, shape), shape, x)
            if long:
                # MLX holds a layer's buffers until it has run, so the host stays just one layer ahead.
                mx.async_eval(x)
                mx.eval(before)
            elif (len(self._layers) - 1 - index) % LAYERS_PER_SUBMISSION == 0:
                mx.async_eval(x)
        return x
