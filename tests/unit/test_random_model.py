import json
import random

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

from lungfish.engine.architecture import describe
from lungfish.engine.patches import model_classes
from ops.echo import RENAME_EVERY
from ops.random_model import NOISE_BYTES, SHAPES, Noise, shape_named, write_model
from tests.support.models import tiny_model

SMALL = {"hidden_size": 384, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 512}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
DISTANCE = 30
BYTES = range(256)  # All that the tiny tokenizer has, but for its control tokens.


def written(folder, config, bits=16, echo=None):
    write_model(folder, tiny_model(), config, bits, echo)
    return load_model(folder)[0]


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


@pytest.mark.parametrize("file", sorted(SHAPES.iterdir()), ids=lambda file: file.stem)
def test_mlx_lm_knows_every_shape(file):
    config = json.loads(file.read_text())
    model_class, arguments = model_classes(config)
    assert (
        len(model_class(arguments.from_dict(config)).layers) == config.get("text_config", config)["num_hidden_layers"]
    )
