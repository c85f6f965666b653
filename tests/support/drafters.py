"""Tiny drafters for the models of `models.py`, and a choice of drafts that no clock has a part in."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from lungfish.engine.speculation import payoff
from tests.support.models import cached

_SOURCE = Path(__file__).read_text()


@contextmanager
def always_drafting(least=0.5):
    """Every step seems to cost the same, and a drafter to be right at `least` that often."""
    choose = payoff.Payoff.choose

    def hopeful(self, odds, context):
        return choose(self, [it._replace(drafter=it.drafter and max(least, it.drafter)) for it in odds], context)

    with (
        patch.object(payoff.Payoff, "choose", hopeful),
        patch.multiple(payoff._Costs, plain=1.0, depths=payoff.DEPTHS, relative=lambda self, size: 1),
    ):
        yield


def draft_row_by_row(forward, checked, rows, samplings, positions, depth):
    """What a `Drafting` must give, from the host."""
    import mlx.core as mx

    from lungfish.engine.forward.batch import Batch, Row
    from lungfish.engine.sampling import sample_on_host

    inputs, drawn, tokens, first = checked.inputs.tolist(), checked.drawn.tolist(), [], 0
    for row, sampling, position in zip(rows, samplings, positions, strict=True):
        kept = next((n for n in range(1, row.length) if drawn[first + n - 1] != inputs[first + n]), row.length)
        ids, start = mx.array(drawn[first : first + kept]), row.state.computed
        hidden = None if checked.hidden is None else checked.hidden[first : first + kept]
        tokens.append(ids[-1].item())
        for number in range(depth):
            output = forward(Batch(ids, [Row(row.state, len(ids))], last_only=True, hidden=hidden))
            row.state.commit(len(ids))
            ids = sample_on_host(output.logits, [sampling], [position + kept - 1 + number])
            hidden = None if hidden is None else output.hidden[-1:]
            tokens.append(ids.item())
        row.state.resume(start)
        first += row.length
    return mx.array(tokens, mx.uint32)


def near_copy(model, noise=0.08):
    """The model with its matrices disturbed, so that it is often right and often wrong."""

    def build(folder):
        import mlx.core as mx

        shutil.copytree(model, folder, dirs_exist_ok=True)
        dice, weights = np.random.default_rng(1), mx.load(str(model / "model.safetensors"))
        for name, array in weights.items():
            if array.ndim > 1 and array.dtype == mx.float32:
                weights[name] = array * mx.array(1 + noise * dice.standard_normal(array.shape, np.float32))
        mx.save_safetensors(str(folder / "model.safetensors"), weights)

    return cached("near-copy", [str(model), noise, _SOURCE], build)


def with_head(model, experts="joined"):
    """The checkpoint with a random MTP head inside, as the original has it: under `mtp.`, its norms less 1.

    Its `experts` are "joined" into two stacks, or each "alone".
    """

    def build(folder):
        import mlx.core as mx

        shutil.copytree(model, folder, dirs_exist_ok=True)
        head = {}
        for name, array in _head_weights(model).items():
            mlp, _, projection = name.partition(".switch_mlp.")
            if not projection:
                head[name] = array - 1 if "norm" in name else array
            elif experts == "alone":
                head |= {f"{mlp}.experts.{number}.{projection}": expert for number, expert in enumerate(array)}
            else:
                stack = f"{mlp}.experts.{'down_proj' if 'down' in projection else 'gate_up_proj'}"
                head[stack] = mx.concatenate([head[stack], array], axis=1) if stack in head else array
        mx.save_safetensors(str(folder / "model-mtp.safetensors"), {f"mtp.{name}": it for name, it in head.items()})

    return cached("with-head", [str(model), experts, _SOURCE], build)


def head_apart(model, bits=None):
    """The same head in a folder of its own, as mlx-community ships it."""

    def build(folder):
        import mlx.core as mx

        weights, config = _head_weights(model), {"model_type": "qwen3_5_mtp", "text_config": _text_config(model)}
        if bits:
            config["quantization"] = {"group_size": 32, "bits": bits}
            for name in [name for name, array in weights.items() if array.ndim > 1]:
                parts = zip(("weight", "scales", "biases"), mx.quantize(weights[name], 32, bits), strict=True)
                weights |= {name.removesuffix("weight") + part: array for part, array in parts}
        mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
        (folder / "config.json").write_text(json.dumps(config))

    return cached("head", [str(model), bits, _SOURCE], build)


def _text_config(model):
    config = json.loads((model / "config.json").read_text())
    return {key: value for key, value in config.get("text_config", config).items() if "quantization" not in key}


def _head_weights(model):
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.models.qwen3_5 import DecoderLayer, TextModelArgs

    config, dice = _text_config(model), np.random.default_rng(2)
    layer = DecoderLayer(TextModelArgs.from_dict(config | {"full_attention_interval": 1}), 0)
    width = config["hidden_size"]
    shapes = {f"layers.0.{name}": array.shape for name, array in sorted(tree_flatten(layer.parameters()))}
    shapes |= {f"{name}.weight": (width,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["fc.weight"] = (width, 2 * width)
    weights = {}
    for name, shape in shapes.items():
        noise = dice.standard_normal(shape, np.float32)
        weights[name] = 1 + noise / 4 if len(shape) == 1 else noise / shape[-1] ** 0.5
        if name.endswith(("q_norm.weight", "o_proj.weight")):
            weights[name] *= 2  # So that its drafts depend on its KV.
        if name.endswith(("o_proj.weight", "down_proj.weight", "fc.weight")):
            weights[name][..., 0, :] = 0  # The vocabulary head's bias, as in `models.py`.
    weights["fc.weight"][0, 0] = 2
    return {name: mx.array(array).astype(getattr(mx, config["dtype"])) for name, array in weights.items()}
