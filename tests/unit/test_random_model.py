import json
import random

import mlx.core as mx
import pytest
from mlx_lm.models.qwen3_5 import TextModelArgs
from mlx_lm.utils import load_model

from lungfish.engine.architecture import describe
from lungfish.engine.patches import model_classes
from ops.echo import RENAME_EVERY
from ops.random_head import Head
from ops.random_model import NOISE_BYTES, SHAPES, Noise, shape_named, write_model
from tests.support.models import tiny_model

SMALL = {"hidden_size": 384, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 512}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
DISTANCE = 30
BYTES = range(256)  # All that the tiny tokenizer has, but for its control tokens.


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
    assert sum(map(int.__eq__, predicted, tokens)) < 5
    assert len(set(predicted)) > 40
    assert set(predicted) <= set(BYTES)


def test_no_weight_of_a_large_layer_is_far_from_its_spread():
    stored = Noise(NOISE_BYTES).normal((NOISE_BYTES // 4,), spread=2**-6)
    assert 2**-4 < mx.abs(mx.array(stored).view(mx.bfloat16)).max() < 2**-3


def test_experts_are_quantised_as_real_ones_are_and_chosen_evenly(tmp_path):
    config = shape_named("Qwen3.6-35B-A3B")
    config["text_config"] |= SMALL | {"num_hidden_layers": 4, "num_experts": 16, "moe_intermediate_size": 64}
    model = written(tmp_path, config, bits=4)
    experts = describe(model).layers[-1].feed_forward
    assert (experts.router.quantisation.bits, experts.stack.down.quantisation.bits) == (8, 4)
    hidden = model.model(mx.array([random.Random(0).choices(BYTES, k=60)]))[0] / model.model.norm.weight
    assert len(set(model.layers[-1].mlp.gate(hidden).argmax(axis=-1).tolist())) > 10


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
    model_class, arguments = model_classes(config)
    assert (
        len(model_class(arguments.from_dict(config)).layers) == config.get("text_config", config)["num_hidden_layers"]
    )
