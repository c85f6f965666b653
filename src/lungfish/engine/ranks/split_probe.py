"""Tells how a model could be split over ranks, from its config alone. It is a program, so that its callers need no MLX.

It reads `{"config": {...}, "ranks": [2, 3], "adapted": false}`, and prints a `Workable` or an `Unworkable` for each
split and number.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, get_args

import mlx.core as mx
from mlx import nn

from lungfish.engine import patches
from lungfish.engine.ranks.sharding import SplitError, split_model
from lungfish.engine.state import Layout
from lungfish.messages.shard import Split, Unworkable, Verdict, Workable


@dataclass(frozen=True)
class _FakeGroup:
    """Stands in for an `mx.distributed` group, which MLX needs to be hashable."""

    index: int
    ranks: int

    def rank(self) -> int:
        return self.index

    def size(self) -> int:
        return self.ranks


def judge(config: dict[str, Any], split: Split, ranks: int, adapted: bool = False) -> Verdict:
    if adapted and split == "tensor":
        return Unworkable(split=split, ranks=ranks, reason="its adapter must first be merged in, with mlx_lm.fuse")
    try:
        weights, state = map(max, zip(*_shares(config, split, ranks), strict=True))
    except SplitError as error:
        return Unworkable(split=split, ranks=ranks, reason=str(error))
    except (AssertionError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        return Unworkable(split=split, ranks=ranks, reason=f"mlx-lm cannot run it that way ({error})")
    return Workable(split=split, ranks=ranks, weights=weights, state=state)


def _shares(config: dict[str, Any], split: Split, ranks: int) -> Iterator[tuple[float, float]]:
    """Each rank's share of the weights and of a sequence's state. A tensor split gives all ranks the same."""
    if "model_file" in config:
        raise SplitError("it brings Python code of its own")
    whole = _state_sizes(_lazy_model(config))
    for rank in range(ranks if split == "pipeline" else 1):
        model = _lazy_model(config)
        weights = split_model(model, config, split, _FakeGroup(rank, ranks))
        with patches.offline(ranks):
            part = _state_sizes(model)
        yield weights, max(some / total for some, total in zip(part, whole, strict=True) if total)


def _lazy_model(config: dict[str, Any]) -> nn.Module:
    """Its weights have shapes and types, and are never evaluated."""
    model_class, arguments_class = patches.model_classes(config)
    model = model_class(arguments_class.from_dict(deepcopy(config)))
    model.eval()
    model.set_dtype(mx.bfloat16)
    if rules := config.get("quantization"):
        size = rules["group_size"]

        def rule_for(path: str, layer: nn.Module) -> Any:
            return rules.get(path, hasattr(layer, "to_quantized") and layer.weight.shape[-1] % size == 0)

        nn.quantize(model, size, rules["bits"], mode=rules.get("mode", "affine"), class_predicate=rule_for)
    return model


def _state_sizes(model: nn.Module) -> tuple[int, int]:
    layout = Layout(model)
    rest = (layer.size() for layer in layout.new_state().layers if layer.needs_snapshots)
    return layout.kv_per_token, sum(size.fixed + size.per_token for size in rest)


def main() -> None:
    question = json.load(sys.stdin)
    config = patches.decoded_config(question["config"])
    with redirect_stdout(sys.stderr):
        try:
            if "model_file" not in config:
                patches.model_classes(config)
        except (AttributeError, KeyError, TypeError, ValueError):
            sys.exit(f"mlx-lm does not know the model_type {json.dumps(config.get('model_type'))} in its config.json")
        verdicts = [
            judge(config, split, ranks, question["adapted"]) for ranks in question["ranks"] for split in get_args(Split)
        ]
    for verdict in verdicts:
        print(verdict.model_dump_json())


if __name__ == "__main__":
    main()
