"""Sets one attention head of a random dense Qwen3 by hand, so that a reply repeats the last tokens of its prompt.

One vocabulary entry in `RENAME_EVERY` comes back as another, as in an edit that renames things. The work in a step is
that of any other weights.
"""

from typing import Any

import mlx.core as mx

RENAME_EVERY = 32
CONSTANT = 64  # Channels. They are one quantisation group, which then holds them exactly.


def echo_weights(config: dict[str, Any], distance: int) -> dict[str, mx.array]:
    """Gives the stream three lanes: a constant, the code that a token is read as, and the code that predicts it."""
    if config["model_type"] != "qwen3" or not config["tie_word_embeddings"]:
        raise ValueError("an echo needs a dense Qwen3 whose head is its embedding")
    head, hidden, vocabulary = config["head_dim"], config["hidden_size"], config["vocab_size"]
    constant, read, predict = slice(0, CONSTANT), slice(head, 2 * head), slice(2 * head, 3 * head)
    mx.random.seed(0)
    codes, ids = mx.sign(mx.random.normal((vocabulary, head))), mx.arange(vocabulary)
    renamed = mx.where(ids % RENAME_EVERY == RENAME_EVERY - 1, ids - 1, ids)
    embedding = mx.random.normal((vocabulary, hidden))
    embedding[:, constant], embedding[:, read], embedding[:, predict] = 1.0, codes[renamed], codes

    # A constant query and key meet only through their rotations. The query is turned back, so they agree best there.
    angles = (1 - distance) * config["rope_theta"] ** (mx.arange(0, head, 2) / -head)
    query = mx.concatenate([mx.cos(angles), mx.sin(angles)])
    key = mx.concatenate([mx.ones(head // 2), mx.zeros(head // 2)])
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    first = {"o_proj": mx.zeros((hidden, queries)), "q_norm": mx.full(head, 48.0)}
    first["o_proj"][predict, :head] = 20 * mx.eye(head)
    for name, rows, lane, block in (
        ("q_proj", queries, constant, query[:, None]),
        ("k_proj", keys, constant, key[:, None]),
        ("v_proj", keys, read, mx.eye(head)),
    ):
        first[name] = mx.zeros((rows, hidden))
        first[name][:head, lane] = block
    final_norm = mx.zeros(hidden)
    final_norm[predict] = 0.1
    weights = {"model.embed_tokens.weight": embedding, "model.norm.weight": final_norm}
    return weights | {f"model.layers.0.self_attn.{name}.weight": array for name, array in first.items()}
