"""Sets a few rows and columns of a random Qwen3.5 and its MTP heads by hand, so that drafts have a chosen acceptance.

Each token has a code and a successor, and the successors form one long cycle, so a reply has nothing to copy. The
embedding begins with lanes. The first holds the successor's code, and is all that the final norm lets through. Each
head has a further lane, which holds the same code for a share of the tokens and a wrong one for the rest. Its `fc`
moves that lane to the first. The work in a step is that of any other weights.
"""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.qwen3_5 import DecoderLayer, TextModelArgs
from tokenizers import Tokenizer

from lungfish.models.heads import HEAD_TYPE

LANE = 128  # Channels. They are whole quantisation groups, and enough to tell a vocabulary's codes apart.
LOUDNESS = 2  # Of a code, against random layers that add about 1 to each channel in all.
CONFIDENCE = 0.25  # The final norm's weight. The successor's logit is then so far ahead that sampling takes it too.


class Head(nn.Module):
    """The parameters of a head, under the names that mlx-community gives them."""

    def __init__(self, arguments: TextModelArgs) -> None:
        super().__init__()
        width = arguments.hidden_size
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = [DecoderLayer(replace(arguments, full_attention_interval=1), 0)]
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            self[name] = nn.RMSNorm(width)


def head_config(config: dict[str, Any]) -> dict[str, Any]:
    return {"model_type": HEAD_TYPE, "text_config": config["text_config"] | {"mtp_num_hidden_layers": 1}}


def target_weights(config: dict[str, Any], tokenizer: Tokenizer, acceptances: list[float]) -> dict[str, mx.array]:
    _check(config, acceptances)
    width, vocabulary = config["text_config"]["hidden_size"], config["text_config"]["vocab_size"]
    random = np.random.default_rng(0)
    codes = 2 * random.integers(2, size=(vocabulary, LANE), dtype=np.int8) - 1
    cycle = random.permutation(_plain_tokens(tokenizer))
    places = random.integers(len(cycle), size=vocabulary)  # A token outside the cycle joins it anywhere.
    places[cycle] = np.arange(len(cycle))
    lanes = []
    for acceptance in (1, *acceptances):
        right = random.random(vocabulary) < acceptance
        strides = np.where(right, 1, random.integers(2, len(cycle), size=vocabulary))
        lanes.append(codes[cycle[(places + strides) % len(cycle)]])
    return {
        "language_model.model.embed_tokens.weight": mx.array(LOUDNESS * np.concatenate(lanes, axis=1)),
        "language_model.model.norm.weight": _final_norm(width),
        "language_model.lm_head.weight": mx.array(codes),
    }


def head_weights(config: dict[str, Any], number: int) -> dict[str, mx.array]:
    """For the head whose acceptance had this number, from 0, in `target_weights`."""
    width = config["text_config"]["hidden_size"]
    move = np.eye(LANE, 2 * width, (1 + number) * LANE, np.float32)
    return {"fc.weight": mx.array(move), "norm.weight": _final_norm(width)}


def _final_norm(width: int) -> mx.array:
    return mx.array(np.where(np.arange(width) < LANE, CONFIDENCE, 0).astype(np.float32))


def _plain_tokens(tokenizer: Tokenizer) -> list[int]:
    """Those that are whole text, so that each is streamed as it comes, and that can go on inside a JSON string."""
    control = tokenizer.get_added_tokens_decoder()
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    return [
        token
        for token, text in enumerate(texts)
        if token not in control and text and text.isprintable() and set(text).isdisjoint('"\\\ufffd')
    ]


def _check(config: dict[str, Any], acceptances: list[float]) -> None:
    text = config.get("text_config")
    if config["model_type"] not in ("qwen3_5", "qwen3_5_moe") or not text or text.get("tie_word_embeddings"):
        raise ValueError("an MTP head needs a shape like Qwen3.5-9B: of that family, with an lm_head of its own")
    if not all(0 <= acceptance <= 1 for acceptance in acceptances):
        raise ValueError("an acceptance must be from 0 to 1")
    if (needed := (1 + len(acceptances)) * LANE) > text["hidden_size"]:
        raise ValueError(f"these heads need a hidden size of {needed}, and the shape has {text['hidden_size']}")
