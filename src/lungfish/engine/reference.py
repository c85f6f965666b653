"""mlx-lm's own answers and speed, with none of Lungfish's steps, state or kernels, for `lungfish selftest`."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import CacheList, KVCache, make_prompt_cache
from mlx_lm.sample_utils import make_sampler

from lungfish.device import device_kind
from lungfish.engine import patches
from lungfish.engine.arrays import on_cpu, to_host
from lungfish.engine.backends import Backend
from lungfish.engine.backends.cpu.native import INPUT_BLOCK
from lungfish.engine.backends.cpu.tuning import has_narrow_experts, widen
from lungfish.engine.backends.cuda.generic import without_compiling
from lungfish.engine.forward.checking import has_experts
from lungfish.engine.loading import open_model
from lungfish.engine.measure import Gauge
from lungfish.engine.state.layout import kv_group_size
from lungfish.messages.selftest import Compare, Expected, Reference, Reply, Scores, Speed

_CHUNK = 256
_RUNS = 3
_RUN_SECONDS = 3.0
_RUN_TOKENS = 128
_FIRST_PROMPT = 4
_DEQUANTIZE: Callable[..., mx.array] = mx.dequantize


def compare(asked: Compare, backend: Backend) -> Reference:
    spec = asked.settings.model
    # A small pool of free buffers would slow mlx-lm's loop, and one without a limit could swap.
    mx.set_cache_limit(Gauge(asked.settings).make_room(spec, wait=True))
    model, _ = open_model(spec)
    mx.eval(model.parameters())
    if on_cpu() and has_narrow_experts(model):
        widen(model, native=False)
    speed = _speed(model, asked.prompt)
    rounded = []
    if asked.precision == "half":
        with backend.checking():
            rounded = _score(model, asked.replies, spec.kv_bits)
    with in_float32(model, backend):
        exact = _score(model, asked.replies, 16)
        if asked.precision == "float32":
            rounded = exact if spec.kv_bits == 16 else _score(model, asked.replies, spec.kv_bits)
        elif asked.precision == "int8":
            with rounding_inputs():
                rounded = _score(model, asked.replies, spec.kv_bits)
    expected = tuple(Expected(exact=one, rounded=other) for one, other in zip(exact, rounded, strict=True))
    return Reference(expected=expected, experts=has_experts(model), speed=speed)


# Speed. On a CPU mlx-lm may take seconds for a token, so each measurement grows only while it is quick.


def _speed(model: nn.Module, prompt: Sequence[int]) -> Speed:
    rates: list[float] = []
    spent = 0.0
    while len(rates) < _RUNS and spent < _RUNS * _RUN_SECONDS:
        tokens, seconds = _decode(model, prompt[0])
        rates.append(tokens / seconds)
        spent += seconds
    if device_kind() == "cuda":  # There MLX would compile its products for a prompt for minutes.
        return Speed(prompt=0, prefill=None, decode=max(rates))
    length = _FIRST_PROMPT
    while (seconds := _prefill(model, prompt[:length])) < _RUN_SECONDS and length < len(prompt):
        length = min(4 * length, len(prompt))
    if seconds < _RUN_SECONDS:
        seconds = min(seconds, _prefill(model, prompt[:length]))
    return Speed(prompt=length, prefill=length / seconds, decode=max(rates))


def _decode(model: nn.Module, token: int) -> tuple[int, float]:
    """The tokens after the first, and their seconds."""
    times = []
    for _ in generate_step(mx.array([token]), model, max_tokens=_RUN_TOKENS, sampler=make_sampler(temp=1.0)):
        times.append(time.perf_counter())
        if times[-1] - times[0] > _RUN_SECONDS:
            break
    return len(times) - 1, times[-1] - times[0]


def _prefill(model: nn.Module, prompt: Sequence[int]) -> float:
    began = time.perf_counter()
    list(generate_step(mx.array(list(prompt)), model, max_tokens=0))  # It still waits for the first token.
    return time.perf_counter() - began


# Scores


def _score(model: nn.Module, replies: Sequence[Reply], kv_bits: int) -> list[tuple[Scores, ...]]:
    """Replies that agree as far as they go share one pass."""
    found: list[list[Scores]] = [[] for _ in replies]
    for longest in sorted(replies, key=lambda reply: -len(reply.tokens)):
        sharing = [
            (reply, scores)
            for reply, scores in zip(replies, found, strict=True)
            if not scores and reply.prompt == longest.prompt and reply.tokens == longest.tokens[: len(reply.tokens)]
        ]
        if not sharing:
            continue
        for position, logprobs in enumerate(_logprobs(model, longest, kv_bits)):
            for reply, scores in sharing:
                if position < len(reply.scores):
                    scores.append({token: float(logprobs[token]) for token in reply.scores[position]})
    return [tuple(scores) for scores in found]


def _logprobs(model: nn.Module, reply: Reply, kv_bits: int) -> Iterator[Any]:
    """A row of the whole vocabulary for each token of the reply."""
    caches = make_prompt_cache(model)
    if kv_bits < 16:
        for cache in caches:
            _round_kv(cache, kv_bits)
    tokens = [*reply.prompt, *reply.tokens[:-1]]
    for start in range(0, len(tokens), _CHUNK):
        logits = model(mx.array([tokens[start : start + _CHUNK]]), cache=caches)[0]
        mx.eval([cache.state for cache in caches])
        if (first := len(reply.prompt) - 1 - start) < len(logits):
            logits = logits[max(0, first) :].astype(mx.float32)
            yield from to_host(logits - mx.logsumexp(logits, axis=-1, keepdims=True))


def _round_kv(cache: Any, bits: int) -> None:
    """Gives a cache the error of quantised KV. mlx-lm's own quantised cache does not run on every model and device."""
    if isinstance(cache, CacheList):
        for part in cache.caches:
            _round_kv(part, bits)
    elif type(cache) is KVCache:
        update = cache.update_and_fetch
        cache.update_and_fetch = lambda keys, values: update(_rounded(keys, bits), _rounded(values, bits))


def _rounded(array: mx.array, bits: int) -> mx.array:
    if not (size := kv_group_size([array.shape[-1]])):
        return array
    return _DEQUANTIZE(*mx.quantize(array, size, bits), size, bits)


def rounding_inputs() -> AbstractContextManager[None]:
    """Meanwhile MLX's products with 4-bit and 8-bit weights have the error of the CPU's integer kernels."""

    def multiply(product: Callable[..., mx.array], x: mx.array, *arguments: Any, **form: Any) -> mx.array:
        if form["bits"] in (4, 8) and form["mode"] in ("affine", "mxfp4"):
            blocks = x.reshape(-1, INPUT_BLOCK)
            step = mx.maximum(mx.abs(blocks).max(axis=-1, keepdims=True), 1e-30) / 127
            x = (mx.round(blocks / step) * step).reshape(x.shape)
        return product(x, *arguments, **form)

    return patches.around_functions(quantized_matmul=multiply, gather_qmm=multiply)


class _WideEmbedding:
    def __call__(self, tokens: mx.array) -> mx.array:
        rows: mx.array = super().__call__(tokens)  # type: ignore[misc]
        return rows.astype(mx.float32)


@contextmanager
def in_float32(model: nn.Module, backend: Backend) -> Iterator[None]:
    """MLX widens each matrix as it meets a float32 activation, so this takes no second copy. It cannot be undone."""
    # A model may compute with these alone, as Gemma adds 1 to a norm's weights.
    model.apply(lambda it: it.astype(mx.float32) if it.ndim < 2 and mx.issubdtype(it.dtype, mx.floating) else it)
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.QuantizedEmbedding):
            patches.mix_in(layer, _WideEmbedding)
    # On a CPU, unpacking the weights for BLAS is many times quicker than MLX's quantised product.
    with without_compiling() if on_cpu() else backend.checking(), patches.dequantising(_unpack):
        yield


def _unpack(
    words: mx.array,
    scales: mx.array,
    biases: mx.array | None = None,
    group_size: int = 64,
    bits: int = 4,
    mode: str = "affine",
    **more: Any,
) -> mx.array:
    """`mx.dequantize` without its rounding to half precision, and on a CPU at NumPy's speed."""
    if mode != "affine" or biases is None:
        return _DEQUANTIZE(words, scales, biases, group_size, bits, mode, **more)
    scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
    if not on_cpu() or 8 % bits:
        return _DEQUANTIZE(words, scales, biases, group_size, bits)
    codes_of_byte = ((np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits).astype(np.float32)
    groups = codes_of_byte.take(to_host(mx.contiguous(words)).view(np.uint8), axis=0).reshape(*scales.shape, -1)
    groups *= to_host(scales)[..., None]
    groups += to_host(biases)[..., None]
    return mx.array(groups.reshape(*words.shape[:-1], -1))
