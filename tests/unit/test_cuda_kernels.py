"""The fused CUDA path against mlx-lm's own model in float32. These need an NVIDIA GPU."""

import importlib
import random
from functools import cache

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import QuantizedKVCache, make_prompt_cache
from mlx_lm.tuner.lora import LoRALinear
from mlx_lm.utils import dequantize_model

from lungfish.engine.backends.cuda import quantised_kv
from lungfish.engine.backends.cuda.compiler import Compiler, UnsupportedError
from lungfish.engine.backends.cuda.dense import DenseForward

pytestmark = pytest.mark.skipif(not mx.cuda.is_available(), reason="needs an NVIDIA GPU")

VOCABULARY = 1003
TOLERANCE = 0.03  # Relative error of one position's logits. Rounding to bfloat16 gives about 0.01.
COMMON = {
    "hidden_size": 320,
    "intermediate_size": 704,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-6,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 65536,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
SHAPES = {
    "qwen3": {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128},
    "qwen2": {"num_attention_heads": 5, "num_key_value_heads": 1, "tie_word_embeddings": False},
    "llama": {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 64, "rope_scaling": LLAMA3_ROPE}
    | {"attention_bias": True, "mlp_bias": True},
}
MODELS = [("qwen3", 16), ("qwen3", 4), ("qwen2", 8), ("llama", 16)]


def build(family, bits=16, **changes):
    mx.random.seed(0)
    module = importlib.import_module(f"mlx_lm.models.{family}")
    model = module.Model(module.ModelArgs.from_dict(COMMON | SHAPES[family] | {"model_type": family} | changes))

    def draw(array):
        spread = mx.random.normal(array.shape)
        return (1 + spread / 4 if array.ndim == 1 else spread / array.shape[1] ** 0.5).astype(mx.bfloat16)

    model.update(tree_map(draw, model.parameters()))
    if bits < 16:
        nn.quantize(model, bits=bits, group_size=64 if bits == 4 else 32)
    return model


@cache
def reference(family, bits):
    model = dequantize_model(build(family, bits))
    model.set_dtype(mx.float32)
    return model


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    return Compiler.for_this_gpu(tmp_path_factory.mktemp("kernels"))


def text(length, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def error(logits, expected):
    return (mx.linalg.norm(logits - expected, axis=-1) / mx.linalg.norm(expected, axis=-1)).max().item()


@pytest.mark.parametrize(("family", "bits"), MODELS)
def test_any_chunking_of_a_prompt_gives_the_plain_logits(compiler, family, bits):
    model = build(family, bits)
    forward, caches = DenseForward(model, compiler), make_prompt_cache(model)
    chunks = [1, 1, 7, 16, 17, 33, 64, 65, 1, 300, 1, 9, 1100, 70, 1, 3]
    tokens = mx.array([text(sum(chunks), seed=1)])
    expected = reference(family, bits)(tokens)
    start = 0
    for chunk in chunks:
        logits = forward(tokens[:, start : start + chunk], [caches])
        assert error(logits, expected[:, start : start + chunk]) < TOLERANCE, (start, chunk)
        start += chunk
    assert [layer.offset for layer in caches] == [start, start]


@pytest.mark.parametrize(("family", "bits"), MODELS)
@pytest.mark.parametrize(("batch", "length"), [(2, 1), (4, 5), (8, 1), (9, 20), (35, 1)])
def test_sequences_of_very_different_lengths_share_a_step(compiler, family, bits, batch, length):
    model = build(family, bits)
    forward = DenseForward(model, compiler)
    contexts = [255, 4000, 1, 63, *range(64, 64 + batch)][:batch]
    texts = [text(context + 2 * length, seed=context) for context in contexts]
    sequences = [make_prompt_cache(model) for _ in texts]
    for tokens, caches in zip(texts, sequences, strict=True):
        forward(mx.array([tokens[: -2 * length]]), [caches])
    steps = mx.split(mx.array([tokens[-2 * length :] for tokens in texts]), 2, axis=1)
    logits = mx.concatenate([forward(step, sequences) for step in steps], axis=1)
    for row, tokens in enumerate(texts):
        assert error(logits[row], reference(family, bits)(mx.array([tokens]))[0, -2 * length :]) < TOLERANCE, row


@pytest.mark.parametrize("bits", [16, 4])
def test_a_step_that_checks_a_draft_rounds_exactly_as_single_steps_do(compiler, bits):
    model = build("qwen3", bits)
    forward, caches = DenseForward(model, compiler), make_prompt_cache(model)
    forward(mx.array([text(4025, seed=6)]), [caches])
    draft = mx.array([text(16, seed=7)])
    together = forward(draft, [caches])
    for layer in caches:
        layer.trim(16)
    assert mx.array_equal(together, mx.concatenate([forward(it, [caches]) for it in mx.split(draft, 16, axis=1)], 1))


def test_the_comparison_notices_one_changed_token_in_the_context():
    tokens = text(20, seed=2)
    changed = [(tokens[0] + 1) % VOCABULARY, *tokens[1:]]
    first, second = reference("qwen3", 16)(mx.array([tokens, changed]))[:, -1]
    assert error(first, second) > 2 * TOLERANCE


def test_what_lies_past_the_offset_is_never_read(compiler):
    model = build("qwen3")
    forward, caches = DenseForward(model, compiler), make_prompt_cache(model)
    tokens = mx.array([text(101, seed=3)])
    forward(mx.concatenate([tokens[:, :100], tokens[:, :8]], axis=1), [caches])
    for layer in caches:
        layer.trim(8)
        layer.keys[:, :, 100:] = layer.values[:, :, 100:] = mx.nan
    assert error(forward(tokens[:, 100:], [caches]), reference("qwen3", 16)(tokens)[:, 100:]) < TOLERANCE


def test_the_plain_model_and_the_kernels_can_take_turns_on_one_cache(compiler):
    model = build("qwen3")
    forward, caches = DenseForward(model, compiler), make_prompt_cache(model)
    tokens = mx.array([text(302, seed=4)])
    forward(tokens[:, :300], [caches])
    logits = [model(tokens[:, 300:301], cache=caches), forward(tokens[:, 301:], [caches])]
    assert error(mx.concatenate(logits, axis=1), reference("qwen3", 16)(tokens)[:, 300:]) < TOLERANCE


def test_steps_queued_ahead_of_the_host_see_each_others_tokens(compiler):
    model = build("qwen3")
    forward = DenseForward(model, compiler)

    def reply(evaluate):
        sequences, drawn = [make_prompt_cache(model) for _ in range(3)], [mx.array([[1], [2], [3]])]
        for _ in range(300):
            drawn.append((forward(drawn[-1], sequences).argmax(axis=-1) + len(drawn)) % VOCABULARY)
            evaluate(drawn[-1])
        return mx.concatenate(drawn, axis=1).tolist()

    assert reply(mx.async_eval) == reply(lambda tokens: (mx.eval(tokens), mx.synchronize()))


def test_quantised_kv_gives_nearly_the_plain_logits():
    quantised_kv.install()
    model, tokens = build("qwen3"), mx.array([text(41, seed=5)])
    caches = [QuantizedKVCache(64, 8) for _ in model.layers]
    logits = mx.concatenate([model(tokens[:, :40], cache=caches), model(tokens[:, 40:], cache=caches)], axis=1)
    assert error(logits, reference("qwen3", 16)(tokens)) < 2 * TOLERANCE


def test_joining_the_projections_keeps_no_second_copy(compiler):
    model = build("qwen3", hidden_size=2048, intermediate_size=8192)
    mx.eval(model.parameters())
    mx.synchronize()
    before = mx.get_active_memory()
    _held = DenseForward(model, compiler)
    mx.synchronize()
    weights = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    assert mx.get_active_memory() - before < weights / 8


def test_a_damaged_kernel_file_is_compiled_again(tmp_path):
    first = Compiler.for_this_gpu(tmp_path).kernel("swiglu", {})
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:100])
    assert Compiler.for_this_gpu(tmp_path).kernel("swiglu", {}) == first


def with_lora(model):
    model.layers[1].self_attn.v_proj = LoRALinear.from_base(model.layers[1].self_attn.v_proj)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_lora(build("qwen3")),
        lambda: reference("qwen3", 16),
        lambda: build("qwen3", bits=6),
        lambda: build("qwen3", head_dim=80),
        lambda: build("llama", rope_traditional=True),
        lambda: build("llama", layer_types=["full_attention", "sliding_attention"], sliding_window=8),
    ],
    ids=["lora", "float32", "6-bit", "head size", "interleaved rope", "window"],
)
def test_a_model_that_the_kernels_do_not_know_is_declined(compiler, make):
    with pytest.raises(UnsupportedError):
        DenseForward(make(), compiler)
