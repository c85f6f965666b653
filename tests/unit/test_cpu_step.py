"""The CPU's whole step on windows, sinks, latents, Mamba, quantised KV and adapters, against mlx-lm in float32."""

import sys
from functools import cache

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_adapters, load_model

from lungfish.engine.arrays import nbytes
from lungfish.engine.backends.cpu import native, tuning
from lungfish.engine.backends.cpu.program import CpuProgram
from lungfish.engine.forward.batch import Batch, Row
from lungfish.engine.forward.plain import PlainForward
from lungfish.engine.forward.tuned import TunedForward
from lungfish.engine.state import Layout
from tests.support.engine import live_bytes, text
from tests.support.models import WINDOW, tiny_adapter, tiny_model
from tests.support.steps import drafted_step, step
from tests.support.vision import vision_model

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or mx.default_device().type != mx.cpu, reason="the kernels serve MLX's Linux CPU build"
)

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "head_dim": 256, "global_head_dim": 512}
GEMMA_EXPERTS |= {"num_attention_heads": 2, "num_key_value_heads": 2}
GEMMA_EXPERTS |= {"num_hidden_layers": 2, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
MODELS = {
    "gpt-oss": ("gpt_oss", {"rope_scaling": YARN}),
    "gemma with shared KV": ("gemma4_text", {"tie_word_embeddings": True}),
    "gemma with experts": ("gemma4_text", GEMMA_EXPERTS),
    "glm": ("glm4_moe_lite", {"num_attention_heads": 20, "qk_rope_head_dim": 16, "routed_scaling_factor": 1.8}),
    "nemotron": ("nemotron_h", {"time_step_limit": [0.5, 1.5], "ssm_state_size": 48, "norm_topk_prob": False}),
    "a wide window": ("llama", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 600}),
}
FAMILIES = ["gpt-oss", "gemma with shared KV", "glm", "nemotron"]


@pytest.fixture(scope="module")
def fastest():
    return native.load(next(iter(native.usable_builds())), threads=3)


def folder_of(name):
    kind, config = MODELS[name]
    return tiny_model(kind, **config)


def loaded(folder, dtype=mx.float32, adapter=None):
    model, _ = load_model(folder)
    model.set_dtype(dtype)
    return load_adapters(model, adapter).eval() if adapter else model


def native_step(kernels, model, kv_bits=16):
    """A forward pass, and what makes its states."""
    tuning.tune(model, kernels)
    layout = Layout(model, kv_bits)
    return TunedForward(model, layout, lambda decoder: CpuProgram(decoder, kernels)), layout.new_state


def error_of(found, expected):
    assert found.shape == expected.shape
    return (mx.abs(found - expected).max() / mx.abs(expected).max()).item()


def plainly(model, caches, tokens):
    return model(mx.array([tokens]), cache=caches)[0]


def batches():
    """A long chunk makes windows grow and shrink. After 254 tokens, single ones make them slide."""
    steps = [(1, 254, 270), (1, 1, 1), (4, 1, 20), (40, 1, 1), (1, 1, 1)]
    return [[text(length, 9 * seed + row) for row, length in enumerate(lengths)] for seed, lengths in enumerate(steps)]


@cache
def reference(name):
    model = loaded(folder_of(name), mx.bfloat16)
    model.set_dtype(mx.float32)
    caches = [make_prompt_cache(model) for _ in range(3)]
    return [[plainly(model, *row) for row in zip(caches, texts, strict=True)] for texts in batches()]


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_of_unequal_lengths_agrees_with_mlx_lm(kernels, name):
    forward, new_state = native_step(kernels, loaded(folder_of(name), mx.bfloat16))
    states = [new_state() for _ in range(3)]
    for texts, expected in zip(batches(), reference(name), strict=True):
        assert max(map(error_of, step(forward, *zip(states, texts, strict=True)), expected)) < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_quantised_weights_stay_close_to_mlx_lm(fastest, name):
    def form(path, layer):
        mxfp4 = name == "gpt-oss" and "experts" in path
        return hasattr(layer, "to_quantized") and {"group_size": 32, "bits": 4, "mode": "mxfp4" if mxfp4 else "affine"}

    tuned, plain = (loaded(folder_of(name), mx.bfloat16) for _ in range(2))
    for model in (tuned, plain):
        nn.quantize(model, class_predicate=form)
    plain.set_dtype(mx.float32)
    forward, new_state = native_step(fastest, tuned)
    [found], expected = step(forward, (new_state(), text(40))), plainly(plain, None, text(40))
    assert sorted(map(error_of, found, expected))[20] < 0.06  # Rounding may give a few tokens other experts.


@pytest.mark.parametrize("name", FAMILIES)
def test_tuning_and_the_step_hold_no_matrix_twice(fastest, name):
    model = loaded(folder_of(name), mx.bfloat16)
    mx.eval(model.parameters())
    size, before, growth = nbytes(it for _, it in tree_flatten(model.parameters())), live_bytes(), tuning.growth(model)
    forward, _ = native_step(fastest, model)
    assert growth < size / 40
    assert live_bytes() - before - growth < size / 10
    del forward


@pytest.mark.parametrize("limits", [[0.5, None], [None, 1.5]])
def test_a_limit_of_mambas_step_may_be_null(fastest, limits):
    tuned, plain = (loaded(tiny_model("nemotron_h", time_step_limit=limits)) for _ in range(2))
    forward, new_state = native_step(fastest, tuned)
    assert error_of(step(forward, (new_state(), text(9)))[0], plainly(plain, make_prompt_cache(plain), text(9))) < 1e-4


def test_gpt_oss_clamps_its_experts(fastest):
    tuned, plain = (loaded(folder_of("gpt-oss")) for _ in range(2))
    for model in (tuned, plain):
        model.layers[-1].post_attention_layernorm.weight *= 8
    forward, new_state = native_step(fastest, tuned)
    assert error_of(step(forward, (new_state(), text(9)))[0], plainly(plain, None, text(9))) < 1e-4


@pytest.mark.parametrize(("name", "kv_bits"), [*((name, 16) for name in MODELS), ("gemma with experts", 4)])
def test_logits_are_the_same_to_the_bit_in_any_batch_and_after_any_chunking(kernels, name, kv_bits):
    forward, new_state = native_step(kernels, loaded(folder_of(name)), kv_bits)
    prompt, state = text(1100), new_state()
    [whole] = step(forward, (new_state(), prompt))
    for end in (1, 6, 63, 250, 255, 256, 257, 530, 531, 700, 1030, 1031, 1033, 1099, 1100):
        beside = [(new_state(), text(1 + row)) for row in range(end % 3)]
        expected = whole[state.computed : end]
        assert mx.array_equal(step(forward, *beside, (state, prompt[state.computed : end]))[-1], expected), end


@pytest.mark.parametrize("name", FAMILIES)
def test_wrong_drafts_leave_no_trace_even_where_a_window_slides(fastest, name):
    forward, new_state = native_step(fastest, loaded(folder_of(name)))
    prompt, states = text(290), [new_state(), new_state()]
    [whole] = step(forward, (new_state(), prompt))
    step(forward, (states[0], prompt[:248]), (states[1], prompt[:3]))
    for kept in ((1, 5), (3, 1), (2, 2), (5, 4), (1, 1), (4, 3)):
        spans = [slice(state.computed, state.computed + count) for state, count in zip(states, kept, strict=True)]
        drafts = [(prompt[span] + [1] * 5)[:5] for span in spans]
        for found, span in zip(drafted_step(forward, kept, *zip(states, drafts, strict=True)), spans, strict=True):
            assert mx.array_equal(found[: span.stop - span.start], whole[span])


@pytest.mark.parametrize("name", ["gpt-oss", "gemma with shared KV", "nemotron"])
@pytest.mark.parametrize("position", [WINDOW - 5, 300])
def test_a_snapshot_outlives_later_steps_and_mlx_lm_can_go_on_from_it(fastest, name, position):
    forward, new_state = native_step(fastest, model := loaded(folder_of(name)))
    state = new_state()
    step(forward, (state, text(position)))
    state.snapshot()
    [expected] = step(forward, (state, text(7)))
    for way, tolerance in ((forward, 0), (PlainForward(model), 1e-4), (forward, 0)):
        step(forward, (state, text(270)))
        state.resume(position, state.snapshots[position])
        assert error_of(step(way, (state, text(7)))[0], expected) <= tolerance


@pytest.mark.parametrize("kind", ["gemma4", "gemma4-mutual"])
@pytest.mark.parametrize(("before", "length"), [(0, 9), (70, 280)])
def test_an_images_tokens_see_each_other_in_windows(fastest, kind, before, length):
    forward, new_state = native_step(fastest, model := loaded(vision_model(kind)))
    features = mx.random.normal((length, 64), key=mx.random.key(0)) / 8

    def logits(way, mutual):
        state = new_state()
        if before:
            step(way, (state, text(before)))
        seen = way(Batch(features, [Row(state, length, mutual=mutual)])).logits
        state.commit(length)
        return mx.concatenate([seen, *step(way, (state, text(3)))])

    expected = logits(PlainForward(model), True)
    assert error_of(logits(forward, True), expected) < 1e-4 < 0.01 < error_of(logits(forward, False), expected)


@pytest.mark.parametrize(("bits", "head"), [(4, 32), (8, 128)])
def test_kv_is_quantised_to_the_bit_as_mlx_does_it(kernels, bits, head):
    def first_layers_kv(kv_bits):
        model = loaded(tiny_model("llama", head_dim=head))
        values = model.layers[0].self_attn.v_proj
        values.weight[:64] = 0  # Such groups have no range.
        forward, new_state = native_step(kernels, model, kv_bits)
        step(forward, (state := new_state(), text(90)))
        return [array[:, :, :90] for array in state.layers[0].arrays()]

    expected = [part for array in first_layers_kv(16) for part in mx.quantize(array, min(head, 64), bits)]
    assert all(mx.array_equal(*pair) for pair in zip(first_layers_kv(bits), expected, strict=True))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", ["qwen3_5", "nemotron", "gemma with experts"])
def test_attention_over_quantised_kv_agrees_with_mlx_lms(fastest, kind, bits):
    model = loaded(folder_of(kind) if kind in MODELS else tiny_model(kind))
    forward, new_state = native_step(fastest, model, bits)
    ours, theirs, errors = new_state(), new_state(), []
    assert ours.full_attention[0].like[0].dtype == mx.uint32
    for length in (70, 1, 3, 1):
        [found], [expected] = step(forward, (ours, text(length))), step(PlainForward(model), (theirs, text(length)))
        errors += map(error_of, found, expected)
    assert sorted(errors)[len(errors) // 2] < 1e-4  # Rounding may flip a code.
    assert max(errors) < 0.01


@pytest.mark.parametrize(
    ("name", "targets", "layers"),
    [
        ("a wide window", ("q_proj", "v_proj", "gate_proj", "down_proj"), 1),
        ("gpt-oss", ("k_proj", "o_proj", "router", "up_proj", "down_proj"), None),
        ("gemma with shared KV", ("_proj", "per_layer_input_gate", "per_layer_projection"), 3),
        ("gemma with experts", ("proj",), None),
        ("glm", ("_proj", "_with_mqa"), None),
        ("nemotron", ("_proj", "fc1", "fc2"), None),
    ],
)
def test_an_adapter_is_applied_as_mlx_lm_applies_it(fastest, name, targets, layers):
    adapter = tiny_adapter(folder_of(name), targets=targets, layers=layers)
    tuned, plain = (loaded(folder_of(name), mx.bfloat16, adapter) for _ in range(2))
    plain.set_dtype(mx.float32)
    forward, new_state = native_step(fastest, tuned)
    state, expected = new_state(), plainly(plain, None, prompt := text(40))
    assert error_of(plainly(loaded(folder_of(name)), None, prompt), expected) > 0.05
    assert error_of(step(forward, (state, prompt[:37]))[0], expected[:37]) < 1e-4
    drafted_step(forward, [2], (state, [*prompt[37:39], 1]))
    assert error_of(step(forward, (state, prompt[39:]))[0], expected[39:]) < 1e-4
