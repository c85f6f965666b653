import json
import random
from copy import deepcopy

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.qwen3_5 import TextModelArgs
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP
from mlx_lm.tuner.utils import load_adapters
from mlx_lm.utils import load_model

from lungfish.engine.architecture import describe
from lungfish.engine.patches import model_classes
from ops import random_model
from ops.echo import RENAME_EVERY
from ops.random_head import Head
from ops.random_model import SHAPES, quantised, shape_named, write_model
from ops.random_weights import FLOAT32, LOGIT_SPREAD, NOISE_BYTES, Noise
from tests.support.models import tiny_model

SMALL = {"hidden_size": 384, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 512}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
DISTANCE = 30
BYTES = range(256)  # All that the tiny tokenizer has, but for its control tokens.
TOKENS = mx.array([random.Random(0).sample(BYTES, k=96)])
EXPERTS = 8
FEW = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS)
FEW |= dict.fromkeys(("num_experts_per_tok", "top_k_experts", "num_attention_heads", "mamba_num_heads"), 2)
FEW |= dict.fromkeys(("num_key_value_heads", "num_global_key_value_heads", "n_groups"), 1)
FEW |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "moe_shared_expert_intermediate_size"), 64)
FEW |= dict.fromkeys(("hidden_size", "q_lora_rank", "kv_lora_rank"), 128)
FEW |= {"vocab_size": 512, "vocab_size_per_layer_input": 512, "num_hidden_layers": 4}
FEW |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "hybrid_override_pattern": "ME*E"}
FAMILIES = ["gpt-oss-20b", "gemma-4-e4b", "gemma-4-26b-a4b", "GLM-4.7-Flash", "Nemotron-3-Nano-30B-A3B"]


def written(folder, config, bits=16, echo=None):
    write_model(folder, tiny_model(), config, bits, echo)
    return load_model(folder)[0]


def narrowed(shape):
    config = shape_named(shape)
    text = config.get("text_config", config)
    text |= SMALL | {
        "full_attention_interval": 2,
        "head_dim": 64,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    }
    if "num_experts" in text:
        text |= {"num_experts": 4, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
        text |= {"shared_expert_intermediate_size": 64}
    return config


def shrunk(shape):
    config = shape_named(shape) | {"vocab_size": FEW["vocab_size"]}
    text = config.get("text_config", config)
    text |= {key: value for key, value in FEW.items() if key in text}
    if text.get("num_kv_shared_layers"):
        text["num_kv_shared_layers"] = 2
    return config


def unloaded(config):
    model_class, arguments = model_classes(config)
    return model_class(arguments.from_dict(deepcopy(config)))


def predictions(model, tokens):
    return model(mx.array([tokens]))[0].argmax(axis=-1).tolist()


@pytest.mark.parametrize("bits", [16, 4])
def test_the_echo_repeats_earlier_tokens_and_renames_some(tmp_path, bits):
    tokens = [RENAME_EVERY - 1, *random.Random(0).choices(BYTES, k=80)]
    renamed = [token - (token % RENAME_EVERY == RENAME_EVERY - 1) for token in tokens]
    model = written(tmp_path, shape_named("Qwen3-4B") | SMALL, bits, DISTANCE)
    assert predictions(model, tokens)[DISTANCE - 1 :] == renamed[: 1 - DISTANCE]


def test_plain_random_weights_neither_repeat_their_input_nor_end_a_reply(tmp_path):
    tokens = random.Random(0).choices(BYTES, k=80)
    predicted = predictions(written(tmp_path, shape_named("Qwen3-4B") | SMALL), tokens)
    assert sum(map(int.__eq__, predicted, tokens)) < len(tokens) / 8
    assert len(set(predicted)) > 40
    assert set(predicted) <= set(BYTES)


def test_no_weight_of_a_large_layer_is_far_from_its_spread():
    stored = Noise(0, NOISE_BYTES // 4).normal((NOISE_BYTES // 4,), spread=2**-6)
    assert 2**-4 < mx.abs(mx.array(stored).view(mx.bfloat16)).max() < 2**-3


def test_experts_are_quantised_as_real_ones_are_and_chosen_evenly(tmp_path):
    config = shape_named("Qwen3.6-35B-A3B")
    config["text_config"] |= SMALL | {"num_hidden_layers": 4, "num_experts": 16, "moe_intermediate_size": 64}
    model = written(tmp_path, config, bits=4)
    experts = describe(model).pieces[-1]
    assert (experts.router.scores.quantisation.bits, experts.stack.down.quantisation.bits) == (8, 4)
    hidden = model.model(mx.array([random.Random(0).choices(BYTES, k=60)]))[0] / model.model.norm.weight
    assert len(set(model.layers[-1].mlp.gate(hidden).argmax(axis=-1).tolist())) > 10


@pytest.mark.parametrize("shape", FAMILIES)
def test_logits_are_spread_and_experts_evenly_chosen(tmp_path, monkeypatch, shape):
    chosen = []
    for stack in (SwitchGLU, SwitchMLP):
        call = stack.__call__
        monkeypatch.setattr(stack, "__call__", lambda *given, call=call: chosen.append(given[2]) or call(*given))
    logits = written(tmp_path, shrunk(shape), bits=4)(TOKENS)[0, :, : len(BYTES)].astype(mx.float32)
    assert LOGIT_SPREAD / 1.5 < logits.std() < LOGIT_SPREAD * 1.5
    assert len(set(logits.argmax(axis=-1).tolist())) > TOKENS.size / 2
    assert (logits.argmax(axis=-1) == TOKENS[0]).sum() < TOKENS.size / 8
    assert bool(chosen) == (shape != "gemma-4-e4b")
    for experts in chosen:
        shares = np.bincount(experts.flatten().tolist(), minlength=EXPERTS) * EXPERTS / experts.size
        assert 1 / 3 < shares.min() < shares.max() < 2


@pytest.mark.parametrize("shape", FAMILIES)
def test_no_tensor_is_left_at_a_value_that_has_no_effect(tmp_path, shape):
    for name, array in tree_flatten(written(tmp_path, shrunk(shape)).parameters()):
        assert array.min() < array.max() if array.size > 1 else array.item() != 1, name
        assert array.dtype == (mx.float32 if name.endswith(("A_log", "correction_bias")) else mx.bfloat16), name


def test_gpt_oss_has_mxfp4_experts_of_the_usual_spread_and_8_bits_elsewhere(tmp_path):
    model = written(tmp_path, shrunk("gpt-oss-20b"), bits=4)
    forms = {
        (".experts." in path, it.mode, it.bits, it.group_size) for path, it in model.named_modules() if "scales" in it
    }
    assert forms == {(True, "mxfp4", 4, 32), (False, "affine", 8, 64)}
    up = model.layers[0].mlp.experts.up_proj
    assert 0.7 < mx.dequantize(up.weight, up.scales, mode="mxfp4").astype(mx.float32).std() * up.input_dims**0.5 < 1.4


@pytest.mark.parametrize(
    ("shape", "published"),
    [("gemma-4-26b-a4b", 25_233_141_790), ("Nemotron-3-Nano-30B-A3B", 31_577_940_288)],
)
def test_a_shape_has_the_published_number_of_parameters(shape, published):
    assert sum(array.size for _, array in tree_flatten(unloaded(shape_named(shape)).parameters())) == published


@pytest.mark.parametrize(("shape", "published"), [("gpt-oss-20b", 12_076_119_168), ("GLM-4.7-Flash", 16_852_202_496)])
def test_4_bits_take_as_many_bytes_as_mlx_communitys_conversion(shape, published):
    model, _ = quantised(unloaded(config := shape_named(shape)), config, 4, None)
    tensors = tree_flatten(model.parameters())
    narrowed = [array for name, array in tensors if array.dtype == mx.float32 and not name.endswith(FLOAT32)]
    assert sum(array.nbytes for _, array in tensors) - sum(2 * array.size for array in narrowed) == published


def test_a_model_in_shards_has_the_same_weights(tmp_path, monkeypatch):
    whole = written(tmp_path / "whole", shrunk("gpt-oss-20b"))
    monkeypatch.setattr(random_model, "SHARD_BYTES", 2**16)
    parted = dict(tree_flatten(written(tmp_path / "parted", shrunk("gpt-oss-20b")).parameters()))
    assert len(list((tmp_path / "parted").glob("model-*.safetensors"))) > random_model.WRITERS
    assert all(mx.array_equal(array, parted[name]) for name, array in tree_flatten(whole.parameters()))


@pytest.mark.parametrize("shape", ["Qwen3-4B", "gpt-oss-20b"])
def test_the_adapter_loads_in_mlx_lm_and_changes_the_logits_by_a_fraction(tmp_path, shape):
    write_model(tmp_path, tiny_model(), shrunk(shape), 4, None, adapter=tmp_path / "adapter")
    model = load_model(tmp_path)[0]
    plain = model(TOKENS[:, :16]).astype(mx.float32)
    adapted = load_adapters(model, tmp_path / "adapter")(TOKENS[:, :16])
    assert all(array.any() for name, array in tree_flatten(model.parameters()) if name.endswith("lora_b"))
    assert 0.05 < (adapted - plain).std() / plain.std() < 0.7


def drafts(folder, model, tokens):
    """What the head expects after each token but the first."""
    head, _ = load_model(
        folder, get_model_classes=lambda config: (Head, TextModelArgs), model_config=vars(model.language_model.args)
    )
    tokens = mx.array([tokens])
    embedded, hidden = model.model.embed_tokens(tokens[:, 1:]), model.model(tokens[:, :-1])
    joined = mx.concatenate([head.pre_fc_norm_embedding(embedded), head.pre_fc_norm_hidden(hidden)], axis=-1)
    return (
        model.language_model.lm_head(head.norm(head.layers[0](head.fc(joined), "causal")))[0].argmax(axis=-1).tolist()
    )


@pytest.mark.parametrize(("shape", "bits"), [("Qwen3.5-9B", 16), ("Qwen3.6-35B-A3B", 4)])
def test_each_head_drafts_its_share_of_a_reply_that_does_not_repeat(tmp_path, shape, bits):
    config = narrowed(shape)
    heads = [(tmp_path / "good", 0.7), (tmp_path / "useless", 0)]
    write_model(tmp_path / "target", tiny_model(), config, bits, None, heads)
    model = load_model(tmp_path / "target")[0]
    successors = predictions(model, list(BYTES))
    reply = [successors[0]]
    while successors[reply[-1]] not in reply:
        reply.append(successors[reply[-1]])
    assert len(reply) == 93  # ASCII's printable characters, but for the quote and the backslash.
    assert predictions(model, reply[:-1]) == reply[1:]
    good, useless = (sum(map(int.__eq__, drafts(folder, model, reply[:-1]), reply[2:])) for folder, _ in heads)
    assert good / len(reply[2:]) == pytest.approx(0.7, abs=0.1)
    assert useless == 0


@pytest.mark.parametrize(
    ("shape", "acceptances", "complaint"),
    [
        ("Qwen3-4B", [0.8], "of that family"),
        ("Qwen3.5-0.8B", [0.8], "an lm_head of its own"),
        ("Qwen3.5-9B", [80], "from 0 to 1"),
        ("Qwen3.5-9B", [0.8] * 3, "a hidden size of 512"),
    ],
)
def test_heads_that_cannot_be_built_are_refused(tmp_path, shape, acceptances, complaint):
    with pytest.raises(ValueError, match=complaint):
        write_model(tmp_path, tiny_model(), narrowed(shape), 4, None, [(tmp_path, share) for share in acceptances])


@pytest.mark.parametrize("file", sorted(SHAPES.iterdir()), ids=lambda file: file.stem)
def test_mlx_lm_knows_every_shape(file):
    config = json.loads(file.read_text())
    assert len(unloaded(config).layers) == config.get("text_config", config)["num_hidden_layers"]
