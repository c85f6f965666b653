"""Tiny random float32 models of the architectures that people run, built once and kept in a temporary folder.

A token is one byte, or one of `CONTROL`. The models write printable ASCII that depends on their whole context. Any
other token, `EOS` included, lies about 30 below in logits: it takes a `logit_bias` or a grammar to get one.
The folders are shared, so copy one before changing it.
"""

import fcntl
import hashlib
import json
import os
import random
import shutil
import tempfile
from pathlib import Path

CONTROL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
EOS = 256 + CONTROL.index("<|im_end|>")
VOCABULARY = 320  # Real heads too are wider than their tokenizers.
WORDY_VOCABULARY = 151_936
PRINTABLE = range(32, 127)
WINDOW = 24

TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "eos_token_id": EOS,
    "dtype": "float32",
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
_ROUTED = _EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_DELTA = {
    "full_attention_interval": 2,
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_SHAPES = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "decoder_sparse_step": 1, "mlp_only_layers": []},
    "qwen3_5": _DELTA,
    "qwen3_5_moe": _EXPERTS | _DELTA | {"num_experts": 8, "shared_expert_intermediate_size": 64},
    "nemotron_h": _ROUTED
    | {
        "hybrid_override_pattern": "M*E-",
        "num_hidden_layers": 4,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 32,
        "conv_kernel": 4,
        "n_groups": 2,
        "layer_norm_epsilon": 1e-6,
        "moe_shared_expert_intermediate_size": 64,
        "routed_scaling_factor": 1.0,
        "use_conv_bias": True,
        **dict.fromkeys(("attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"), False),
    },
    "gemma3_text": {"sliding_window": WINDOW, "sliding_window_pattern": 2, "query_pre_attn_scalar": 32},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "sliding_window": WINDOW,
        "sliding_window_pattern": 2,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "deepseek_v3": _ROUTED
    | {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 64,
        "q_lora_rank": 64,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
}
_SHAPES["glm4_moe_lite"] = _SHAPES["deepseek_v3"]
KINDS = tuple(_SHAPES)
DESCRIBED = tuple(kind for kind in KINDS if kind not in ("gemma3_text", "deepseek_v3"))  # These have a tuned path.
# A matrix that is one group wide would take a kernel on CUDA that no real model does.
_FEW_HEADS = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
LIFELIKE = {
    "qwen3": _FEW_HEADS | {"head_dim": 128},
    "qwen3_5": _FEW_HEADS | {"head_dim": 256, "linear_key_head_dim": 128, "linear_num_key_heads": 1},
}
LIFELIKE["qwen3_5_moe"] = LIFELIKE["qwen3_5"] | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
_WRITES_RESIDUAL = ("o_proj", "out_proj", "down_proj", "fc2", "per_layer_projection")


def tiny_model(kind="llama", *, seed=0, **config):
    """The folder of a model. `config` overrides config.json; another `seed` gives other weights of the same shape."""
    config = {"model_type": kind} | _COMMON | _SHAPES[kind] | config
    return cached(kind, [seed, config], lambda folder: _build_model(folder, config, seed))


def quantised_model(kind="llama", *, bits=4, group_size=32, dtype="float32", **config):
    source = tiny_model(kind, **config)
    form = bits, group_size, dtype
    return cached(f"{kind}-{bits}bit", [source.name, *form], lambda folder: _quantise(folder, source, *form))


def lifelike_model(kind):
    """4-bit and bfloat16, with heads of a real size. Only such models reach a GPU's fused attention kernels."""
    return quantised_model(kind, group_size=64, dtype="bfloat16", **LIFELIKE[kind])


def wordy_model(kind="llama", **config):
    """A model with as many tokens as Qwen. The extra ones are words in Cyrillic, so ASCII is still a token a byte."""
    source = tiny_model(kind, vocab_size=WORDY_VOCABULARY, **config)
    return cached(f"{kind}-wordy", [source.name], lambda folder: _add_words(folder, source))


def tiny_adapter(model, *, seed=0, targets=("q_proj", "v_proj", "up_proj"), layers=None):
    """The folder of a LoRA adapter for the folder `model`, strong enough to change every reply.

    It is on the matrices whose paths end in one of `targets`, in all the layers or the last few.
    """
    form = seed, targets, layers
    return cached("adapter", [str(model), *form], lambda folder: _build_adapter(folder, model, *form))


def write_tokenizer(folder, template=TEMPLATE):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # Byte-level BPE spells a visible byte as itself, and the others, in order, from U+0100 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(range(256, 512))
    spellings = [chr(byte) if chr(byte) in alphabet else chr(next(stand_ins)) for byte in range(256)]
    tokenizer = Tokenizer(models.BPE({spelling: byte for byte, spelling in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(CONTROL))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def cached(name, arguments, build):
    digest = hashlib.sha256(Path(__file__).read_bytes() + json.dumps(arguments, sort_keys=True).encode()).hexdigest()
    root = Path(tempfile.gettempdir()) / f"lungfish-test-models-{os.getuid()}"
    root.mkdir(exist_ok=True)
    folder = root / f"{name}-{digest[:12]}"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            build(draft)
            draft.rename(folder)
    return folder


def _build_model(folder, config, seed):
    import mlx.core as mx
    import numpy as np
    from mlx.utils import tree_flatten

    from lungfish.engine.patches import model_classes

    model_class, arguments_class = model_classes(config)
    model = model_class(arguments_class.from_dict(dict(config)))
    model.eval()
    dice = np.random.default_rng(seed)
    weights = {
        name: mx.array(_random_weight(name, np.array(value), dice, config).astype(np.float32))
        for name, value in tree_flatten(model.parameters())
    }
    for name in [name for name in weights if name.endswith("lm_head.weight")]:
        weights[name] = _calibrated_head(model, weights, name)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS}))
    write_tokenizer(folder)


def _random_weight(name, default, dice, config):
    """Channel 0 of the residual stream is 1 in every embedding and no layer writes to it, so the head has a bias."""
    owner, _, kind = name.rpartition(".")
    noise = dice.standard_normal(default.shape)
    if kind == "A_log":
        return noise * 0.5 - 2  # Slow decay, so that recurrent state remembers.
    if owner.endswith(("embed_tokens", "embeddings")):
        noise[:, 0] = 1
        return noise / (config["hidden_size"] ** 0.5 if "gemma" in config["model_type"] else 1)
    if default.ndim == 1 or kind == "bias":
        weight = default * 0 if kind == "bias" or "gemma3" in config["model_type"] else default
        weight = weight + 0.1 * noise
        if owner.endswith("q_norm"):
            weight *= 0.4 if "gemma4" in config["model_type"] else 2  # Gemma 4 does not scale its scores.
    else:
        gain = 2 if owner.endswith(("q_proj", "q_b_proj", "o_proj")) else 1
        weight = noise * gain / (default.shape[-2] if "conv1d" in owner else default.shape[-1]) ** 0.5
    if owner.endswith(_WRITES_RESIDUAL):
        weight.swapaxes(0, -1 if kind == "bias" else -2)[0] = 0
    return weight


def _calibrated_head(model, weights, name):
    import mlx.core as mx

    head = weights[name]
    printable = mx.array([token in PRINTABLE for token in range(len(head))])[:, None]
    bias_channel = mx.arange(head.shape[1]) == 0
    model.load_weights(list((weights | {name: mx.broadcast_to(bias_channel * 1.0, head.shape)}).items()))
    bias = model(mx.array([list(PRINTABLE)]))[..., 0].mean()
    return mx.where(printable, 3 * head, bias_channel * (-30 / bias))


def _quantise(folder, source, bits, group_size, dtype):
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.utils import load_model, quantize_model

    shutil.copytree(source, folder, dirs_exist_ok=True)
    model, config = load_model(source)
    model.set_dtype(getattr(mx, dtype))
    model, config = quantize_model(model, config | {"dtype": dtype}, group_size, bits)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())), {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))


def _add_words(folder, source):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary, merges, dice = tokenizer["model"]["vocab"], tokenizer["model"]["merges"], random.Random(0)
    spellings = list(vocabulary)
    vocabulary |= {token: 256 + number for number, token in enumerate(CONTROL)}

    def merged(left, right):
        if left + right not in vocabulary:
            vocabulary[left + right] = len(vocabulary)
            merges.append([left, right])
        return left + right

    letters = [merged(*(spellings[byte] for byte in chr(code).encode())) for code in range(0x430, 0x450)]
    while len(vocabulary) < WORDY_VOCABULARY:
        word = dice.choice(letters)
        for _ in range(3):
            if len(vocabulary) < WORDY_VOCABULARY:
                word = merged(word, dice.choice(letters))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, ensure_ascii=False, indent=2))


def _build_adapter(folder, source, seed, targets, layers):
    import mlx.core as mx
    import numpy as np
    from mlx.utils import tree_flatten
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model

    model, _ = load_model(source)
    layers = layers or len(model.layers)
    keys = sorted({key for layer in model.layers for key, _ in layer.named_modules() if key.endswith(targets)})
    lora = {"rank": 4, "scale": 2.0, "dropout": 0.0, "keys": keys}
    linear_to_lora_layers(model, layers, lora)
    dice = np.random.default_rng(seed)
    weights = {
        name: mx.array(dice.standard_normal(value.shape, dtype=np.float32) * 0.15)
        for name, value in tree_flatten(model.parameters())
        if "lora_" in name
    }
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"fine_tune_type": "lora", "num_layers": layers, "lora_parameters": lora}
    (folder / "adapter_config.json").write_text(json.dumps(config))
