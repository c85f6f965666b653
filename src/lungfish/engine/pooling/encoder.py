"""BERT-family models, as mlx-vlm defines them. A batch is padded to its longest input."""

import os
import tracemalloc
from collections.abc import Sequence
from math import ceil
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from lungfish.engine import startup_cache
from lungfish.engine.arrays import to_host
from lungfish.engine.backends import Backend
from lungfish.engine.measure import Gauge
from lungfish.engine.pooling.network import Input, Network, Piece, Shape
from lungfish.engine.pooling.reduction import Reduction
from lungfish.memory.ceiling import interpreter_growth
from lungfish.message import Json
from lungfish.messages.footprint import Footprint, InputCosts
from lungfish.model_files import stamp
from lungfish.models.recipe import Recipe
from lungfish.models.servable import ENCODERS
from lungfish.settings import ModelSpec

_SHORT, _LONG = 32, 512  # The lengths of the two probes. A chunk's room is for inputs of up to the second.
_SAFETY = 1.25
_FREE_PADDING = 32  # Tokens that cost about as much as one more batch would.
_PADDING_SHARE = 8  # Beyond those, one token in this many.


def open_encoder(spec: ModelSpec, recipe: Recipe) -> nn.Module:
    """Reads no weights yet."""
    from mlx_vlm.encoder_loader import load_encoder_model

    modern = recipe.config["model_type"] == "modernbert"
    model = load_encoder_model(
        spec.path,
        model_remapping=ENCODERS,
        model_class_name="Model" if spec.task == "embedding" else "SequenceClassificationModel",
        config_overrides={"num_labels": 1} | (_modern_settings(recipe.config) if modern else {}),
        lazy=True,
    )
    if modern:
        for module in model.modules():
            if "act" in module:
                module.act = nn.GELU()  # mlx-vlm approximates it.
    return model


def _modern_settings(config: Json) -> Json:
    """transformers 5 saves these in forms that mlx-vlm passes over, taking its defaults."""
    if (activation := config.get("hidden_activation", "gelu")) != "gelu":
        raise ValueError(f"its activation is {activation}, not gelu")
    settings = {}
    for scope, kind in (("global", "full_attention"), ("local", "sliding_attention")):
        if rope := (config.get("rope_parameters") or {}).get(kind):
            if rope.get("rope_type", "default") != "default":
                raise ValueError(f"its positions are scaled by {rope['rope_type']}")
            settings[f"{scope}_rope_theta"] = rope["rope_theta"]
    if layers := config.get("layer_types"):
        full = [number for number, kind in enumerate(layers) if kind == "full_attention"]
        settings["global_attn_every_n_layers"] = every = [*full, len(layers), len(layers)][1]
        if full != list(range(0, len(layers), every)):
            raise ValueError("its full-attention layers are not evenly spaced")
    return settings


class EncoderNetwork(Network):
    steps = "batched"
    divisible = False

    def __init__(self, spec: ModelSpec, recipe: Recipe, model: nn.Module, backend: Backend, gauge: Gauge) -> None:
        mx.eval(model.parameters())
        backend.tune_encoder(model)
        self.model, self._backend, self._recipe = model, backend, recipe
        self.setup = f"{spec.task}-{spec.stamp or stamp(spec)}"
        self.vocabulary = recipe.config["vocab_size"]
        self._scores = spec.task == "reranking"
        self._padding = recipe.config.get("pad_token_id") or 0
        self._per_token, self._per_pair, idle = self._measure(gauge)
        gauge.plan_for(idle)
        self.footprint = Footprint(
            weights=idle,
            pool=gauge.pool,
            kv_per_token=0,
            scratch_per_token=self.peak(Shape(1, 1, long := min(_LONG, recipe.length))) // long,
            inputs=InputCosts(width=recipe.width, per_token=self._per_token, per_pair=self._per_pair),
        )

    def peak(self, shape: Shape) -> int:
        return ceil(shape.rows * shape.longest * (self._per_token + shape.longest * self._per_pair))

    def wasteful(self, shape: Shape) -> bool:
        return shape.rows * shape.longest - shape.tokens > _FREE_PADDING + shape.tokens // _PADDING_SHARE

    def run(self, pieces: Sequence[Piece]) -> None:
        lengths = np.array([piece.length for piece in pieces])[:, None]
        places = np.arange(lengths.max())
        present = places < lengths
        ids = np.full(present.shape, self._padding, np.int32)
        ids[present] = np.concatenate([piece.input.tokens for piece in pieces])
        seconds = np.array([piece.input.second_segment or piece.length for piece in pieces])[:, None]
        mask, segments = (mx.array(it.astype(np.int32)) for it in (present, present & (places >= seconds)))
        with self._backend.encoding():
            output = self.model(mx.array(ids), attention_mask=mask, token_type_ids=segments)
            rows = to_host((output.logits[:, None] if self._scores else output.last_hidden_state).astype(mx.float32))
        for piece, own in zip(pieces, rows, strict=True):
            piece.input.advance(piece.length, own[: piece.length])

    def _measure(self, gauge: Gauge) -> tuple[int, float, int]:
        """A batch's bytes for each token and each pair of tokens, and the idle runner's. They are remembered."""
        file = gauge.settings.home / "footprints" / f"{self.setup}.json"
        conditions = f"{self._backend.conditions()}; {os.environ.get('MLX_DISABLE_COMPILE')}"
        gauge.release()
        cold = gauge.resident()
        record: dict[str, Any] | None = startup_cache.load(file, conditions)
        if not record:
            long = min(_LONG, self._recipe.length)
            short = min(_SHORT, long // 2)
            # The same tokens in many rows and in one, so that they differ only in what attention holds.
            many, one = (self._probe(gauge, long // length, length) for length in (short, long))
            gauge.release()
            per_pair = max(0.0, one - many) / (long - short)
            record = {"per_token": many, "per_pair": per_pair, "added": max(0, gauge.resident() - cold)}
            startup_cache.store(file, conditions, record)
        idle = cold + record["added"] + gauge.pool + interpreter_growth(gauge.device)
        return ceil(_SAFETY * record["per_token"]), _SAFETY * record["per_pair"], idle

    def _probe(self, gauge: Gauge, rows: int, length: int) -> float:
        """The bytes for each token. The last row is padded, as in most batches."""
        tokens = np.arange(length, dtype=np.uint32) % self.vocabulary
        sizes = [length] * (rows - 1) + [length - (rows > 1)]
        pieces = [Piece(Input(tokens[:size], 0, Reduction(self._recipe)), size) for size in sizes]
        with gauge.measure(self.model, [], estimate=max(1, gauge.room())) as cost:
            tracemalloc.start()  # NumPy reports here, and the CPU's ops may take their scratch from it.
            self.run(pieces)
            outside_mlx = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return (cost.peak + outside_mlx) / (rows * length)
