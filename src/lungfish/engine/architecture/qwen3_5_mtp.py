"""The MTP head of Qwen3.5 and later, which mlx-lm lacks: a model in its style, and the reader of that model.

From a token and the model's hidden state of the token before, it predicts the next. It has the model's embedding and
vocabulary head, and a layer of full attention of its own.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models import qwen3_5 as family
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import KVCache

from lungfish.engine.architecture import llama, qwen3_5
from lungfish.engine.architecture.layers import Decoder, Fusion
from lungfish.engine.architecture.weights import Linear, Norm
from lungfish.model_files import text_config

FAMILIES = (__name__,)

_IN_CHECKPOINT = re.compile(r"(?:language_model\.)?mtp\.(.+)")
_ONE_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(.+)")
_LEAST_GAIN = 0.25  # A norm's mean weight is below this only while its 1 has yet to be added.


@dataclass(frozen=True)
class HeadArguments:
    """Not a module, so that the model's weights are not taken for the head's."""

    target: nn.Module  # The model's language model.
    converted: bool  # Whether MLX wrote the files, and so has perhaps added 1 to the norms' weights.
    config: dict[str, Any] | None = None

    def from_dict(self, config: dict[str, Any]) -> "HeadArguments":
        return HeadArguments(self.target, self.converted, text_config(config))


class MtpHead(nn.Module):  # type: ignore[misc]
    def __init__(self, arguments: HeadArguments) -> None:
        super().__init__()
        self.arguments = arguments
        sizes = family.TextModelArgs.from_dict((arguments.config or {}) | {"full_attention_interval": 1})
        self.fc = nn.Linear(2 * sizes.hidden_size, sizes.hidden_size, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            nn.RMSNorm(sizes.hidden_size, sizes.rms_norm_eps) for _ in range(3)
        )
        self.layers = [family.DecoderLayer(sizes, 0)]

    @property
    def model(self) -> "MtpHead":
        """Where mlx-lm's models have their final norm."""
        return self

    def fused(self, ids: mx.array, hidden: mx.array) -> mx.array:
        """The embeddings to call it with."""
        embedded = self.arguments.target.model.embed_tokens(ids)
        halves = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)]
        stream: mx.array = self.fc(mx.concatenate(halves, axis=-1))
        return stream

    def __call__(self, ids: mx.array, cache: list[Any], input_embeddings: mx.array | None = None) -> Any:
        """Ids alone stand for their embeddings, which is enough to check and measure it."""
        target = self.arguments.target
        stream = target.model.embed_tokens(ids) if input_embeddings is None else input_embeddings
        hidden = self.norm(self.layers[0](stream, mask=create_attention_mask(stream, cache[0]), cache=cache[0]))
        return target.lm_head(hidden) if "lm_head" in target else target.model.embed_tokens.as_linear(hidden)

    def make_cache(self) -> list[Any]:
        return [KVCache()]

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """Takes a head that is shipped apart, or a whole checkpoint with one inside."""
        inside = {found[1]: array for name, array in weights.items() if (found := _IN_CHECKPOINT.fullmatch(name))}
        if not inside:
            return _with_stacked_experts(weights)
        original = "mtp.fc.weight" in weights and not self.arguments.converted
        if original or inside["pre_fc_norm_embedding.weight"].mean() < _LEAST_GAIN:
            inside = {name: array + 1 if "norm" in name else array for name, array in inside.items()}
        return _with_stacked_experts(inside)


def _with_stacked_experts(weights: dict[str, mx.array]) -> dict[str, mx.array]:
    """Originals have a tensor for each expert, or stacks in which gates and ups are joined."""
    stacked: dict[str, mx.array] = {}
    experts: dict[str, dict[int, mx.array]] = defaultdict(dict)
    for name, array in weights.items():
        mlp, _, projection = name.partition(".experts.")
        if found := _ONE_EXPERT.fullmatch(name):
            experts[f"{mlp}.switch_mlp.{found[3]}"][int(found[2])] = array
        elif projection:
            parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
            for part, half in zip(parts, mx.split(array, len(parts), axis=-2), strict=True):
                stacked[f"{mlp}.switch_mlp.{part}.weight"] = half
        else:
            stacked[name] = array
    return stacked | {name: mx.stack([each[number] for number in sorted(each)]) for name, each in experts.items()}


def read(head: MtpHead) -> Decoder:
    fusion = Fusion(Norm.of(head.pre_fc_norm_embedding), Norm.of(head.pre_fc_norm_hidden), Linear.of(head.fc))
    decoder = llama.decoder(head.arguments.target, [qwen3_5.layer(head.layers[0])], fusion=fusion)
    return replace(decoder, norm=Norm.of(head.norm))
