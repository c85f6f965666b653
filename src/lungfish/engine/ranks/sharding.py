"""Cuts a model down to one rank's part, before any of its weights is read."""

from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.nn.layers import distributed
from mlx.utils import tree_flatten

from lungfish.engine import patches
from lungfish.messages.shard import Split
from lungfish.model_files import text_config

_HEADS = {
    "num_attention_heads": "attention heads",
    "num_key_value_heads": "key-value heads",
    "linear_num_key_heads": "linear attention heads",
}
_PLAIN = {
    distributed.AllToShardedLinear: nn.Linear,
    distributed.ShardedToAllLinear: nn.Linear,
    distributed.QuantizedAllToShardedLinear: nn.QuantizedLinear,
    distributed.QuantizedShardedToAllLinear: nn.QuantizedLinear,
}


class SplitError(Exception):
    """Its text is a clause about the model."""


def split_model(model: nn.Module, config: dict[str, Any], split: Split, group: Any) -> float:
    """Returns the share of the weights that is left."""
    whole = _weight_bytes(model)
    trunk = trunk_of(model)
    if trunk is None or not (hasattr(model, "shard") if split == "tensor" else hasattr(trunk, "pipeline")):
        raise SplitError(f"mlx-lm has no {split} split for {config['model_type']} models")
    if split == "tensor":
        _by_tensor(model, config, group)
    elif (layers := len(model.layers)) < group.size():
        raise SplitError(f"its {layers} layers are too few for {group.size()} ranks")
    else:
        trunk.pipeline(group)
    return _weight_bytes(model) / whole


def trunk_of(model: nn.Module) -> Any:
    """The model without its vocabulary head."""
    return getattr(getattr(model, "language_model", model), "model", None)


def _weight_bytes(model: nn.Module) -> int:
    return sum(array.nbytes for _, array in tree_flatten(model.parameters()))


def _by_tensor(model: nn.Module, config: dict[str, Any], group: Any) -> None:
    ranks = group.size()
    _check_heads(text_config(config), ranks)
    try:
        model.shard(group)
    except (AssertionError, ValueError) as error:
        size = (config.get("quantization") or {}).get("group_size")
        groups = f" into whole quantisation groups of {size}" if size else ""
        raise SplitError(f"the widths of its layers do not divide by {ranks}{groups}") from error
    for module in model.modules():
        for name, layer in list(module.items()):
            if type(layer) in _PLAIN:
                module[name] = _as_plain(layer)


def _check_heads(config: dict[str, Any], ranks: int) -> None:
    """mlx-lm would cut through a head without an error."""
    for key, name in _HEADS.items():
        heads = config.get(key) or ranks
        # Latent attention has no such heads, and Qwen3.5 gives several ranks the same one.
        exempt = "kv_lora_rank" in config or (config["model_type"].startswith("qwen3_5") and ranks % heads == 0)
        if heads % ranks and not (key == "num_key_value_heads" and exempt):
            raise SplitError(f"its {heads} {name} do not divide by {ranks}")


def _as_plain(layer: Any) -> nn.Module:
    """A back end tunes only the layer classes that it knows."""
    sums = isinstance(layer, distributed.ShardedToAllLinear | distributed.QuantizedShardedToAllLinear)
    patches.recast(layer, _PLAIN[type(layer)])
    return _Summed(layer) if sums else layer


class _Summed(nn.Module):  # type: ignore[misc]
    """A product over some of a layer's inputs, added to the other ranks'."""

    def __init__(self, part: Any) -> None:
        super().__init__()
        self.part = part
        self.bias = part.pop("bias", None)

    def __call__(self, x: mx.array) -> mx.array:
        total = mx.distributed.all_sum(self.part(x), group=self.part.group)
        return total if self.bias is None else total + self.bias
