"""MTP heads and their checkpoints, as files that have the right headers but cannot be run."""

import json

import numpy as np
from safetensors.numpy import save

from tests.support.hub import CONFIG

TEXT = CONFIG | {"model_type": "qwen3_5_text"}
HEAD_BYTES = 4000


def tensors(**sizes):
    return save({name: np.zeros(size, np.uint8) for name, size in sizes.items()})


def head_files(**text):
    """As a head is shipped apart, without a tokenizer."""
    config = {"model_type": "qwen3_5_mtp", "text_config": TEXT | text}
    return {"config.json": json.dumps(config).encode(), "model.safetensors": tensors(fc=HEAD_BYTES)}


def checkpoint_files(head=None, **text):
    """A Qwen3.5 model. `head` is the name of an MTP tensor for it to hold."""
    return {
        "config.json": json.dumps({"model_type": "qwen3_5", "text_config": TEXT | text}).encode(),
        "tokenizer.json": b"{}",
        "model.safetensors": tensors(embed=50_000, **({head: HEAD_BYTES} if head else {})),
    }


def folder_of(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder
