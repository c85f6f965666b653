"""Qwen3 with experts, such as Qwen3-Coder."""

from mlx import nn

from lungfish.engine.architecture import llama
from lungfish.engine.architecture.layers import Decoder, Dense, Experts, Linear, SharedExpert

FAMILIES = ("qwen3_moe",)


def read(model: nn.Module) -> Decoder:
    return llama.read(model, feed_forward)


def feed_forward(mlp: nn.Module) -> Dense | Experts:
    if "switch_mlp" not in mlp:
        return Dense.of(mlp)
    shared = None
    if "shared_expert" in mlp:
        shared = SharedExpert(Dense.of(mlp.shared_expert), Linear.of(mlp.shared_expert_gate))
    return Experts(Linear.of(mlp.gate), Dense.of(mlp.switch_mlp), mlp.top_k, mlp.norm_topk_prob, shared)
