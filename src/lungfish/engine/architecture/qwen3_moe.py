"""Qwen3 with experts, such as Qwen3-Coder."""

from mlx import nn

from lungfish.engine.architecture import llama
from lungfish.engine.architecture.layers import Decoder, Dense, Experts, Linear, SharedExpert


def read(model: nn.Module) -> Decoder:
    layers = []
    for block in model.layers:
        mixer = llama.attention(block.self_attn, block.self_attn.n_heads, block.self_attn.n_kv_heads)
        layers.append(llama.layer(block, mixer, feed_forward(block.mlp)))
    return llama.decoder(model, layers)


def feed_forward(mlp: nn.Module) -> Dense | Experts:
    if "switch_mlp" not in mlp:
        return Dense.of(mlp)
    shared = None
    if "shared_expert" in mlp:
        shared = SharedExpert(Dense.of(mlp.shared_expert), Linear.of(mlp.shared_expert_gate))
    return Experts(Linear.of(mlp.gate), Dense.of(mlp.switch_mlp), mlp.top_k, mlp.norm_topk_prob, shared)
