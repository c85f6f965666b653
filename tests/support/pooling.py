"""Tiny random embedding and reranking models, and what each should give for one text alone, computed apart.

A token is one byte, as in `models`. The references use no part of Lungfish.
"""

import json
import shutil
from functools import cache

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, processors

from tests.support.models import CONTROL, VOCABULARY, quantised_model, tiny_model, write_tokenizer

END, FIRST, SEPARATOR = range(256, 256 + len(CONTROL))
YES, NO = 259, 260
WIDTH = 64
LENGTH = 96
_ENCODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
}


def write(folder, files):
    """A None removes a file."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        if content is None:
            (folder / name).unlink()
        else:
            (folder / name).write_text(json.dumps(content))
    return folder


def modules(*names):
    """sentence-transformers' modules.json."""
    paths = ["", *(f"{number}_{name}" for number, name in enumerate(names, 1))]
    kinds = (f"sentence_transformers.models.{name}" for name in ("Transformer", *names))
    return [{"path": path, "type": kind} for path, kind in zip(paths, kinds, strict=True)]


def embedding_files(mode="mean", normalised=True, length=LENGTH):
    return {
        "modules.json": modules("Pooling", *["Normalize"] * normalised),
        "1_Pooling/config.json": {"pooling_mode": mode},
        "sentence_bert_config.json": {"max_seq_length": length},
    }


def encoder(folder, kind="bert", scores=False, seed=0, files=None, **config):
    """A cross-encoder if it `scores`."""
    from mlx_vlm.models import bert, modernbert, xlm_roberta

    module = {"bert": bert, "modernbert": modernbert, "xlm-roberta": xlm_roberta}[kind]
    config = _ENCODER | {"model_type": kind, "architectures": ["XForSequenceClassification"] * scores} | config
    model = (module.SequenceClassificationModel if scores else module.Model)(module.ModelConfig.from_dict(config))
    dice = np.random.default_rng(seed)
    weights = {
        name: value * (value.ndim == 1) + mx.array(dice.standard_normal(value.shape, np.float32)) / WIDTH**0.5
        for name, value in tree_flatten(model.parameters())
    }
    weights |= {name: value * 0 for name, value in weights.items() if name.endswith(".bias")}
    folder.mkdir(parents=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    write_tokenizer(folder, template=None)
    _frame(folder, "<|im_start|> $A <|im_end|>", "<|im_start|> $A <|im_end|> $B:1 <|im_end|>:1")
    return write(folder, {"config.json": config} | ({} if scores else embedding_files()) | (files or {}))


def decoder_embedder(folder):
    """As Qwen publishes one: with no head, and no `model.` before its weights' names."""
    shutil.copytree(tiny_model("qwen3"), folder)
    weights = mx.load(str(tiny_model("qwen3") / "model.safetensors"))
    body = {name.removeprefix("model."): value for name, value in weights.items() if name.startswith("model.")}
    mx.save_safetensors(str(folder / "model.safetensors"), body)
    _frame(folder, "$A <|endoftext|>", "$A $B")
    return write(folder, embedding_files("lasttoken", length=1024))


def converted(folder):
    """A 4-bit conversion. Only the folder's name tells it from a chat model."""
    shutil.copytree(quantised_model("qwen3", tie_word_embeddings=True), folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= dict(zip((*CONTROL, "yes", "no"), range(END, NO + 1), strict=True))
    return write(folder, {"tokenizer.json": tokenizer})


def _frame(folder, single, pair):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    specials = list(zip(CONTROL, (END, FIRST, SEPARATOR), strict=True))
    tokenizer.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=specials)
    tokenizer.enable_padding(length=128)  # Real files carry both, and neither may be obeyed.
    tokenizer.enable_truncation(16)
    tokenizer.save(str(folder / "tokenizer.json"))


def unit(vector):
    return vector / np.linalg.norm(vector)


@cache
def _encoder(folder, kind):
    from mlx_vlm.encoder_loader import load_encoder_model

    return load_encoder_model(folder, model_remapping={"xlm-roberta": "xlm_roberta"}, model_class_name=kind)


def encoder_states(folder, text):
    tokens = mx.array([[FIRST, *text.encode(), SEPARATOR]])
    return np.array(_encoder(folder, "Model")(tokens).last_hidden_state[0])


def encoder_vector(folder, text):
    return unit(encoder_states(folder, text).mean(axis=0))


def encoder_logit(folder, query, document, typed=True):
    first, second = [FIRST, *query.encode(), SEPARATOR], [*document.encode(), SEPARATOR]
    types = mx.array([[0] * len(first) + [int(typed)] * len(second)])
    model = _encoder(folder, "SequenceClassificationModel")
    return model(mx.array([first + second]), token_type_ids=types).logits.item()


@cache
def _decoder(folder):
    from mlx_lm.utils import load_model

    return load_model(folder)[0]


def decoder_states(folder, text):
    return np.array(_decoder(folder).model(mx.array([[*text.encode(), END]]))[0])


def decoder_logits(folder, tokens):
    return np.array(_decoder(folder)(mx.array([tokens]))[0, -1])


def passages(count, longest=LENGTH - 2, seed=0):
    dice = np.random.default_rng(seed)
    return [bytes(dice.integers(97, 123, dice.integers(1, longest + 1)).tolist()).decode() for _ in range(count)]


def sigmoid(logit):
    return 1 / (1 + np.exp(-logit))
