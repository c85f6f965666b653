"""A rough `Footprint` from a model's config.json alone, to judge weights before they are downloaded.

It errs high, and assumes that attention scores are materialised. A runner measures the real figures.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lungfish.memory.capacity import longest_context
from lungfish.memory.ceiling import buffer_pool, interpreter_growth
from lungfish.memory.fitting import PROBE_CHUNKS, PROBE_SPAN
from lungfish.messages.entry import BLOCK
from lungfish.messages.footprint import Footprint, WindowLayers
from lungfish.model_files import is_encoder, text_config

Config = Mapping[str, Any]
_LayerType = Literal["full", "window", "recurrent", "stateless"]

_UNSTATED_LIMIT = 32768  # Purely recurrent models state none.
_CPU_RUNNER = 128 * 2**20  # Python, MLX and their libraries.
_CPU_ENCODER_IMPORTS = 32 * 2**20  # mlx-vlm and what it brings.
_ENCODER_PROBE = 512  # Tokens.
_FLOAT32 = 4
_ANY_CHUNK = 2**31
_CHECKED_ROWS = 32
_LIMIT_KEYS = ("max_position_embeddings", "max_sequence_length", "max_seq_len", "n_positions", "seq_length", "n_ctx")
_LAYER_LIST_KEYS = ("hybrid_override_pattern", "layers_block_type", "layer_types")
_LAYER_TYPES: dict[str, _LayerType] = {
    "sliding_attention": "window",
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), "recurrent"),
    **dict.fromkeys(("moe", "mlp", "E", "-"), "stateless"),
}
# Without `layer_types`, every nth layer of these attends to all tokens, and the others to a window.
_FULL_EVERY = {"gemma3": 6, "gemma3_text": 6, "gemma4": 5, "gemma4_text": 5, "gpt_oss": 2}
ABSORBING = ("deepseek_v3", "glm4_moe_lite")  # The families whose latent attention expands nothing for a short chunk.


class UnknownGeometryError(ValueError):
    """The config does not give the sizes under any name that is known here."""


@dataclass(frozen=True)
class _Sizes:
    config: Config

    def get(self, *names: str, default: int | None = None) -> int:
        """The first of `names` that holds a size."""
        for name in names:
            if isinstance(value := self.config.get(name), int) and value > 0:
                return value
        if default is None:
            raise UnknownGeometryError(f"config.json has no {names[0]}")
        return default

    @property
    def hidden(self) -> int:
        return self.get("hidden_size", "n_embd", "d_model", "model_dim")

    @property
    def heads(self) -> int:
        return self.get("num_attention_heads", "n_head", "n_heads", default=1)

    @property
    def vocabulary(self) -> int:
        return self.get("vocab_size", default=2**18)

    def layers(self) -> Counter[_LayerType]:
        """The layers that hold state of their own. One of an unknown type counts as full attention."""
        listed = next((self.config[key] for key in _LAYER_LIST_KEYS if self.config.get(key)), None)
        if isinstance(listed, str | list):
            types = [_LAYER_TYPES.get(str(name), "full") for name in listed]
        else:
            types = self._periodic()
        return Counter(types[: len(types) - self.get("num_kv_shared_layers", default=0)])

    def _periodic(self) -> list[_LayerType]:
        count = self.get("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        between: _LayerType = "recurrent" if "linear_num_value_heads" in self.config else "window"
        standard = 4 if between == "recurrent" else _FULL_EVERY.get(str(self.config.get("model_type")), 1)
        period = self.get("full_attention_interval", "sliding_window_pattern", default=standard)
        return ["full" if (number + 1) % period == 0 else between for number in range(min(count, 10_000))]

    def kv_values(self, kind: _LayerType) -> int:
        """How many numbers one layer keeps for each token."""
        if rank := self.get("kv_lora_rank", default=0):
            return rank + self.get("qk_rope_head_dim", default=0)
        heads = self.get("num_key_value_heads", "n_kv_heads", default=self.heads)
        size = self.get("head_dim", default=self.hidden // self.heads)
        if kind == "full":
            size = self.get("global_head_dim", default=size)
            if self.config.get("attention_k_eq_v"):
                heads = self.get("num_global_key_value_heads", default=heads)
        return 2 * heads * size

    def expanded_values(self) -> int:
        """What latent attention expands for each token of the context, when it does."""
        return self.heads * self._expanded_head if self.get("kv_lora_rank", default=0) else 0

    def absorbed_tokens(self) -> int:
        """The longest chunk for which it does not."""
        if self.config.get("model_type") not in ABSORBING:
            return 0
        return most_absorbed(self.get("kv_lora_rank", default=0), self._expanded_head)

    @property
    def _expanded_head(self) -> int:
        return self.get("qk_nope_head_dim", default=128) + self.get("v_head_dim", default=128)

    def recurrent_bytes(self, width: int) -> int:
        """One layer's state, which is float32, and the inputs that its convolution remembers."""
        if heads := self.get("linear_num_value_heads", default=0):
            key, values = self.get("linear_key_head_dim"), heads * self.get("linear_value_head_dim")
            channels = 2 * self.get("linear_num_key_heads") * key + values
            kernel = self.get("linear_conv_kernel_dim", default=4)
        else:
            key = self.get("ssm_state_size", "mamba_d_state", "state_size", default=128)
            heads = self.get("mamba_num_heads", "mamba_n_heads", default=0)
            values = (heads * self.get("mamba_head_dim", "mamba_d_head", default=0)) or 2 * self.hidden
            channels = values + 2 * self.get("n_groups", "mamba_n_groups", default=1) * key
            kernel = self.get("conv_kernel", "mamba_d_conv", default=4)
        return _FLOAT32 * key * values + width * channels * (kernel - 1)

    def activations(self) -> int:
        """How many numbers one layer works on for each token."""
        experts = self.get("num_experts_per_tok", "top_k_experts", default=0)
        dense = self.get("intermediate_size", default=4 * self.hidden)
        routed = experts * (3 * self.get("moe_intermediate_size", default=dense) + 3 * self.hidden)
        return 12 * self.hidden + 4 * dense + routed


def most_absorbed(latent: int, head: int) -> int:
    """The longest chunk for which latent attention is cheaper absorbed. `head` is the size of a key and value together.

    For each head and token of a long context, expanding takes `latent * head` multiplications, and then `head` for each
    query. Absorbed, each query takes `2 * latent`.
    """
    return latent * head // (2 * latent - head) if 2 * latent > head else _ANY_CHUNK


def context_limit(config: Config) -> int:
    """The longest sequence that the model was made for."""
    sizes = _Sizes(text_config(config))
    stated = sizes.get(*_LIMIT_KEYS, default=_UNSTATED_LIMIT)
    # People turn YaRN on by adding it to config.json, and leave the stated length as it was.
    match sizes.config.get("rope_scaling") or sizes.config.get("rope_parameters"):
        case {"factor": int() | float() as factor, "original_max_position_embeddings": int(original), **rope}:
            if "yarn" in (rope.get("rope_type"), rope.get("type")):
                return max(stated, int(factor * original))
    return stated


def rough_footprint(config: Config, weights: int, kv_bits: int = 16, device: str = "metal") -> Footprint:
    """`weights` is their size on disk. Raises UnknownGeometryError."""
    sizes = _Sizes(text_config(config))
    layers = sizes.layers()
    # The CPU computes in float32 whatever the weights are.
    wide = device == "cpu" or "float32" in (sizes.config.get("dtype"), sizes.config.get("torch_dtype"))
    width = _FLOAT32 if wide else 2
    # Attention with sinks or latents cannot read quantised KV. A group of 64 values has a scale and a bias.
    quantised = kv_bits < 16 and not sizes.expanded_values() and sizes.config.get("model_type") != "gpt_oss"
    layer_kv = int(sizes.kv_values("full") * (kv_bits / 8 + 2 * width / 64 if quantised else width))
    windows = []
    if layers["window"]:
        size = sizes.get("sliding_window", default=context_limit(config))
        windows.append(WindowLayers(size=size, per_token=layers["window"] * sizes.kv_values("window") * width))
    recurrent = sizes.recurrent_bytes(width) if layers["recurrent"] else 0
    return Footprint(
        weights=weights + _runner(device),
        kv_per_token=layers["full"] * layer_kv,
        windows=tuple(windows),
        snapshot=layers["recurrent"] * recurrent,
        scratch=8 * recurrent + sum(window.size * window.per_token for window in windows),
        scratch_per_token=sizes.activations() * width,
        most_absorbed=sizes.absorbed_tokens(),
        expanded_per_context=sizes.expanded_values() * width,
        scores_per_pair=2 * sizes.heads * width,
        move_per_token=layer_kv,
        decode_per_sequence=40 * sizes.vocabulary + layers["recurrent"] * recurrent,
        layer_per_context=sizes.kv_values("full") * width if quantised else 0,
    )


def with_drafter(footprint: Footprint, config: Config, weights: int, device: str) -> Footprint:
    """Adds a drafter's weights and state. Its steps take turns with the model's, so they share their scratch."""
    grown: dict[str, object] = {"weights": footprint.weights + weights}
    with suppress(UnknownGeometryError):
        own = rough_footprint(config, weights, device=device)
        grown |= {
            name: getattr(footprint, name) + getattr(own, name) for name in ("kv_per_token", "windows", "snapshot")
        }
    return footprint.model_copy(update=grown)


def logits_at_start(vocabulary: int) -> int:
    """What the start-up check holds of logits at once."""
    return _CHECKED_ROWS * _FLOAT32 * vocabulary


class StartNeeds(NamedTuple):
    """What a runner holds while it loads, tunes, checks and measures a model."""

    least: int
    most: int  # With room for longer probes, which give a better fit.


def start_needs(config: Config, weights: int, kv_bits: int, device: str) -> StartNeeds:
    widened = weights // 4 if device == "cpu" else 0  # Scales that no kernel reads become float32.
    loaded = weights + widened + _runner(device) + logits_at_start(_Sizes(text_config(config)).vocabulary)
    try:
        footprint = rough_footprint(config, weights, kv_bits, device)
    except UnknownGeometryError:
        return StartNeeds(loaded + weights // 2, loaded + 2 * weights)
    if is_encoder(config):
        loaded += _CPU_ENCODER_IMPORTS if device == "cpu" else 0
        least = loaded + footprint.prefill(*[min(_ENCODER_PROBE, context_limit(config))] * 2)
        return StartNeeds(least, least + weights)  # Without the kernels, a CPU widens them all.
    near = max((window.size for window in footprint.windows), default=0) + BLOCK

    def probe(chunk: int, context: int) -> int:
        context = min(context, context_limit(config))
        return footprint.state(context) + footprint.snapshot_at(context) + footprint.prefill(chunk, context)

    kind = "cpu" if device == "cpu" else "gpu"
    chunk, longest = PROBE_CHUNKS[kind][1], max(PROBE_CHUNKS[kind])
    least = loaded + probe(chunk, near + 2 * BLOCK)
    return StartNeeds(least, least + max(probe(chunk, near + PROBE_SPAN[kind]), probe(longest, near + longest)))


def _runner(device: str) -> int:
    return (_CPU_RUNNER if device == "cpu" else 0) + interpreter_growth(device)


def context_within(config: Config, footprint: Footprint, ceiling: int, device: str = "metal") -> int:
    """The context that `ceiling` leaves, up to the model's limit. 0 when nothing fits."""
    return longest_context(footprint, ceiling - buffer_pool(device, ceiling), context_limit(config), checkpoints=True)
