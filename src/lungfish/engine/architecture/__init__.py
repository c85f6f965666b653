"""Describes a model once, as a list of layers that any back end can compute with its own ops.

A family's reader turns mlx-lm's loaded model into that list. It shares the weights, and computes nothing.
"""

from collections.abc import Callable

from mlx import nn

from lungfish.engine.architecture import llama, qwen3_5, qwen3_moe
from lungfish.engine.architecture.layers import Decoder
from lungfish.engine.errors import UnsupportedError

# By the module of mlx-lm that defines the model. Mistral and SmolLM2 are llama.
READERS: dict[str, Callable[[nn.Module], Decoder]] = {
    "llama": llama.read,
    "qwen2": llama.read,
    "qwen3": llama.read,
    "qwen3_moe": qwen3_moe.read,
    "qwen3_5": qwen3_5.read,
    "qwen3_5_moe": qwen3_5.read,
}


def describe(model: nn.Module) -> Decoder:
    """Raises UnsupportedError, with the reason."""
    family = type(model).__module__.removeprefix("mlx_lm.models.")
    if family not in READERS:
        raise UnsupportedError(f"the {family} architecture has no reader")
    return READERS[family](model)
