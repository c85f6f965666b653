"""GLM-4.7-Flash: latent attention, and experts that are chosen by a corrected sigmoid."""

import mlx.core as mx
from mlx import nn

from lungfish.engine.architecture import llama
from lungfish.engine.architecture.attention import LatentAttention, Rotary
from lungfish.engine.architecture.feed_forward import Dense, Experts, Router
from lungfish.engine.architecture.layers import Decoder
from lungfish.engine.architecture.weights import Linear, Norm
from lungfish.engine.errors import UnsupportedError

FAMILIES = ("glm4_moe_lite",)


def read(model: nn.Module) -> Decoder:
    dtype = model.model.norm.weight.dtype
    layers = [llama.layer(it, _attention(it.self_attn), _feed_forward(it.mlp, dtype)) for it in model.layers]
    return llama.decoder(model, layers)


def router(gate: nn.Module, dtype: mx.Dtype) -> Router:
    """Some checkpoints keep its matrix in a wider type than the activations' `dtype`."""
    if gate.n_group > 1:
        raise UnsupportedError("experts in groups cannot be described")
    gains = mx.full(gate.n_routed_experts, gate.routed_scaling_factor, mx.float32)
    renormalises = gate.top_k > 1 and bool(gate.norm_topk_prob)
    return Router(Linear(gate.weight.astype(dtype)), gate.top_k, renormalises, gate.e_score_correction_bias, gains)


def _attention(module: nn.Module) -> LatentAttention:
    if module.q_lora_rank is None:
        raise UnsupportedError("latent attention whose queries are not compressed cannot be described")
    return LatentAttention(
        compress_query=Linear.of(module.q_a_proj),
        query_norm=Norm.of(module.q_a_layernorm),
        query=Linear.of(module.q_b_proj),
        compress=Linear.of(module.kv_a_proj_with_mqa),
        latent_norm=Norm.of(module.kv_a_layernorm),
        absorb=Linear.of(module.embed_q),
        expand=Linear.of(module.unembed_out),
        output=Linear.of(module.o_proj),
        scale=module.scale,
        rotary=Rotary.of(module.rope, neighbours=True),
    )


def _feed_forward(mlp: nn.Module, dtype: mx.Dtype) -> Dense | Experts:
    if "switch_mlp" not in mlp:
        return Dense.of(mlp)
    shared = Dense.of(mlp.shared_experts) if "shared_experts" in mlp else None
    return Experts(router(mlp.gate, dtype), Dense.of(mlp.switch_mlp), shared)
