"""Llama, Qwen2 and dense Qwen3, and the parts that later families take from them."""

from collections.abc import Callable

from mlx import nn

from lungfish.engine.architecture.layers import (
    Attention,
    Decoder,
    Dense,
    FeedForward,
    Layer,
    Linear,
    Mixer,
    Norm,
    Rotary,
)
from lungfish.engine.errors import UnsupportedError

FAMILIES = ("llama", "qwen2", "qwen3")  # Mistral and SmolLM2 are llama.


def read(model: nn.Module, feed_forward: Callable[[nn.Module], FeedForward] = Dense.of) -> Decoder:
    if any(getattr(block, "use_sliding", False) for block in model.layers):
        raise UnsupportedError("sliding windows cannot be described")
    layers = []
    for block in model.layers:
        mixer = attention(block.self_attn, block.self_attn.n_heads, block.self_attn.n_kv_heads)
        layers.append(layer(block, mixer, feed_forward(block.mlp)))
    return decoder(model, layers)


def decoder(model: nn.Module, layers: list[Layer]) -> Decoder:
    embedding = Linear.of(model.model.embed_tokens)
    head = Linear.of(model.lm_head) if "lm_head" in model else embedding
    return Decoder(embedding, layers, Norm.of(model.model.norm), head)


def layer(block: nn.Module, mixer: Mixer, feed_forward: FeedForward) -> Layer:
    return Layer(Norm.of(block.input_layernorm), mixer, Norm.of(block.post_attention_layernorm), feed_forward)


def attention(module: nn.Module, heads: int, kv_heads: int, gated: bool = False) -> Attention:
    query, key, value, output = (Linear.of(module[f"{name}_proj"]) for name in "qkvo")
    norms = (Norm.of(module.q_norm), Norm.of(module.k_norm)) if "q_norm" in module else None
    return Attention(query, key, value, output, heads, kv_heads, module.scale, Rotary.of(module.rope), norms, gated)
