import random

import mlx.core as mx
from mlx_lm.models import qwen3

from ops.random_model import QWEN3_4B, RENAME_EVERY, add_echo, random_weights

SMALL = QWEN3_4B | {"hidden_size": 384, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 512}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
DISTANCE = 30


def predictions(tokens, echo):
    mx.random.seed(0)
    weights = random_weights(SMALL)
    if echo:
        add_echo(weights, SMALL, DISTANCE)
    model = qwen3.Model(qwen3.ModelArgs.from_dict(SMALL)).load_weights(list(weights.items()))
    return model(mx.array([tokens]))[0].argmax(axis=-1).tolist()


def test_the_echo_repeats_earlier_tokens_and_renames_some():
    tokens = [RENAME_EVERY - 1, *random.Random(0).choices(range(512), k=80)]
    renamed = [token - (token % RENAME_EVERY == RENAME_EVERY - 1) for token in tokens]
    assert predictions(tokens, echo=True)[DISTANCE - 1 :] == renamed[: 1 - DISTANCE]


def test_plain_random_weights_do_not_repeat_their_input():
    tokens = random.Random(0).choices(range(512), k=80)
    assert sum(map(int.__eq__, predictions(tokens, echo=False), tokens)) < 5
