"""Writes random weights of a real model's shape, to measure speed where real weights cannot be had.

    python -m ops.random_model FOLDER --tokenizer TOKENIZER_FOLDER [--shape Qwen3.5-9B] [--bits 4] [--echo 400]
        [--head FOLDER USELESS_FOLDER --acceptance 0.8 0]

Replies are noise that never ends by itself. Experts are chosen evenly, as a trained router's roughly are. Layers are
quantised as mlx-lm would do it, so Qwen's routers keep 8 bits.
"""

import argparse
import json
import math
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import safetensors
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.utils import quantize_model
from tokenizers import Tokenizer

from lungfish.engine.arrays import to_host
from lungfish.engine.patches import model_classes
from ops.echo import echo_weights
from ops.random_head import Head, head_config, head_weights, target_weights

SHAPES = Path(__file__).with_name("shapes")
GROUP_SIZE = 64
LOGIT_SPREAD = 5.0  # Enough that the zeroed rows of the head are never sampled.
UPDATE = 0.3  # Each layer changes the stream by a fraction, so that rounding does not grow from layer to layer.
SHARD_BYTES = 2**31
NOISE_BYTES = 2**26
LEAST = 2**-20  # Lowering the exponent of a zero would wrap it round to a huge one.

Stored = np.ndarray  # bfloat16 is held as uint16.


def shape_named(name: str) -> dict[str, Any]:
    """One of those in shapes/, or else the path of a config.json."""
    known = {file.stem: file for file in SHAPES.glob("*.json")}
    if not (file := known.get(name, Path(name))).is_file():
        raise argparse.ArgumentTypeError(f"{name} is neither a file nor one of {', '.join(sorted(known))}")
    return json.loads(file.read_text())


class Noise:
    """Drawing billions of values would take minutes, so each tensor is cut from one draw, at a place of its own."""

    def __init__(self, largest: int) -> None:
        self._random = np.random.default_rng(0)
        size = min(NOISE_BYTES, 2 * largest)
        self._codes = np.frombuffer(self._random.bytes(size), np.uint32)
        values = self._random.standard_normal(size // 4, np.float32)
        self._normal = _narrowed(np.where(abs(values) < LEAST, LEAST, values))
        # The odd length keeps the rows of a larger tensor from repeating.
        self._codes, self._normal = (
            np.resize(it[:-1], len(it) + largest // it.itemsize) for it in (self._codes, self._normal)
        )

    def codes(self, shape: tuple[int, ...]) -> Stored:
        return self._cut(self._codes, shape)

    def normal(self, shape: tuple[int, ...], spread: float) -> Stored:
        """The spread is rounded to a power of two, which only shifts the exponents."""
        return self._cut(self._normal, shape) + np.uint16(128 * round(math.log2(spread)) % 2**16)

    def _cut(self, values: Stored, shape: tuple[int, ...]) -> Stored:
        start = self._random.integers(len(values) - math.prod(shape))
        return values[start : start + math.prod(shape)].reshape(shape)


def random_weights(model: nn.Module, given: dict[str, mx.array], mute: np.ndarray) -> Iterator[tuple[str, Stored]]:
    """Those `given` in full precision replace the first rows and columns. The head's rows in `mute` are zero."""
    parameters = dict(tree_flatten(model.parameters()))
    noise = Noise(max(array.size * (4 if array.dtype == mx.uint32 else 2) for array in parameters.values()))
    head = "lm_head" if any("lm_head" in name for name in parameters) else "embed_tokens"
    for path, layer in model.named_modules():
        own = {part: array for part, array in layer.items() if isinstance(array, mx.array) and part[0] != "_"}
        stored = _layer_weights(path, layer, own, noise)
        if (corner := given.get(f"{path}.weight")) is not None:
            stored |= _overlaid(layer, stored, corner)
        for part, array in stored.items():
            muted = path.endswith(head) and array.dtype == np.uint16
            yield f"{path}.{part}", array * ~mute[:, None] if muted else array


def _overlaid(layer: nn.Module, stored: dict[str, Stored], corner: mx.array) -> dict[str, Stored]:
    corner = corner.astype(mx.bfloat16)
    parts = mx.quantize(corner, layer.group_size, layer.bits) if "scales" in stored else [corner]
    overlaid = {}
    for part, array in zip(("weight", "scales", "biases"), parts, strict=False):
        overlaid[part] = stored[part].copy()  # Other tensors are cut from the same noise.
        overlaid[part][tuple(map(slice, array.shape))] = _stored(part, array)
    return overlaid


def _layer_weights(path: str, layer: nn.Module, own: dict[str, mx.array], noise: Noise) -> dict[str, Stored]:
    stored = {}
    if "scales" in own:
        spread = _spread(path, own["scales"].shape[-1] * layer.group_size)
        step = 2.0 ** round(math.log2(spread * 12**0.5 / 2**layer.bits))
        stored = {"weight": noise.codes(own["weight"].shape)}
        for part, value in (("scales", step), ("biases", -step * (2**layer.bits - 1) / 2)):
            stored[part] = np.full(own[part].shape, _narrowed(np.array([value], np.float32))[0])
    elif hasattr(layer, "to_quantized") and "weight" in own:
        stored = {"weight": noise.normal(own["weight"].shape, _spread(path, own["weight"].shape[-1]))}
    elif path.endswith("model.norm"):
        # Where the head is the embedding, without mixed signs every token would predict itself.
        width = own["weight"].size
        own["weight"] = mx.where(mx.arange(width) % 2, -1, 1) * LOGIT_SPREAD / width**0.5
    elif path.endswith("q_norm"):
        own["weight"] = 2 * own["weight"]
    return stored | {part: _stored(part, array) for part, array in own.items() if part not in stored}


def _spread(path: str, columns: int) -> float:
    if path.endswith(("embed_tokens", "lm_head")):
        return 1
    return (UPDATE if path.endswith(("o_proj", "out_proj", "down_proj")) else 1) / columns**0.5


def _stored(part: str, array: mx.array) -> Stored:
    narrows = part != "A_log" and mx.issubdtype(array.dtype, mx.floating)
    return np.ascontiguousarray(to_host(array.astype(mx.bfloat16).view(mx.uint16) if narrows else array))


def _narrowed(values: np.ndarray) -> Stored:
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def _save(folder: Path, weights: Iterator[tuple[str, Stored]]) -> None:
    def write(shard: dict[str, Stored], last: bool = False) -> None:
        types = {name: "bfloat16" if it.dtype == np.uint16 else it.dtype.name for name, it in shard.items()}
        specs = {
            name: safetensors.TensorSpec(dtype=types[name], shape=it.shape, data_ptr=it.ctypes.data, data_len=it.nbytes)
            for name, it in shard.items()
        }
        number = len(list(folder.glob("model-*.safetensors")))
        stem = "model" if last and not number else f"model-{number:05}"
        safetensors.serialize_file(specs, folder / f"{stem}.safetensors", {"format": "mlx"})

    for old in folder.glob("model*.safetensors"):
        old.unlink()
    shard: dict[str, Stored] = {}
    for name, array in weights:
        if sum(held.nbytes for held in shard.values()) > SHARD_BYTES:
            write(shard)
            shard = {}
        shard[name] = array
    write(shard, last=True)


def write_model(
    folder: Path,
    tokenizer_folder: Path,
    config: dict[str, Any],
    bits: int,
    echo: int | None,
    heads: Sequence[tuple[Path, float]] = (),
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
            with redirect_stdout(sys.stderr):
                predicate = getattr(model, "quant_predicate", None)
                module, config = quantize_model(module, config, GROUP_SIZE, bits, quant_predicate=predicate)
        folder.mkdir(parents=True, exist_ok=True)
        _save(folder, random_weights(module, given, mute))
        for file in [*tokenizer_folder.glob("tokenizer*.json"), *tokenizer_folder.glob("chat_template.jinja")]:
            shutil.copyfile(file, folder / file.name)
        (folder / "config.json").write_text(json.dumps(config, indent=2))

    write(folder, model, config, given)
    for number, (head_folder, _) in enumerate(heads):
        write(head_folder, Head(model.language_model.args), head_config(config), head_weights(config, number))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", type=Path, required=True, help="a folder with tokenizer.json and its config")
    parser.add_argument("--shape", type=shape_named, default="Qwen3-4B", help="a name in ops/shapes, or a config.json")
    parser.add_argument("--bits", type=int, choices=(4, 8, 16), default=16)
    parser.add_argument("--echo", type=int, metavar="N", help="repeat the token N places back (dense Qwen3 only)")
    parser.add_argument("--head", type=Path, nargs="+", default=[], metavar="FOLDER", help="MTP heads (Qwen3.5 only)")
    parser.add_argument("--acceptance", type=float, nargs="+", default=[], help="each head's share of right drafts")
    arguments = parser.parse_args()
    if len(arguments.head) != len(arguments.acceptance):
        parser.error("give one --acceptance for each --head")
    if len({folder.resolve() for folder in (arguments.folder, *arguments.head)}) <= len(arguments.head):
        parser.error("the model and each head need a folder of their own")
    heads = list(zip(arguments.head, arguments.acceptance, strict=True))
    try:
        write_model(arguments.folder, arguments.tokenizer, arguments.shape, arguments.bits, arguments.echo, heads)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
