"""Nemotron-H and Nemotron 3 Nano. A layer is one branch: Mamba 2, attention with no RoPE, an MLP or experts."""

import math

import mlx.core as mx
from mlx import nn

from lungfish.engine.architecture import glm4_moe_lite, llama
from lungfish.engine.architecture.feed_forward import Activation, Dense, Experts
from lungfish.engine.architecture.layers import Branch, Decoder, Layer, Piece
from lungfish.engine.architecture.recurrence import StateSpace
from lungfish.engine.architecture.weights import Linear, Norm
from lungfish.engine.errors import UnsupportedError

FAMILIES = ("nemotron_h",)


def read(model: nn.Module) -> Decoder:
    trunk = model.backbone
    norm = Norm.of(trunk.norm_f)
    layers: list[Layer] = [(Branch(Norm.of(it.norm), _piece(it, norm.weight.dtype)),) for it in trunk.layers]
    return Decoder(Linear.of(trunk.embeddings), layers, norm, Linear.of(model.lm_head))


def _piece(block: nn.Module, dtype: mx.Dtype) -> Piece:
    module = block.mixer
    match block.block_type:
        case "M":
            return _state_space(module)
        case "*":
            return llama.attention(module, module.num_heads, module.num_key_value_heads, module.scale)
        case "E":
            return _experts(module, dtype)
    return Dense.of(module, Activation.SQUARED_RELU)


def _state_space(module: nn.Module) -> StateSpace:
    least, most = module.time_step_limit  # Either may be null, as many writers of JSON spell an infinity.
    return StateSpace(
        inputs=(Linear.of(module.in_proj),),
        output=Linear.of(module.out_proj),
        convolution=module.conv1d.weight,
        convolution_bias=module.conv1d.get("bias", mx.zeros(module.conv_dim)),
        log_rates=module.A_log,
        step_bias=module.dt_bias,
        step_limits=(least or 0.0, math.inf if most is None else most),
        skip=module.D,
        norm=Norm.of(module.norm),
        key_heads=module.n_groups,
        key_size=module.ssm_state_size,
    )


def _experts(module: nn.Module, dtype: mx.Dtype) -> Experts:
    if module.moe_latent_size is not None:
        raise UnsupportedError("experts in a latent space cannot be described")
    stack = Dense(None, Linear.of(module.switch_mlp.fc1), Linear.of(module.switch_mlp.fc2), Activation.SQUARED_RELU)
    shared = Dense.of(module.shared_experts, Activation.SQUARED_RELU) if "shared_experts" in module else None
    return Experts(glm4_moe_lite.router(module.gate, dtype), stack, shared)
