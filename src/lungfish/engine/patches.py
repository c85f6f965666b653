"""All that reaches into mlx-lm or MLX past their public interfaces, each with its reason.

When either is upgraded, this is the file to check. No patch depends on another, or on their order.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.nn.layers import activations
from mlx_lm import utils
from mlx_lm.models import base, gated_delta, llama

from lungfish.memory.geometry import ABSORBING, most_absorbed

Attend = Callable[..., mx.array]
DeltaRule = Callable[..., tuple[mx.array, mx.array]]
LayerHook = Callable[[list[Any], Callable[[], Any]], Any]

PLAIN_ATTENTION: Attend = base.scaled_dot_product_attention
PLAIN_DELTA_RULE: DeltaRule = gated_delta.gated_delta_ops
_ATTENTION = "scaled_dot_product_attention"


@contextmanager
def _replaced(owner: Any, **replacements: Any) -> Iterator[None]:
    originals = {name: getattr(owner, name) for name in replacements}
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(owner, name, original)


# Loading


def model_classes(config: dict[str, Any]) -> tuple[Any, Any]:
    """A model's class and that of its arguments. mlx-lm's public way to them needs the weights."""
    if config.get("model_type") in ("idefics3", "smolvlm"):
        return _mixed(_SmolVlmText, llama.Model, llama.Model), _SmolVlmText
    classes: tuple[Any, Any] = utils._get_classes(config)
    return classes


class _SmolVlmText:
    """mlx-lm does not know SmolVLM, whose language model is a Llama under other names."""

    @staticmethod
    def from_dict(config: dict[str, Any]) -> Any:
        # transformers leaves out of the file what has its default value.
        defaults = {"num_attention_heads": 32, "num_hidden_layers": 32, "tie_word_embeddings": False}
        return llama.ModelArgs.from_dict(defaults | config["text_config"])

    def sanitize(self, weights: dict[str, mx.array]) -> Any:
        """The original has the language model's tensors under one name, and mlx-vlm's conversions under another."""
        text = {}
        for name, array in weights.items():
            if found := re.fullmatch(r"(?:model\.text_model\.|language_model\.|(?=lm_head))(.+)", name):
                text[found[1] if found[1].startswith("lm_head") else f"model.{found[1]}"] = array
        return super().sanitize(text)  # type: ignore[misc]


def decoded_config(config: dict[str, Any]) -> dict[str, Any]:
    """With the infinities that transformers spells as objects. mlx-lm's public way reads only from a file."""
    decoded: dict[str, Any] = utils._decode_tagged_floats(config)
    return decoded


@dataclass(frozen=True)
class TensorSource:
    """An array that has not been read yet, and where it is."""

    array: mx.array
    file: Path
    name: str


@contextmanager
def noting_files() -> Iterator[list[TensorSource]]:
    """Lists what mlx-lm opens. It renames tensors as it builds a model, and does not say which came from where."""
    stored: list[TensorSource] = []
    load = mx.load

    def load_and_note(file: str, **options: Any) -> Any:
        tensors = load(file, **options)
        if isinstance(tensors, dict):
            stored.extend(TensorSource(array, Path(file), name) for name, array in tensors.items())
        return tensors

    with _replaced(mx, load=load_and_note):
        yield stored


# Ops inside mlx-lm's models, which call their functions by name and take no others


class RaggedKeys:
    """Stands in for keys of unequal lengths. Routed attention hands the call back to it."""

    def attend(self, *arguments: Any, **options: Any) -> mx.array:
        """Takes the attention function, and then all of its arguments but the keys."""
        raise NotImplementedError


@dataclass
class _RoutedAttention:
    original: Attend
    own: Attend | None = None

    def __call__(self, queries: mx.array, keys: Any, *arguments: Any, **options: Any) -> mx.array:
        attend = self.own or self.original
        if isinstance(keys, RaggedKeys):
            return keys.attend(attend, queries, *arguments, **options)
        return attend(queries, keys, *arguments, **options)


def route_attention(model: nn.Module, own: Attend | None = None) -> None:
    """Lets a model's attention take `RaggedKeys`, and puts a back end's `own` in place of mlx-lm's usual function."""
    for kind in {class_of(module) for module in model.modules()}:
        namespace = getattr(kind.__call__, "__globals__", {})
        if found := namespace.get(_ATTENTION):
            routed = namespace[_ATTENTION] = found if isinstance(found, _RoutedAttention) else _RoutedAttention(found)
            if own and routed.original is PLAIN_ATTENTION:
                routed.own = own


def replace_delta_rule(own: DeltaRule) -> None:
    """Off Metal, mlx-lm runs the gated delta rule as a loop over tokens."""
    gated_delta.gated_delta_ops = own


@contextmanager
def quantised_products(dense: Callable[..., mx.array], gathered: Callable[..., mx.array]) -> Iterator[None]:
    """MLX has no setting that keeps a quantised layer from compiling its kernel."""
    with _replaced(mx, quantized_matmul=dense, gather_qmm=gathered):
        yield


@contextmanager
def dequantising(own: Callable[..., mx.array]) -> Iterator[None]:
    """Layers call `mx.dequantize` by name, and give it no type for its result."""
    with _replaced(mx, dequantize=own):
        yield


@contextmanager
def around_functions(**wrappers: Callable[..., mx.array]) -> Iterator[None]:
    """Meanwhile a call to one of MLX's functions goes to the wrapper of its name, with the function as first argument.

    mlx-vlm's models and MLX's own layers call them by name, and take no others.
    """
    with ExitStack() as stack:
        for owner in (mx, mx.fast, nn, activations):
            found = {name: partial(it, getattr(owner, name)) for name, it in wrappers.items() if hasattr(owner, name)}
            stack.enter_context(_replaced(owner, **found))
        yield


_compiling = "MLX_DISABLE_COMPILE" not in os.environ


@contextmanager
def uncompiled() -> Iterator[None]:
    """MLX can turn compilation off and on, but cannot say which it is."""
    global _compiling
    before, _compiling = _compiling, False
    mx.disable_compile()
    try:
        yield
    finally:
        _compiling = before
        if before:
            mx.enable_compile()


# Layers. Models read their layers' attributes and Python looks for `__call__` on the class, so no wrapper will do.


def class_of(layer: nn.Module) -> type:
    """As it was before anything here changed it."""
    kind: type = vars(type(layer)).get("original_class", type(layer))
    return kind


def recast(layer: nn.Module, kind: type) -> None:
    object.__setattr__(layer, "__class__", kind)


def mix_in(layer: nn.Module, mixin: type) -> None:
    """Puts the mixin's methods before the layer's own."""
    kind: type = type(layer)
    recast(layer, _mixed(mixin, kind, class_of(layer)))


@cache
def _mixed(mixin: type, kind: type, original: type) -> type:
    return type(kind.__name__, (mixin, kind), {"original_class": original})


_hooks: list[LayerHook] = []


class _Hooked:
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        return _hooks[-1]([*arguments, *keywords.values()], lambda: call(*arguments, **keywords))


@contextmanager
def around_layers(model: nn.Module, hook: LayerHook) -> Iterator[None]:
    """Meanwhile a call to a layer returns `hook(its arguments, a function that runs it)`."""
    layers: list[tuple[Any, type]] = [(layer, type(layer)) for layer in model.layers]
    for layer, kind in layers:
        recast(layer, _mixed(_Hooked, kind, class_of(layer)))
    _hooks.append(hook)
    try:
        yield
    finally:
        _hooks.pop()
        for layer, kind in layers:
            recast(layer, kind)


class _Intercepted:
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return _interceptors[id(self)](super().__call__, *arguments, **keywords)  # type: ignore[misc]


_interceptors: dict[int, Callable[..., Any]] = {}


@contextmanager
def around_calls(hooks: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    """Meanwhile a call to one of these modules returns `its hook(the module's own function, *the arguments)`."""
    with ExitStack() as stack:
        for module, hook in hooks:
            stack.callback(recast, module, type(module))
            stack.callback(_interceptors.pop, id(module))
            _interceptors[id(module)] = hook
            mix_in(module, _Intercepted)
        yield


def as_layer(arguments: list[Any], run: Callable[[], mx.array]) -> mx.array:
    """Runs what takes the place of one of mlx-lm's layers, inside any hook that is around those."""
    result: mx.array = _hooks[-1](arguments, run) if _hooks else run()
    return result


def periods_of(rope: nn.Module) -> mx.array:
    """The inverse of a scaled RoPE's frequencies, which has no public name."""
    periods: mx.array = rope._freqs
    return periods


# Latent attention. For two tokens or more, mlx-lm expands every latent of the context into each head's key and value.
# For one it takes the query into the latents' space instead, and that is also cheaper for a draft or a short chunk.


def absorb_short_steps(model: nn.Module) -> int | None:
    """Gives the longest step that then expands nothing, if the model has such layers. It may be called again."""
    limits = []
    for module in model.modules():
        if "embed_q" in module and class_of(module).__module__.removeprefix("mlx_lm.models.") in ABSORBING:
            if not isinstance(module, _Absorbing):
                mix_in(module, _Absorbing)
            limits.append(_most_absorbed(module))
    return min(limits, default=None)


def _most_absorbed(attention: Any) -> int:
    return most_absorbed(attention.kv_lora_rank, attention.qk_nope_head_dim + attention.v_head_dim)


class _Absorbing:
    def __call__(self: Any, x: mx.array, mask: Any = None, cache: Any = None) -> Any:
        count, length, _ = x.shape
        # mlx-lm's own code takes no `RaggedKeys` for several tokens, so a batch is absorbed whatever its length.
        if cache is None or length == 1 or (count == 1 and length > _most_absorbed(self)):
            return super().__call__(x, mask, cache)  # type: ignore[misc]
        queries = self.q_proj(x) if self.q_lora_rank is None else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        queries = queries.reshape(count, length, self.num_heads, -1).swapaxes(1, 2)
        plain, rotary = mx.split(queries, [self.qk_nope_head_dim], axis=-1)
        queries = mx.concatenate([self.embed_q(plain), self.rope(rotary, cache.offset)], axis=-1)
        latents, keys = mx.split(self.kv_a_proj_with_mqa(x)[:, None], [self.kv_lora_rank], axis=-1)
        latents, keys = cache.update_and_fetch(self.kv_a_layernorm(latents), self.rope(keys, cache.offset))
        if isinstance(latents, RaggedKeys):
            read = latents.attend(_read_latents, queries, keys, cache, self.scale, mask)
        else:
            read = _read_latents(queries, latents, keys, cache, self.scale, mask)
        return self.o_proj(self.unembed_out(read).swapaxes(1, 2).reshape(count, length, -1))


def _read_latents(
    queries: mx.array, latents: mx.array, keys: mx.array, _cache: Any, scale: float, mask: mx.array
) -> mx.array:
    """All heads read the same latents, so their queries are the rows of one product."""
    count, heads, length, _ = queries.shape
    absorbed, rotary = mx.split(queries.reshape(count, 1, heads * length, -1), [latents.shape[-1]], axis=-1)
    scores = ((rotary * scale) @ keys.swapaxes(-1, -2)).reshape(count, heads, length, -1)
    scores = mx.where(mask, scores, mx.finfo(scores.dtype).min).reshape(count, 1, heads * length, -1)
    read = mx.fast.scaled_dot_product_attention(absorbed, latents, latents, scale=scale, mask=scores)
    return read.reshape(count, heads, length, -1)


# Images. mlx-lm's models take embeddings in place of ids, but make their own positions and masks.


@contextmanager
def around_rope(model: nn.Module, hook: Callable[..., mx.array]) -> Iterator[None]:
    """Meanwhile a call to a layer's RoPE returns `hook(the RoPE, its input, offset)`."""
    with ExitStack() as stack:
        for attention in (layer.self_attn for layer in model.layers if "self_attn" in layer):
            stack.enter_context(_replaced(attention, rope=partial(hook, attention.rope)))
        yield


@contextmanager
def seeing_ahead(model: nn.Module) -> Iterator[None]:
    """Meanwhile a chunk's tokens also see the later ones, in Gemma 4's layers with a window."""
    trunk = model.language_model.model
    causal_masks = trunk._make_masks

    def opened(mask: mx.array | str | None, queries: int) -> mx.array | None:
        if not isinstance(mask, mx.array):
            return None
        keys = mask.shape[-1]
        return mask | (mx.arange(keys) > mx.arange(keys - queries, keys)[:, None])

    def masks(stream: mx.array, caches: list[Any]) -> list[Any]:
        layers = zip(causal_masks(stream, caches), trunk.layers, strict=True)
        return [opened(mask, stream.shape[1]) if layer.self_attn.is_sliding else mask for mask, layer in layers]

    with _replaced(trunk, _make_masks=masks):
        yield


def look_up_patch_positions(embedder: nn.Module) -> None:
    """mlx-vlm multiplies Gemma 4's two tables of 10,240 positions by one-hot rows, which take 400 MB."""

    def looked_up(positions: mx.array, _padding: mx.array) -> mx.array:
        columns, rows = embedder.position_embedding_table
        embedded: mx.array = columns[positions[..., 0]] + rows[positions[..., 1]]
        return embedded

    embedder._position_embeddings = looked_up


# Sliding windows. mlx-lm's class is a ring buffer with a private cursor, and cannot be trimmed once it has wrapped.


def ordered_window(cache: Any) -> list[mx.array]:
    """Its keys and values in order, without spare room or the surplus that a prefill chunk leaves."""
    ordered = map(cache._temporal_order, (cache.keys, cache.values))
    return [cache._trim(buffer.shape[2] - cache.max_size, buffer) for buffer in ordered]


def window_attributes(cache: Any) -> dict[str, Any]:
    keys, values = ordered_window(cache)
    return {"keys": keys, "values": values, "_idx": keys.shape[2]}


def fill_window(cache: Any, kv: list[mx.array], position: int) -> None:
    cache.keys, cache.values = kv
    cache.offset, cache._idx = position, cache.keys.shape[2]


def trim_window(cache: Any, position: int) -> None:
    """A step of several tokens leaves the window in order with a surplus, so all but one of them can be taken back."""
    end = cache._idx - (cache.offset - position)
    if end < min(position, cache.max_size):
        raise ValueError(f"this window cannot be cut back by {cache.offset - position} tokens")
    fill_window(cache, [cache.keys[:, :, :end], cache.values[:, :, :end]], position)


# Collectives


@contextmanager
def offline(ranks: int) -> Iterator[None]:
    """Has each collective give a local result of the right shape.

    A rank can then trace, check and measure its part of the model by itself, with probes that suit its own memory, and
    skip what it remembers from an earlier start.
    """
    stand_ins: dict[str, Callable[..., mx.array]] = {
        "all_sum": lambda x, **_: x * ranks,
        "all_gather": lambda x, **_: mx.concatenate([x] * ranks),
        "send": lambda x, *_, **__: x,
        "recv_like": lambda x, *_, **__: x,
        "recv": lambda shape, dtype, *_, **__: mx.ones(shape, dtype),
    }
    # A function compiled now would keep its stand-ins for ever.
    with _replaced(mx.distributed, **stand_ins), uncompiled():
        yield
