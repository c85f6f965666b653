"""gpt-oss: attention with sinks, every other layer of it in a short window, and experts with biases."""

from mlx import nn

from lungfish.engine.architecture import llama
from lungfish.engine.architecture.feed_forward import Activation, Dense, Experts, Router
from lungfish.engine.architecture.layers import Decoder
from lungfish.engine.architecture.weights import Linear

FAMILIES = ("gpt_oss",)


def read(model: nn.Module) -> Decoder:
    layers = []
    for block, kind in zip(model.layers, model.model.layer_types, strict=False):
        module, mlp = block.self_attn, block.mlp
        heads = module.num_attention_heads, module.num_key_value_heads
        window = None if kind == "full_attention" else model.model.window_size
        attention = llama.attention(module, *heads, module.sm_scale, window=window, sinks=module.sinks)
        router = Router(Linear.of(mlp.router), mlp.num_experts_per_tok, renormalises=True)
        layers.append(llama.layer(block, attention, Experts(router, Dense.of(mlp.experts, Activation.CLAMPED))))
    return llama.decoder(model, layers)
