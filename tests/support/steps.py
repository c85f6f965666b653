"""Steps on any `Forward`, and the models that a back end's own ops are compared on."""

import importlib
import re
from copy import deepcopy
from dataclasses import replace

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_map_with_path
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

from lungfish.engine.forward.batch import Batch

CLASSES = 8


def step(forward, *rows):
    """Each row is a state and its next tokens. Gives each row's logits."""
    batch = Batch.of(rows)
    output = forward(batch)
    mx.eval(output.logits, output.state)
    for row in batch.rows:
        row.state.commit(row.length)
    return [output.logits[span] for _, span in batch.spans()]


def drafted_step(forward, kept, *rows):
    """The same, for a step of which each row keeps only its first few tokens."""
    batch = replace(Batch.of(rows), drafted=True)
    output = forward(batch)
    mx.eval(output.logits, output.state)
    output.replay(kept)
    for row, tokens in zip(batch.rows, kept, strict=True):
        row.state.commit(tokens)
    return [output.logits[span] for _, span in batch.spans()]


def plain_logits(model, tokens):
    caches = make_prompt_cache(model)
    pieces = [model(mx.array([tokens[at : at + 512]]), cache=caches)[0] for at in range(0, len(tokens), 512)]
    return mx.concatenate(pieces)


def random_model(family, config, form=None):
    """In bfloat16. `form` gives a layer's quantisation from its path, as `nn.quantize` takes it.

    Its routers read only a token's class, from channels that no layer writes to, so rounding changes no one's experts.
    """
    random = np.random.default_rng(0)
    module = importlib.import_module(f"mlx_lm.models.{family}")
    model = module.Model(module.ModelArgs.from_dict(deepcopy(config) | {"model_type": family}))

    def draw(path, array):
        spread = random.standard_normal(array.shape, np.float32)
        if chosen := config.get("num_experts_per_tok", config.get("top_k_experts")):
            _route_by_class(path, spread, chosen, random)
        spread = mx.array(spread)
        if path.endswith("correction_bias"):
            return 2.0 * (mx.arange(array.size) == 1)  # Every token takes this expert, whatever its score.
        if "embed_tokens" in path and family.startswith("gemma"):  # It scales them up again.
            return (spread / array.shape[-1] ** 0.5 / 3 ** bool(chosen)).astype(mx.bfloat16)
        if path.endswith("A_log"):
            return spread / 2 - 2  # Slow decay, so that recurrent state remembers.
        if path.endswith(("q_norm.weight", "k_norm.weight")) and family.startswith("gemma"):  # It has no other scale.
            return ((1 + spread / 4) / array.size**0.25).astype(mx.bfloat16)
        if array.ndim == 1:
            return (1 + spread / 4).astype(mx.bfloat16)
        return (spread / array.shape[-2 if "conv1d" in path else -1] ** 0.5).astype(mx.bfloat16)

    model.update(tree_map_with_path(draw, model.parameters()))
    model.eval()
    if form:
        nn.quantize(model, class_predicate=lambda path, layer: hasattr(layer, "to_quantized") and form(path))
    mx.eval(model.parameters())
    return model


def _route_by_class(path, spread, chosen, random):
    if path.endswith(("embed_tokens.weight", "embeddings.weight")):
        spread *= 3
        spread[:, :CLASSES] = 24 * np.eye(CLASSES)[np.arange(len(spread)) % CLASSES]
    elif re.search(r"(o_proj|out_proj|down_proj|fc2|layer_projection)\.weight$", path):
        spread[..., :CLASSES, :] = 0
    elif path.endswith(("o_proj.bias", "down_proj.bias")):
        spread[..., :CLASSES] = -4 if spread.ndim == 1 else 0  # A vector becomes 1 + spread / 4.
    elif path.endswith("router.bias"):
        spread[:] = -4
    elif path.endswith(("mlp.gate.weight", "mixer.gate.weight", "router.weight", "router.proj.weight")):
        scores = random.uniform(-2, 0, (CLASSES, len(spread)))
        scores[:, :chosen] += 3
        spread[:] = 0
        spread[:, :CLASSES] = random.permuted(scores, axis=1).T


def with_adapter(model, layers=1, keys=None):
    """In its last layers, as mlx_lm.lora adds one: by default to all their projections."""
    linear_to_lora_layers(model, layers, {"rank": 8, "scale": 2.0, "dropout": 0.0} | ({"keys": keys} if keys else {}))
    random = np.random.default_rng(1)

    def draw(path, array):
        if "lora_" not in path:
            return array
        spread = random.standard_normal(array.shape, np.float32) / 8
        if path.endswith("lora_b") and re.search(r"(o|out|down)_proj", path):
            (spread if array.ndim == 3 else spread.T)[..., :CLASSES, :] = 0
        return mx.array(spread / (20 if re.search(r"mlp\.gate\.|router", path) else 1))

    model.update(tree_map_with_path(draw, model.parameters()))
    return model.eval()


def mixed_form(path):
    """Layers that share an input differ, as in checkpoints whose bits were chosen tensor by tensor."""
    bits = {"gate": 8, "shared_expert_gate": 8, "v_proj": 6, "down_proj": 5, "up_proj": 8, "in_proj_z": 3, "k_proj": 2}
    name = path.rpartition(".")[2]
    if name in ("in_proj_a", "o_proj") or path.endswith("shared_expert.gate_proj"):
        return False
    return {"bits": bits.get(name, 4), "group_size": 32 if name in ("up_proj", "q_proj") else 64}
