"""Random values for each tensor of a model, at sizes that keep its logits spread and its experts evenly chosen."""

import math
from collections.abc import Iterator

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten

from lungfish.engine.arrays import to_host

LOGIT_SPREAD = 5.0  # Enough that the zeroed rows of the head are never sampled.
UPDATE = 0.3  # Each layer changes the stream by a fraction, so that rounding does not grow from layer to layer.
NOISE_BYTES = 2**26
LEAST = 2**-20  # Lowering the exponent of a zero would wrap it round to a huge one.
MXFP4_SPREAD = 4.6  # Of its 16 values, when half of the groups have twice the scale.
EXPONENT_OF_ONE = 127
FLOAT32 = ("A_log", "e_score_correction_bias")  # mlx-lm's conversions do not narrow these.

Stored = np.ndarray  # bfloat16 is held as uint16.


class Noise:
    """Drawing billions of values would take minutes, so each tensor is cut from one draw, at a place of its own."""

    def __init__(self, most_codes: int, most_values: int) -> None:
        self.random = np.random.default_rng(0)
        size = min(NOISE_BYTES, 8 * max(most_codes, most_values))
        codes = np.frombuffer(self.random.bytes(size), np.uint32)
        values = self.random.standard_normal(size // 4, np.float32)
        normal = _narrowed(np.where(abs(values) < LEAST, LEAST, values))
        # The odd length keeps the rows of a larger tensor from repeating.
        self._codes = np.resize(codes[:-1], len(codes) + most_codes)
        self._normal = np.resize(normal[:-1], len(normal) + most_values)

    def codes(self, shape: tuple[int, ...]) -> Stored:
        return self._cut(self._codes, shape)

    def coins(self, shape: tuple[int, ...]) -> Stored:
        return self._cut(self._codes.view(np.uint8), shape) & 1

    def normal(self, shape: tuple[int, ...], spread: float) -> Stored:
        return self._cut(self._normal, shape) + np.uint16(128 * _exponent(spread) % 2**16)

    def _cut(self, values: Stored, shape: tuple[int, ...]) -> Stored:
        start = self.random.integers(len(values) - math.prod(shape))
        return values[start : start + math.prod(shape)].reshape(shape)


def random_weights(model: nn.Module, given: dict[str, mx.array], mute: np.ndarray) -> Iterator[tuple[str, Stored]]:
    """Those `given` in full precision replace the first rows and columns. The head's rows in `mute` are zero."""
    parameters = dict(tree_flatten(model.parameters()))
    weights = [array for name, array in parameters.items() if name.endswith("weight")]
    noise = Noise(
        max((array.size for array in weights if array.dtype == mx.uint32), default=0),
        max(array.size for array in weights if array.dtype != mx.uint32),
    )
    head = "lm_head" if any("lm_head" in name for name in parameters) else "embed_tokens"
    sizes = _Gemma4Sizes(model) if getattr(model, "model_type", "").startswith("gemma4") else _Sizes()
    for path, layer in model.named_modules():
        own = {part: array for part, array in layer.items() if isinstance(array, mx.array) and part[0] != "_"}
        stored = _matrix(path, layer, sizes, noise)
        if "norm" in path.rpartition(".")[2] and "weight" in own:
            # Weights that are set by hand count on norms that treat all channels alike.
            variation = 1 if given else noise.random.uniform(0.9, 1.1, layer.weight.shape)
            stored["weight"] = _narrowed(sizes.norm(path, layer.weight.size) * variation * np.ones(layer.weight.shape))
        for part in sorted(own.keys() - stored.keys()):
            values = _small_tensor(f"{path}.{part}", own[part].shape, noise.random)
            stored[part] = _stored(part, own[part] if values is None else values)
        if (corner := given.get(f"{path}.weight")) is not None:
            stored |= _overlaid(layer, stored, corner)
        for part, array in stored.items():
            muted = path.endswith(head) and array.dtype == np.uint16
            yield f"{path}.{part}", array * ~mute[:, None] if muted else array


class _Sizes:
    """How large the weights of each matrix and norm are."""

    def spread(self, path: str, columns: int) -> float:
        if path.endswith(("embed_tokens", "embeddings", "lm_head")):
            return 1
        if ".mixer." in path and path.endswith(("out_proj", "down_proj", "fc2")):
            # Nemotron's activations have a mean. It adds the same to every token, which would favour some experts.
            return UPDATE / 2 / columns**0.5
        return (UPDATE if path.endswith(("o_proj", "out_proj", "down_proj")) else 1) / columns**0.5

    def norm(self, path: str, width: int) -> float | np.ndarray:
        if path.endswith(("model.norm", "norm_f")):
            # Where the head is the embedding, without mixed signs every token would predict itself.
            signs = np.where(np.arange(width) % 2, -1, 1)
            return signs * LOGIT_SPREAD / width**0.5 / self.spread("embed_tokens", width)
        return 2 if path.endswith("q_norm") else 1


class _Gemma4Sizes(_Sizes):
    """It scales its embeddings up, leaves attention's scores unscaled, and norms what a layer adds to the stream."""

    def __init__(self, model: nn.Module) -> None:
        self._per_layer_width = model.layers[0].hidden_size_per_layer_input

    def spread(self, path: str, columns: int) -> float:
        if path.endswith("embed_tokens_per_layer"):
            return self._per_layer_width**-0.5
        return columns**-0.5

    def norm(self, path: str, width: int) -> float | np.ndarray:
        if path.endswith("k_norm"):
            return width**-0.5
        if path.endswith("post_attention_layernorm"):
            return UPDATE / 3  # In a long context attention adds much the same to every token.
        if path.endswith(("post_feedforward_layernorm", "post_per_layer_input_norm")):
            return UPDATE
        return super().norm(path, width)


def _matrix(path: str, layer: nn.Module, sizes: _Sizes, noise: Noise) -> dict[str, Stored]:
    """Nothing, if the layer is not one."""
    if "scales" not in layer:
        # A router with a correction bias is never quantised, and mlx-lm starts it at zero.
        if "weight" in layer and (hasattr(layer, "to_quantized") or "e_score_correction_bias" in layer):
            return {"weight": noise.normal(layer.weight.shape, sizes.spread(path, layer.weight.shape[-1]))}
        return {}
    groups = layer.scales.shape
    spread = sizes.spread(path, groups[-1] * layer.group_size)
    codes = noise.codes(layer.weight.shape)
    if layer.mode == "mxfp4":
        return {"weight": codes, "scales": noise.coins(groups) + (EXPONENT_OF_ONE + _exponent(spread / MXFP4_SPREAD))}
    step = 2.0 ** _exponent(spread * 12**0.5 / 2**layer.bits)
    scale, bias = _narrowed(np.array([step, -step * (2**layer.bits - 1) / 2]))
    return {"weight": codes, "scales": np.full(groups, scale), "biases": np.full(groups, bias)}


def _small_tensor(name: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray | None:
    """For those that mlx-lm starts at a value that has no effect, which would hide a kernel that ignores them."""
    match name.split(".")[-3:]:
        case [*_, "sinks"]:
            return random.uniform(0, 4, shape)
        case [*_, "bias"]:
            return random.standard_normal(shape, np.float32) / 32
        case [*_, "e_score_correction_bias"]:
            return random.normal(0, 0.005, shape)  # The best experts' scores are about this far apart.
        case [*_, "router", "scale"]:
            return random.uniform(0.9, 1.1, shape) * shape[0] ** 0.5
        case [*_, "layer_scalar" | "per_expert_scale" | "D"]:
            return random.uniform(0.9, 1.1, shape)
        case [*_, "mixer", "A_log"]:
            return np.log(random.uniform(1, 16, shape))
        case [*_, "mixer", "dt_bias"]:
            return random.uniform(math.log(0.001), math.log(0.1), shape)  # Mamba 2's range of time steps.
        case ["mixer", "conv1d", "weight"]:
            return random.normal(0, shape[1] ** -0.5, shape)
    return None


def _overlaid(layer: nn.Module, stored: dict[str, Stored], corner: mx.array) -> dict[str, Stored]:
    corner = corner.astype(mx.bfloat16)
    parts = mx.quantize(corner, layer.group_size, layer.bits) if "scales" in stored else [corner]
    overlaid = {}
    for part, array in zip(("weight", "scales", "biases"), parts, strict=False):
        overlaid[part] = stored[part].copy()  # Other tensors are cut from the same noise.
        overlaid[part][tuple(map(slice, array.shape))] = _stored(part, array)
    return overlaid


def _stored(part: str, array: mx.array | np.ndarray) -> Stored:
    if isinstance(array, np.ndarray):
        return array.astype(np.float32) if part in FLOAT32 else _narrowed(array)
    narrows = part not in FLOAT32 and mx.issubdtype(array.dtype, mx.floating)
    return np.ascontiguousarray(to_host(array.astype(mx.bfloat16).view(mx.uint16) if narrows else array))


def _exponent(spread: float) -> int:
    """Spreads are rounded to a power of two, by which scaling is exact and only shifts exponents."""
    return round(math.log2(spread))


def _narrowed(values: np.ndarray) -> Stored:
    return (values.astype(np.float32, copy=False).view(np.uint32) >> 16).astype(np.uint16)
