"""Tiny models for the CUDA kernels, and their float32 references. They are larger on a GPU than on the emulator."""

import random
import re
from functools import cache

import mlx.core as mx
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear
from mlx_lm.utils import dequantize_model

from lungfish.engine.backends.cuda.program import CudaProgram
from lungfish.engine.forward.tuned import TunedForward
from lungfish.engine.patches import recast
from lungfish.engine.state import Layout
from tests.support.steps import mixed_form, random_model

ON_GPU = mx.cuda.is_available()

VOCABULARY = 203
# Relative errors of a position's logits. mlx-lm's own bfloat16 is off by 0.014 at most positions, and 0.064 at worst.
MEAN_ERROR, WORST_ERROR = 0.03, 0.07
LONG = 4000 if ON_GPU else 140  # The emulator is slow.
COMMON = {
    "hidden_size": 320 if ON_GPU else 64,
    "intermediate_size": 1472 if ON_GPU else 192,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-6,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 65536,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
HYBRID = {"full_attention_interval": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"moe_intermediate_size": 192, "decoder_sparse_step": 1, "tie_word_embeddings": False}
GEMMA = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_kv_shared_layers": 0, "sliding_window": 24}
GEMMA |= {"sliding_window_pattern": 2, "final_logit_softcapping": 3.0}
SIGMOID_EXPERTS = {"n_routed_experts": 5, "num_experts_per_tok": 3, "n_shared_experts": 1, "moe_intermediate_size": 64}
SIGMOID_EXPERTS |= {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.8}
SHAPES = {
    "qwen3": {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "rope_scaling": YARN},
    "qwen2": {
        "num_attention_heads": COMMON["hidden_size"] // 64,
        "num_key_value_heads": 1,
        "tie_word_embeddings": False,
    },
    "llama": {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 64, "rope_scaling": LLAMA3_ROPE}
    | {"attention_bias": True, "mlp_bias": True},
    "qwen3_moe": EXPERTS
    | {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 64, "mlp_only_layers": [0]}
    | {"num_experts": 3, "num_experts_per_tok": 2, "norm_topk_prob": False},
    "qwen3_5": HYBRID
    | {"head_dim": 256, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "qwen3_5_moe": HYBRID
    | EXPERTS
    | {"head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    | {"num_experts": 40, "num_experts_per_tok": 3, "shared_expert_intermediate_size": 64, "moe_intermediate_size": 64},
    "gpt_oss": {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64, "rope_scaling": YARN}
    | {"sliding_window": 24, "num_local_experts": 5, "num_experts_per_tok": 2},
    "gemma4_text": GEMMA
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64},
    "gemma4_text:shared": GEMMA
    | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": VOCABULARY, "num_hidden_layers": 4}
    | {"num_kv_shared_layers": 2, "head_dim": 64, "global_head_dim": 128, "num_key_value_heads": 1},
    "glm4_moe_lite": SIGMOID_EXPERTS
    | {"num_attention_heads": 20 if ON_GPU else 3, "q_lora_rank": 64, "qk_nope_head_dim": 64, "v_head_dim": 64},
    "nemotron_h": SIGMOID_EXPERTS
    | {"hybrid_override_pattern": "ME*-M", "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
    | {"mamba_num_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 2, "conv_kernel": 4}
    | {"moe_shared_expert_intermediate_size": 128, "layer_norm_epsilon": 1e-5, "time_step_limit": (0.5, 2.0)}
    | dict.fromkeys(("attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"), False)
    | {"use_conv_bias": True},
}
MXFP4 = {"bits": 4, "group_size": 32, "mode": "mxfp4"}
FORMS = {
    "bfloat16": None,
    "4-bit": lambda _: {"bits": 4, "group_size": 64},
    "8-bit": lambda _: {"bits": 8, "group_size": 32},
    "mixed": mixed_form,
    "mxfp4": lambda path: {"bits": 8} if re.search("attn|router", path) else MXFP4,
}


def build(family, form="bfloat16", **changes):
    return random_model(family.partition(":")[0], COMMON | SHAPES[family] | changes, FORMS[form])


@cache
def reference(family, form):
    model = build(family, form)
    model.set_dtype(mx.float32)
    for heads in [module for module in model.modules() if isinstance(module, QuantizedMultiLinear)]:
        heads.weight = mx.dequantize(heads.weight, heads.scales, heads.biases, heads.group_size, heads.bits)
        recast(heads, MultiLinear)  # `dequantize_model` does not know these.
    return dequantize_model(model).eval()


def tuned(driver, model, kv_bits=16):
    """A forward pass, and what makes its states."""
    layout = Layout(model, kv_bits)
    return TunedForward(model, layout, lambda decoder: CudaProgram(decoder, driver)), layout.new_state


def text(length, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def errors(logits, expected):
    return mx.linalg.norm(logits - expected, axis=-1) / mx.linalg.norm(expected, axis=-1)


def assert_near(logits, expected):
    assert errors(logits, expected).mean() < MEAN_ERROR
    assert errors(logits, expected).max() < WORST_ERROR
