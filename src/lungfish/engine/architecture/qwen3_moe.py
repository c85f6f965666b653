"""Qwen3 with experts, such as Qwen3-Coder."""

from mlx import nn

from lungfish.engine.architecture import llama
from lungfish.engine.architecture.feed_forward import Dense, Experts, Router
from lungfish.engine.architecture.layers import Decoder
from lungfish.engine.architecture.weights import Linear

FAMILIES = ("qwen3_moe",)


def read(model: nn.Module) -> Decoder:
    return llama.read(model, feed_forward)


def feed_forward(mlp: nn.Module) -> Dense | Experts:
    if "switch_mlp" not in mlp:
        return Dense.of(mlp)
    router, stack = Router(Linear.of(mlp.gate), mlp.top_k, mlp.norm_topk_prob), Dense.of(mlp.switch_mlp)
    if "shared_expert" not in mlp:
        return Experts(router, stack)
    return Experts(router, stack, Dense.of(mlp.shared_expert), Linear.of(mlp.shared_expert_gate))
