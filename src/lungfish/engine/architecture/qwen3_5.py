"""Qwen3.5 and later, dense or with experts: gated delta layers, with gated attention in every few."""

from dataclasses import replace

from mlx import nn

from lungfish.engine.architecture import llama, qwen3_moe
from lungfish.engine.architecture.attention import Attention, Rotary
from lungfish.engine.architecture.layers import Decoder, Layer
from lungfish.engine.architecture.recurrence import GatedDelta
from lungfish.engine.architecture.weights import Linear, Norm

FAMILIES = ("qwen3_5", "qwen3_5_moe")


def read(model: nn.Module) -> Decoder:
    return llama.decoder(model.language_model, [layer(block, sections_of(model)) for block in model.layers])


def layer(block: nn.Module, sections: tuple[int, int] = (0, 0)) -> Layer:
    return llama.layer(block, _mixer(block, sections), qwen3_moe.feed_forward(block.mlp))


def sections_of(model: nn.Module) -> tuple[int, int]:
    """As in `Rotary`. mlx-lm reads text alone, for which all three positions are the same."""
    _, rows, columns = (model.language_model.args.rope_parameters or {}).get("mrope_section", (11, 11, 10))
    return rows, columns


def _mixer(block: nn.Module, sections: tuple[int, int]) -> Attention | GatedDelta:
    if not block.is_linear:
        module = block.self_attn
        heads = module.num_attention_heads, module.num_key_value_heads
        attention = llama.attention(module, *heads, module.scale, gated=True)
        return replace(attention, rotary=replace(Rotary.of(module.rope), sections=sections))
    module = block.linear_attn
    return GatedDelta(
        inputs=tuple(Linear.of(module[f"in_proj_{name}"]) for name in ("qkv", "z", "b", "a")),
        output=Linear.of(module.out_proj),
        convolution=module.conv1d.weight,
        log_rates=module.A_log,
        step_bias=module.dt_bias,
        norm=Norm.of(module.norm),
        key_heads=module.num_k_heads,
        key_size=module.head_k_dim,
    )
