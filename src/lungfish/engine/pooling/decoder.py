"""Decoder models such as Qwen3-Embedding and Qwen3-Reranker, on the forward pass that serves them for chat."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm import utils

from lungfish.chat.vocabulary import load_tokenizer
from lungfish.engine import patches
from lungfish.engine.arrays import float_rows, to_host
from lungfish.engine.backends import Backend
from lungfish.engine.forward.batch import Batch
from lungfish.engine.forward.plain import PlainForward
from lungfish.engine.loading import examine
from lungfish.engine.measure import Gauge
from lungfish.engine.pooling.network import Network, Piece, Shape
from lungfish.engine.pooling.reduction import Floats
from lungfish.errors import StartupError
from lungfish.memory.chunks import MIN_CHUNK
from lungfish.messages.entry import BLOCK
from lungfish.messages.footprint import Footprint, InputCosts
from lungfish.models.recipe import Recipe
from lungfish.settings import ModelSpec

_HIDDEN_COPIES = 3  # After the final norm, joined, and in float32.
_KV_ROOM = 2  # Tokens of KV in a chunk's room for each of its own, since an input's KV is in whole blocks.


def open_decoder(spec: ModelSpec) -> nn.Module:
    """Reads no weights yet. An embedding model is often saved without its head, and so without `model.` in names."""
    embeds = spec.task == "embedding"

    def classes(config: dict[str, Any]) -> tuple[Any, Any]:
        model_class, arguments_class = patches.model_classes(config)

        def build(arguments: Any) -> nn.Module:
            model = model_class(arguments)
            sanitize = model.sanitize
            model.sanitize = lambda weights: sanitize(_renamed(weights, keep_head=not embeds))
            return model

        return build, arguments_class

    changes = {"tie_word_embeddings": True} if embeds else {}
    return utils.load_model(spec.path, lazy=True, model_config=changes, get_model_classes=classes)[0]


def _renamed(weights: dict[str, mx.array], keep_head: bool) -> dict[str, mx.array]:
    head = {name: array for name, array in weights.items() if name.startswith("lm_head.")}
    body = {f"model.{name.removeprefix('model.')}": array for name, array in weights.items() if name not in head}
    return body | head if keep_head else body


class DecoderNetwork(Network):
    divisible = True

    def __init__(
        self, spec: ModelSpec, recipe: Recipe, model: nn.Module, backend: Backend, gauge: Gauge, room: int
    ) -> None:
        """Tuning may add `room` bytes."""
        self._direction = _direction(model, spec, recipe) if spec.task == "reranking" else None
        backend.tune(model, room)
        loaded = examine(spec, model, recipe.config, backend, gauge, setups=())
        self.model, self.setup, self.vocabulary = model, f"{spec.task}-{loaded.setup}", loaded.vocabulary
        self._layout, self._costs = loaded.layout, loaded.footprint
        # mlx-lm's model gives out no hidden states, so off the fast path its body is run, whose output they are.
        self._fast = loaded.forward.steps == "fast"
        self._forward = loaded.forward if self._fast else PlainForward(model.model)
        self.steps = self._forward.steps
        self._hidden_bytes: int = _HIDDEN_COPIES * recipe.config["hidden_size"] * mx.float32.size
        self.footprint = self._footprint(recipe.width)

    def _footprint(self, width: int) -> Footprint:
        """An input alone always has room for the smallest chunk, and a larger one has to fit the chunk's room."""
        costs = self._costs
        per_token = costs.kv_per_token + costs.host_per_token + costs.scratch_per_context
        alone = InputCosts(
            width=width,
            fixed=self.peak(Shape(1, MIN_CHUNK, BLOCK)),
            per_token=per_token + ceil(MIN_CHUNK * costs.scores_per_pair),
        )
        scratch = (costs.prefill(BLOCK, BLOCK) - costs.scratch) // BLOCK + self._hidden_bytes
        return Footprint(
            weights=costs.weights,
            pool=costs.pool,
            kv_per_token=0,
            scratch_per_token=scratch + _KV_ROOM * costs.kv_per_token,
            inputs=alone,
        )

    def peak(self, shape: Shape) -> int:
        state = shape.rows * self._costs.state(shape.longest)
        return state + self._costs.prefill(shape.tokens, shape.longest, shape.rows) + shape.tokens * self._hidden_bytes

    def run(self, pieces: Sequence[Piece]) -> None:
        tokens = []
        for text, length in pieces:
            state = text.state or self._layout.new_state()
            state.reserve(len(text.tokens))
            tokens.append((state, text.tokens[text.computed : text.computed + length].tolist()))
        batch = Batch.of(tokens, wants_logits=not self._fast)
        output = self._forward(batch)
        hidden = output.hidden if self._fast else output.logits
        assert hidden is not None
        mx.eval(hidden, output.state)
        states = to_host(hidden.astype(mx.float32))
        for (text, length), (row, span) in zip(pieces, batch.spans(), strict=True):
            row.state.commit(length)
            own = states[span] if self._direction is None else states[span][-1:] @ self._direction
            text.advance(length, own, row.state)


def _direction(model: nn.Module, spec: ModelSpec, recipe: Recipe) -> Floats:
    """What takes a hidden state to the log-odds of a yes: two rows of the head, so the rest is never computed."""
    head = model.lm_head if "lm_head" in model else model.model.embed_tokens
    answers = recipe.answers or tuple(map(load_tokenizer(spec).token_to_id, ("yes", "no")))
    if not all(isinstance(token, int) and 0 <= token < len(head.weight) for token in answers):
        raise StartupError(f"{spec.name} has no tokens for yes and no, so it cannot rerank. Choose another model.")
    rows = float_rows(head, mx.array(answers))
    return to_host(rows[0] - rows[1:].sum(axis=0))[:, None].copy()
