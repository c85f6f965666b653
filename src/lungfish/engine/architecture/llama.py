"""Llama, Qwen2 and dense Qwen3, and the parts that later families take from them."""

from collections.abc import Callable
from typing import Any

from mlx import nn

from lungfish.engine.architecture.attention import Attention, Rotary
from lungfish.engine.architecture.feed_forward import Dense
from lungfish.engine.architecture.layers import Branch, Decoder, Layer, Mixer, Piece
from lungfish.engine.architecture.weights import Linear, Norm

FAMILIES = ("llama", "qwen2", "qwen3")  # Mistral and SmolLM2 are llama.


def read(model: nn.Module, feed_forward: Callable[[nn.Module], Piece] = Dense.of) -> Decoder:
    layers = []
    for block in model.layers:
        module, window = block.self_attn, model.args.sliding_window if getattr(block, "use_sliding", False) else None
        mixer = attention(module, module.n_heads, module.n_kv_heads, module.scale, window=window)
        layers.append(layer(block, mixer, feed_forward(block.mlp)))
    return decoder(model, layers)


def decoder(model: nn.Module, layers: list[Layer], **more: Any) -> Decoder:
    embedding = Linear.of(model.model.embed_tokens)
    head = Linear.of(model.lm_head) if "lm_head" in model else embedding
    return Decoder(embedding, layers, Norm.of(model.model.norm), head, **more)


def layer(block: nn.Module, mixer: Mixer, feed_forward: Piece) -> Layer:
    return Branch(Norm.of(block.input_layernorm), mixer), Branch(Norm.of(block.post_attention_layernorm), feed_forward)


def attention(module: nn.Module, heads: int, kv_heads: int, scale: float, **more: Any) -> Attention:
    query, output = Linear.of(module.q_proj), Linear.of(module.o_proj)
    key, value = (Linear.of(module[name]) if name in module else None for name in ("k_proj", "v_proj"))
    query_norm, key_norm = (Norm.of(module[name]) if name in module else None for name in ("q_norm", "k_norm"))
    rotary = Rotary.of(module.rope) if "rope" in module else None
    return Attention(query, key, value, output, heads, kv_heads, scale, rotary, query_norm, key_norm, **more)
