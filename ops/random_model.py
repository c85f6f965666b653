"""Writes a model of Qwen3-4B's shape with random weights, to measure speed where real weights cannot be had.

    python -m ops.random_model FOLDER --tokenizer TOKENIZER_FOLDER [--bits 4] [--echo 400]

Its replies are noise that never ends by itself. With `--echo N` one attention head is set by hand to read the token
N places back, so that a reply repeats the last N tokens of its prompt. One vocabulary entry in `RENAME_EVERY` comes
back as another, as in an edit that renames things. The work in a step is the same either way.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import mlx.core as mx
from tokenizers import Tokenizer

QWEN3_4B = {
    "model_type": "qwen3",
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}
GROUP_SIZE = 64
LOGIT_SPREAD = 5.0  # Enough that the zeroed rows of the head are never sampled.
RENAME_EVERY = 32
EMBEDDING, FINAL_NORM = "model.embed_tokens.weight", "model.norm.weight"

Weights = dict[str, mx.array]


def random_weights(config: dict[str, Any]) -> Weights:
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    # Each layer changes the stream by a fraction, so that rounding does not grow from layer to layer.
    matrices = {
        "self_attn.q_proj": (queries, hidden, 1.0),
        "self_attn.k_proj": (keys, hidden, 1.0),
        "self_attn.v_proj": (keys, hidden, 1.0),
        "self_attn.o_proj": (hidden, queries, 0.3),
        "mlp.gate_proj": (inner, hidden, 1.0),
        "mlp.up_proj": (inner, hidden, 1.0),
        "mlp.down_proj": (hidden, inner, 0.3),
    }
    norms = {
        "input_layernorm": mx.ones(hidden),
        "post_attention_layernorm": mx.ones(hidden),
        "self_attn.q_norm": mx.full(head, 2.0),
        "self_attn.k_norm": mx.ones(head),
    }
    # The head is the embedding, so without mixed signs here every token would predict itself.
    signs = mx.where(mx.arange(hidden) % 2 == 0, 1.0, -1.0)
    weights = {
        EMBEDDING: mx.random.normal((config["vocab_size"], hidden)),
        FINAL_NORM: signs * LOGIT_SPREAD / hidden**0.5,
    }
    for layer in range(config["num_hidden_layers"]):
        for name, (rows, columns, gain) in matrices.items():
            weights[f"model.layers.{layer}.{name}.weight"] = mx.random.normal(
                (rows, columns), scale=gain / columns**0.5
            )
        weights |= {f"model.layers.{layer}.{name}.weight": mx.array(gains) for name, gains in norms.items()}
    return weights


def add_echo(weights: Weights, config: dict[str, Any], distance: int) -> None:
    """Gives the stream three lanes: a constant, the code that a token is read as, and the code that predicts it."""
    head, hidden = config["head_dim"], config["hidden_size"]
    constant, read, predict = slice(0, GROUP_SIZE), slice(head, 2 * head), slice(2 * head, 3 * head)
    codes = mx.sign(mx.random.normal((config["vocab_size"], head)))
    ids = mx.arange(config["vocab_size"])
    renamed = mx.where(ids % RENAME_EVERY == RENAME_EVERY - 1, ids - 1, ids)
    embedding = weights[EMBEDDING]
    embedding[:, constant], embedding[:, read], embedding[:, predict] = 1.0, codes[renamed], codes

    # A constant query and key meet only through their rotations. The query is turned back, so they agree best there.
    angles = (1 - distance) * config["rope_theta"] ** (mx.arange(0, head, 2) / -head)
    query = mx.concatenate([mx.cos(angles), mx.sin(angles)])
    key = mx.concatenate([mx.ones(head // 2), mx.zeros(head // 2)])
    first = {
        name: weights[f"model.layers.0.self_attn.{name}.weight"] for name in ("q_proj", "k_proj", "v_proj", "o_proj")
    }
    for name, lane, block in (
        ("q_proj", constant, query[:, None]),
        ("k_proj", constant, key[:, None]),
        ("v_proj", read, mx.eye(head)),
    ):
        first[name][:head] = 0.0
        first[name][:head, lane] = block
    first["o_proj"][:] = 0.0
    first["o_proj"][predict, :head] = 20 * mx.eye(head)
    weights["model.layers.0.self_attn.q_norm.weight"] = mx.full(head, 48.0)
    weights[FINAL_NORM] = mx.zeros(hidden)
    weights[FINAL_NORM][predict] = 0.1


def stored(weights: Weights, bits: int) -> Weights:
    result = {}
    for name in list(weights):
        arrays = [weights.pop(name).astype(mx.bfloat16)]
        if bits < 16 and arrays[0].ndim == 2:
            arrays = list(mx.quantize(arrays[0], GROUP_SIZE, bits))
        mx.eval(arrays)
        stem = name.removesuffix("weight")
        result |= {stem + part: array for part, array in zip(("weight", "scales", "biases"), arrays, strict=False)}
    return result


def write_model(folder: Path, tokenizer_folder: Path, config: dict[str, Any], bits: int, echo: int | None) -> None:
    tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    end_of_turn = json.loads((tokenizer_folder / "tokenizer_config.json").read_text())["eos_token"]
    mx.random.seed(0)
    weights = random_weights(config)
    if echo:
        add_echo(weights, config, echo)
    # Never chosen: the rows that this tokenizer lacks, and its control tokens, so that a reply runs to its limit.
    weights[EMBEDDING][tokenizer.get_vocab_size() :] = 0.0
    weights[EMBEDDING][mx.array(list(tokenizer.get_added_tokens_decoder()))] = 0.0

    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), stored(weights, bits))
    config = config | {"eos_token_id": tokenizer.token_to_id(end_of_turn)}
    if bits < 16:
        config["quantization"] = {"group_size": GROUP_SIZE, "bits": bits}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for file in [*tokenizer_folder.glob("tokenizer*.json"), *tokenizer_folder.glob("chat_template.jinja")]:
        shutil.copyfile(file, folder / file.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", type=Path, required=True, help="a folder with tokenizer.json and its config")
    parser.add_argument("--bits", type=int, choices=(4, 8, 16), default=16)
    parser.add_argument("--echo", type=int, metavar="N", help="repeat the token N places back")
    arguments = parser.parse_args()
    write_model(arguments.folder, arguments.tokenizer, QWEN3_4B, arguments.bits, arguments.echo)


if __name__ == "__main__":
    main()
