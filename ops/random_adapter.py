"""Writes a random LoRA adapter, as `mlx_lm.lora` would with its default layers, keys, rank and scale."""

import json
from pathlib import Path

import numpy as np
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.lora import CONFIG_DEFAULTS
from mlx_lm.tuner.utils import linear_to_lora_layers
from safetensors.numpy import save_file

EFFECT = 0.1  # What it adds to a matrix's output, for inputs of size 1.


def write_adapter(folder: Path, model: nn.Module) -> None:
    """Leaves `model` with LoRA layers."""
    lora = CONFIG_DEFAULTS["lora_parameters"]
    layers = min(CONFIG_DEFAULTS["num_layers"], len(model.layers))
    linear_to_lora_layers(model, layers, lora)
    random = np.random.default_rng(0)
    weights = {}
    for name, array in tree_flatten(model.parameters()):
        if name.endswith("lora_a"):
            spread = (array.shape[0] if array.ndim == 2 else array.shape[-1]) ** -0.5  # Experts' are transposed.
        elif name.endswith("lora_b"):
            spread = EFFECT / lora["scale"] / lora["rank"] ** 0.5
        else:
            continue
        weights[name] = (random.random(array.shape, np.float32) - 0.5) * (12**0.5 * spread)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapters.safetensors")
    config = {"fine_tune_type": "lora", "num_layers": layers, "lora_parameters": lora}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
