"""Writes random weights of a real model's shape, to measure speed where real weights cannot be had.

    python -m ops.random_model FOLDER --tokenizer TOKENIZER_FOLDER [--shape Qwen3.5-9B] [--bits 4] [--echo 400]
        [--head FOLDER USELESS_FOLDER --acceptance 0.8 0] [--adapter FOLDER]

Replies are noise that never ends by itself. Experts are chosen evenly, as a trained router's roughly are. Layers are
quantised as in mlx-community's conversions, so Qwen's routers keep 8 bits and gpt-oss's experts are MXFP4.
"""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import safetensors
from mlx import nn
from mlx_lm.utils import quantize_model
from tokenizers import Tokenizer

from lungfish.engine.patches import model_classes
from ops.echo import echo_weights
from ops.random_adapter import write_adapter
from ops.random_head import Head, head_config, head_weights, target_weights
from ops.random_weights import Stored, random_weights

SHAPES = Path(__file__).with_name("shapes")
GROUP_SIZE = 64
SHARD_BYTES = 2**31
WRITERS = min(8, os.cpu_count() or 1)


def shape_named(name: str) -> dict[str, Any]:
    """One of those in shapes/, or else the path of a config.json."""
    known = {file.stem: file for file in SHAPES.glob("*.json")}
    if not (file := known.get(name, Path(name))).is_file():
        raise argparse.ArgumentTypeError(f"{name} is neither a file nor one of {', '.join(sorted(known))}")
    return json.loads(file.read_text())


def quantised(module: nn.Module, config: dict[str, Any], bits: int, predicate: Any) -> tuple[nn.Module, dict[str, Any]]:
    """As mlx-community's conversions are. Its gpt-oss keeps the experts that OpenAI ships, and has 8 bits elsewhere."""
    with redirect_stdout(sys.stderr):
        if config["model_type"] == "gpt_oss" and bits == 4:
            rest = {"group_size": GROUP_SIZE, "bits": 8, "mode": "affine"}
            return quantize_model(
                module, config, 32, 4, "mxfp4", quant_predicate=lambda path, _: ".experts." in path or rest
            )
        return quantize_model(module, config, GROUP_SIZE, bits, quant_predicate=predicate)


def _save(folder: Path, weights: Iterator[tuple[str, Stored]]) -> None:
    """Writing takes most of a build's time, so several shards are written at once."""
    for old in folder.glob("model*.safetensors"):
        old.unlink()
    shard: dict[str, Stored] = {}
    writes: list[Future[None]] = []
    with ThreadPoolExecutor(WRITERS) as pool:
        for name, array in weights:
            if sum(held.nbytes for held in shard.values()) > SHARD_BYTES:
                if len(writes) >= WRITERS:
                    writes[-WRITERS].result()  # A shard that waits holds memory.
                writes.append(pool.submit(_write_shard, folder / f"model-{len(writes):05}.safetensors", shard))
                shard = {}
            shard[name] = array
        _write_shard(folder / (f"model-{len(writes):05}.safetensors" if writes else "model.safetensors"), shard)
    for write in writes:
        write.result()


def _write_shard(file: Path, shard: dict[str, Stored]) -> None:
    types = {name: "bfloat16" if it.dtype == np.uint16 else it.dtype.name for name, it in shard.items()}
    specs = {
        name: safetensors.TensorSpec(dtype=types[name], shape=it.shape, data_ptr=it.ctypes.data, data_len=it.nbytes)
        for name, it in shard.items()
    }
    safetensors.serialize_file(specs, file, {"format": "mlx"})


def write_model(
    folder: Path,
    tokenizer_folder: Path,
    config: dict[str, Any],
    bits: int,
    echo: int | None,
    heads: Sequence[tuple[Path, float]] = (),
    adapter: Path | None = None,
) -> None:
    """`heads` are the folder and the acceptance of each MTP head. A folder that has config.json is whole."""
    tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    end_of_turn = json.loads((tokenizer_folder / "tokenizer_config.json").read_text())["eos_token"]
    config = {key: value for key, value in config.items() if not key.startswith("quantization")}
    config["eos_token_id"] = tokenizer.token_to_id(end_of_turn)
    given = echo_weights(config, echo) if echo else {}
    if heads:
        given |= target_weights(config, tokenizer, [acceptance for _, acceptance in heads])
    mx.random.seed(0)
    model_class, arguments = model_classes(config)
    model = model_class(arguments.from_dict(deepcopy(config)))
    # Never chosen: the rows that this tokenizer lacks, and its control tokens, so that a reply runs to its limit.
    mute = np.arange(config.get("text_config", config)["vocab_size"]) >= tokenizer.get_vocab_size()
    mute[list(tokenizer.get_added_tokens_decoder())] = True

    def write(folder: Path, module: nn.Module, config: dict[str, Any], given: dict[str, mx.array]) -> None:
        if bits < 16:
            module, config = quantised(module, config, bits, getattr(model, "quant_predicate", None))
        folder.mkdir(parents=True, exist_ok=True)
        _save(folder, random_weights(module, given, mute))
        for file in [*tokenizer_folder.glob("tokenizer*.json"), *tokenizer_folder.glob("chat_template.jinja")]:
            shutil.copyfile(file, folder / file.name)
        (folder / "config.json").write_text(json.dumps(config, indent=2))

    write(folder, model, config, given)
    for number, (head_folder, _) in enumerate(heads):
        write(head_folder, Head(model.language_model.args), head_config(config), head_weights(config, number))
    if adapter:
        write_adapter(adapter, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", type=Path, required=True, help="a folder with tokenizer.json and its config")
    parser.add_argument("--shape", type=shape_named, default="Qwen3-4B", help="a name in ops/shapes, or a config.json")
    parser.add_argument("--bits", type=int, choices=(4, 8, 16), default=16)
    parser.add_argument("--echo", type=int, metavar="N", help="repeat the token N places back (dense Qwen3 only)")
    parser.add_argument("--head", type=Path, nargs="+", default=[], metavar="FOLDER", help="MTP heads (Qwen3.5 only)")
    parser.add_argument("--acceptance", type=float, nargs="+", default=[], help="each head's share of right drafts")
    parser.add_argument("--adapter", type=Path, metavar="FOLDER", help="also write a LoRA adapter for the model")
    arguments = parser.parse_args()
    if len(arguments.head) != len(arguments.acceptance):
        parser.error("give one --acceptance for each --head")
    if len({folder.resolve() for folder in (arguments.folder, *arguments.head)}) <= len(arguments.head):
        parser.error("the model and each head need a folder of their own")
    heads = list(zip(arguments.head, arguments.acceptance, strict=True))
    model = arguments.folder, arguments.tokenizer, arguments.shape, arguments.bits
    try:
        write_model(*model, arguments.echo, heads, arguments.adapter)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
