"""What a model's files say of it, for clients that list models."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from lungfish.errors import StartupError
from lungfish.message import Json
from lungfish.model_files import WEIGHT_FILES, last_writes, once_per_version, text_config
from lungfish.models.weights import read_metadata
from lungfish.settings import ModelSpec


@dataclass(frozen=True)
class Facts:
    config: Json  # With the language model's settings at the top.
    family: str
    size: int  # Of its weights, in bytes.
    modified: float
    parameters: int
    precision: str  # Such as "Q4", "MXFP4" or "BF16".


def facts_of(spec: ModelSpec) -> Facts:
    """Never raises, so that one damaged model hides no other. What is wrong is said when it is loaded."""
    with suppress(StartupError, OSError, SafetensorError, ArithmeticError, LookupError, TypeError, ValueError):
        metadata = read_metadata(spec.path)
        config = metadata.config
        tensors = {name: it for file in spec.path.glob(WEIGHT_FILES) for name, it in _tensors(file).items()}
        quantisation = dict(config.get("quantization") or {})
        return Facts(
            config=text_config(config),
            family=str(config.get("model_type")),
            size=metadata.size,
            modified=max((time for _, time in last_writes(spec).values()), default=0) / 1e9,
            parameters=sum(_parameters(name, *tensor, quantisation) for name, tensor in tensors.items()),
            precision=_precision(tensors, quantisation),
        )
    return Facts({}, "unknown", 0, 0, 0, "unknown")


@once_per_version
def _tensors(path: Path) -> dict[str, tuple[str, int]]:
    """The type and the number of elements of each, from the file's header."""
    with safe_open(path, "numpy") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (it is no mapping)
        return {name: (it.get_dtype(), math.prod(it.get_shape())) for name, it in slices.items()}


def _parameters(name: str, kind: str, elements: int, quantisation: Json) -> int:
    layer, _, part = name.rpartition(".")
    if not quantisation:
        return elements
    if kind == "U32":  # Packed, with the model's number of bits unless the layer has its own.
        own = quantisation.get(layer)
        return elements * 32 // int((quantisation | own if isinstance(own, dict) else quantisation)["bits"])
    return 0 if part in ("scales", "biases") else elements


def _precision(tensors: dict[str, tuple[str, int]], quantisation: Json) -> str:
    if not quantisation:
        return max(tensors.values(), key=lambda tensor: tensor[1], default=("unknown", 0))[0]
    mode = quantisation.get("mode", "affine")
    return f"Q{quantisation.get('bits')}" if mode == "affine" else str(mode).upper()
