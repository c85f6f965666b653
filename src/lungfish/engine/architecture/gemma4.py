"""Gemma 4: windows, and norms after each branch. Small ones share KV and have inputs for each layer."""

from dataclasses import replace

import mlx.core as mx
from mlx import nn

from lungfish.engine.architecture import llama
from lungfish.engine.architecture.attention import Attention
from lungfish.engine.architecture.feed_forward import Activation, Dense, Experts, InputGate, Router
from lungfish.engine.architecture.layers import Branch, Decoder, Layer, LayerInputs
from lungfish.engine.architecture.weights import Linear, Norm

FAMILIES = ("gemma4", "gemma4_text")


def read(model: nn.Module) -> Decoder:
    text = model.get("language_model", model)
    trunk = text.model
    mixers: list[Attention] = []
    for block, source in zip(trunk.layers, trunk.previous_kvs, strict=True):
        module = block.self_attn
        more = {"window": trunk.window_size if module.is_sliding else None}
        if module.has_kv:
            more["value_norm"] = Norm(mx.ones(module.head_dim), module.v_norm.eps)
        else:
            more["source"] = mixers[source]
        mixers.append(llama.attention(module, module.n_heads, module.n_kv_heads, module.scale, **more))
    return llama.decoder(
        text,
        list(map(_layer, trunk.layers, mixers)),
        embedding_scale=trunk.embed_scale,
        layer_inputs=_layer_inputs(trunk) if trunk.hidden_size_per_layer_input else None,
        logit_limit=text.final_logit_softcapping,
    )


def _layer(block: nn.Module, attention: Attention) -> Layer:
    def norm(name: str) -> Norm:
        return Norm.of(block[name])

    mlp = Branch(norm("pre_feedforward_layernorm"), Dense.of(block.mlp, Activation.GELU))
    if block.enable_moe:
        experts = Branch(norm("pre_feedforward_layernorm_2"), _experts(block), norm("post_feedforward_layernorm_2"))
        mlp = Branch(None, (replace(mlp, post_norm=norm("post_feedforward_layernorm_1")), experts))
    branches = [
        Branch(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
        replace(mlp, post_norm=norm("post_feedforward_layernorm")),
    ]
    if block.hidden_size_per_layer_input:
        gate = InputGate(Linear.of(block.per_layer_input_gate), Linear.of(block.per_layer_projection))
        branches.append(Branch(None, gate, norm("post_per_layer_input_norm")))
    return *branches[:-1], replace(branches[-1], scale=block.layer_scalar.item())


def _experts(block: nn.Module) -> Experts:
    module = block.router
    norm = Norm(module.scale * module.scale.size**-0.5, module.eps)
    router = Router(Linear.of(module.proj), module.config.top_k_experts, True, gains=module.per_expert_scale, norm=norm)
    return Experts(router, Dense.of(block.experts.switch_glu, Activation.GELU))


def _layer_inputs(trunk: nn.Module) -> LayerInputs:
    """The scale before the norm goes into its epsilon, and the scale of the sum into both terms."""
    norm, scale = trunk.per_layer_projection_norm, trunk.per_layer_input_scale
    return LayerInputs(
        Linear.of(trunk.per_layer_model_projection),
        Norm(norm.weight * scale, norm.eps / trunk.per_layer_projection_scale**2),
        Linear.of(trunk.embed_tokens_per_layer),
        trunk.embed_tokens_per_layer_scale * scale,
    )
