"""A tiny model in the form that people run."""

import shutil

import mlx.core as mx

from tests.support.models import quantised_model


def half_precision_model(folder, kind):
    """With 4-bit weights and bfloat16 activations."""
    shutil.copytree(quantised_model(kind), folder)
    weights = mx.load(str(quantised_model(kind) / "model.safetensors"))
    narrow = {name: it.astype(mx.bfloat16) for name, it in weights.items() if it.dtype == mx.float32}
    mx.save_safetensors(str(folder / "model.safetensors"), weights | narrow, {"format": "mlx"})
    return folder
