"""Every build of the native kernels that this processor runs, against MLX's own results."""

import ctypes
import sys

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.utils import load_adapters, load_model

from lungfish.cache.chain import Chain
from lungfish.engine.backends.cpu import native, tuning
from lungfish.engine.backends.cpu.matrices import address
from lungfish.engine.backends.cpu.program import CpuProgram
from lungfish.engine.backends.cpu.tuning import NativeLayer
from lungfish.engine.errors import UnsupportedError
from lungfish.engine.forward.batch import Batch, Row
from lungfish.engine.forward.tuned import TunedForward
from lungfish.engine.state import Layout, RamTier
from lungfish.tokens import pack
from tests.support.models import KINDS, VOCABULARY, tiny_adapter, tiny_model
from tests.support.steps import mixed_form, step

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or mx.default_device().type != mx.cpu, reason="the kernels serve MLX's Linux CPU build"
)

FORMATS = {
    "bfloat16": (mx.bfloat16, None),
    "float16": (mx.float16, None),
    "mxfp4": (mx.bfloat16, {"group_size": 32, "bits": 4, "mode": "mxfp4"}),
    **{f"{bits}-bit": (mx.bfloat16, {"group_size": 32, "bits": bits}) for bits in (2, 3, 5, 6)},
    "4-bit": (mx.bfloat16, {"group_size": 64, "bits": 4}),
    "8-bit": (mx.float16, {"group_size": 64, "bits": 8}),
    "mixed": (mx.bfloat16, {"class_predicate": lambda path, it: hasattr(it, "to_quantized") and mixed_form(path)}),
}
ROUNDING = ("4-bit", "8-bit", "mxfp4", "mixed")  # test_cpu_integers.py holds their products to float32's rounding.


@pytest.fixture(scope="module")
def fastest():
    return native.load(next(iter(native.usable_builds())), threads=3)


def stored_as(model, name):
    dtype, quantisation = FORMATS[name]
    model.set_dtype(dtype)
    if quantisation:
        nn.quantize(model, **quantisation)
    mx.eval(model.parameters())
    return model


def pair(kernels, folder, form=None):
    """The model tuned, and the same weights computed by MLX in float32."""
    tuned, plain = (stored_as(load_model(folder)[0], form) if form else load_model(folder)[0] for _ in range(2))
    plain.set_dtype(mx.float32)
    tuning.tune(tuned, kernels)
    return tuned, plain


def tokens(rows, length, seed=0):
    return mx.array(np.random.default_rng([seed, length]).integers(0, VOCABULARY, (rows, length)))


def text(length, seed=0):
    return tokens(1, length, seed)[0].tolist()


def native_step(kernels, model):
    """A forward pass, and its layout."""
    layout = Layout(model)
    return TunedForward(model, layout, lambda decoder: CpuProgram(decoder, kernels)), layout


def assert_close(got, expected, tolerance=2e-5):
    assert (got.dtype, got.shape) == (mx.float32, expected.shape)
    assert mx.abs(got - expected).max() <= tolerance * mx.abs(expected).max()


def assert_near(got, expected):
    """For whole models whose inputs are rounded to 8 bits. The median, since a token may get other experts."""
    assert (got.dtype, got.shape) == (mx.float32, expected.shape)
    errors = mx.linalg.norm(got - expected, axis=-1) / mx.linalg.norm(expected, axis=-1)
    assert mx.median(errors) < 0.03


@pytest.mark.parametrize("form", [name for name in FORMATS if name not in ROUNDING])
def test_a_layer_multiplies_as_mlx_does_in_float32(kernels, form):
    mx.random.seed(0)
    layer = nn.Linear(192, 203)  # Not a whole number of tiles.
    layer.weight = mx.random.normal(layer.weight.shape)  # Unlike uniform weights, these use every code.
    model = stored_as(nn.Sequential(layer), form)
    inputs = [mx.random.normal((count, 192)) for count in (1, 2, 3, 4, 5, 6, 7, 18, 19, 50)]
    narrow = model.parameters()
    model.set_dtype(mx.float32)
    expected = [model(x) for x in inputs]
    model.update(narrow)

    tuning.tune(model, kernels)
    assert isinstance(model.layers[0], NativeLayer)
    assert model.layers[0].weight.nbytes == narrow["layers"][0]["weight"].nbytes
    for x, wanted in zip(inputs, expected, strict=True):
        assert_close(model(x), wanted, 2e-6)
        assert_close(model(mx.contiguous(x.T).T), wanted, 2e-6)


def test_a_layer_refuses_input_that_the_kernels_would_read_past(fastest):
    model = stored_as(nn.Sequential(nn.Linear(64, 8), SwitchLinear(64, 8, 4)), "bfloat16")
    tuning.tune(model, fastest)
    with pytest.raises(ValueError, match="64 features, not 32"):
        model.layers[0](mx.zeros((2, 32)))
    with pytest.raises(IndexError, match="no expert 4"):
        model.layers[1](mx.zeros((1, 1, 64)), mx.array([4]))


@pytest.mark.parametrize("form", ["bfloat16", "6-bit"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_architecture_computes_in_float32_once_tuned(fastest, kind, form):
    tuned, plain = pair(fastest, tiny_model(kind), form)
    caches = make_prompt_cache(tuned), make_prompt_cache(plain)
    for length in (40, 3, 1):
        assert_close(tuned(tokens(1, length), cache=caches[0]), plain(tokens(1, length), cache=caches[1]), 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_any_architecture_stays_near_float32_in_4_bits(fastest, kind, monkeypatch):
    monkeypatch.setitem(FORMATS, "4-bit", (mx.bfloat16, {"group_size": 32, "bits": 4}))
    tuned, plain = pair(fastest, tiny_model(kind), "4-bit")
    assert_near(tuned(tokens(1, 30)), plain(tokens(1, 30)))


@pytest.mark.parametrize("form", ["bfloat16", "4-bit"])
def test_growth_is_what_tuning_adds(fastest, form):
    model = stored_as(nn.Sequential(nn.Linear(128, 64), nn.RMSNorm(64), nn.Linear(72, 8)), "bfloat16")
    if form == "4-bit":
        model.layers[0] = model.layers[0].to_quantized(64, 4)

    def size():
        return sum(array.nbytes for layer in model.layers for array in layer.values())

    expected = size() + tuning.growth(model)
    assert expected > size()
    tuning.tune(model, fastest)
    assert size() == expected


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("kind", "form", "config"),
    [
        ("llama", None, {}),
        ("llama", "bfloat16", {"tie_word_embeddings": True, "rope_scaling": LLAMA3}),
        ("llama", "float16", {"attention_bias": True, "mlp_bias": True, "num_attention_heads": 6, "head_dim": 24}),
        ("llama", "6-bit", {"model_type": "qwen2"}),
        ("qwen3", "5-bit", {"tie_word_embeddings": True, "rope_scaling": YARN}),
        ("qwen3_moe", "6-bit", {"mlp_only_layers": [0], "norm_topk_prob": False}),
        ("qwen3_5", None, {"head_dim": 256, "linear_key_head_dim": 48, "linear_conv_kernel_dim": 3}),
        ("qwen3_5", "3-bit", {"tie_word_embeddings": True, "rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
        ("qwen3_5_moe", "bfloat16", {}),
        ("qwen3_5_moe", "5-bit", {"shared_expert_intermediate_size": 128, "num_experts_per_tok": 8}),
    ],
)
def test_the_native_step_agrees_with_the_model_on_a_batch_of_unequal_lengths(kernels, kind, form, config):
    tuned, plain = pair(kernels, tiny_model(kind, **config), form)
    forward, layout = native_step(kernels, tuned)
    ours, theirs = [layout.new_state() for _ in range(3)], [make_prompt_cache(plain) for _ in range(3)]
    for seed, lengths in enumerate([(1, 70, 254), (1, 1, 1), (2, 4, 40), (1, 1, 1)]):  # The last outgrows its buffers.
        texts = [text(length, seed + 9 * row) for row, length in enumerate(lengths)]
        for found, own, caches in zip(step(forward, *zip(ours, texts, strict=True)), texts, theirs, strict=True):
            assert_close(found, plain(mx.array([own]), cache=caches)[0], 5e-5)
    for mine, other in zip(ours[2].caches(), theirs[2], strict=True):
        held = (it.keys_and_values() if hasattr(it, "keys") else it.cache for it in (mine, other))
        for found, expected in zip(*held, strict=True):
            assert_close(found, expected, 5e-5)


@pytest.mark.parametrize(
    ("kind", "form"), [("llama", "8-bit"), ("qwen3_5", "4-bit"), ("qwen3_moe", "mxfp4"), ("qwen3_5_moe", "mixed")]
)
def test_the_native_step_stays_near_the_model_where_it_multiplies_in_integers(kernels, kind, form):
    tuned, plain = pair(kernels, tiny_model(kind), form)
    forward, layout = native_step(kernels, tuned)
    state, whole = layout.new_state(), text(60)
    found = [step(forward, (state, whole[state.computed : end]))[0] for end in (45, *range(46, 61))]
    expected = plain(mx.array([whole]))[0]
    assert_near(found[0], expected[:45])
    assert_near(mx.concatenate(found[1:]), expected[45:])


@pytest.mark.parametrize(("kind", "form"), [("qwen3", "bfloat16"), ("qwen3", "4-bit"), ("qwen3_5_moe", "8-bit")])
def test_logits_do_not_depend_on_chunking_or_on_the_batch(kernels, kind, form):
    forward, layout = native_step(kernels, pair(kernels, tiny_model(kind), form)[0])
    prompt, last = text(150), text(25)
    whole, pieces = layout.new_state(), layout.new_state()
    step(forward, (whole, prompt))
    for end in (1, 6, 63, 65, 140, 150):
        step(forward, (pieces, prompt[pieces.computed : end]))
    others = [(layout.new_state(), [token] * (1 + token % 3)) for token in last[1:]]
    assert mx.array_equal(step(forward, (whole, last[:1]))[0], step(forward, *others, (pieces, last[:1]))[-1])


def test_experts_of_a_large_batch_give_what_they_give_each_token_alone(fastest):
    """Their products are too many, and their inputs too long, for one pass."""
    config = {"num_experts": 96, "num_experts_per_tok": 16, "hidden_size": 256, "num_hidden_layers": 1}
    forward, layout = native_step(fastest, pair(fastest, tiny_model("qwen3_moe", **config), "4-bit")[0])
    for count in (20, 200):
        together = step(forward, *((layout.new_state(), [token]) for token in range(count)))
        for token in range(0, count, 7):
            assert mx.array_equal(step(forward, (layout.new_state(), [token]))[0], together[token])


def test_rows_of_embeddings_give_hidden_states_and_logits_only_where_asked(fastest):
    tuned, plain = pair(fastest, tiny_model("qwen3_5"))
    forward, layout = native_step(fastest, tuned)
    ids = tokens(2, 5)
    rows = [Row(layout.new_state(), 5, wants_logits=False), Row(layout.new_state(), 5)]
    output = forward(Batch(plain.model.embed_tokens(ids).flatten(0, 1), rows))
    assert_close(output.hidden, plain.model(ids).flatten(0, 1))
    assert_close(output.logits, plain(ids)[1])


def test_room_that_was_reserved_is_kept_and_all_state_is_written_in_place(fastest):
    forward, layout = native_step(fastest, pair(fastest, tiny_model("qwen3_5"))[0])
    state = layout.new_state()
    state.reserve(1024)
    step(forward, (state, text(1)))
    places = list(map(address, state.arrays()))
    step(forward, (state, text(300)))
    assert (list(map(address, state.arrays())), state.capacity) == (places, 1024)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
@pytest.mark.parametrize("length", [256, 300])
def test_restored_state_is_copied_once_and_the_cache_is_left_as_it_was(fastest, kind, length):
    forward, layout = native_step(fastest, pair(fastest, tiny_model(kind))[0])
    state, tier = layout.new_state(), RamTier(layout, "setup")
    step(forward, (state, text(length)))
    chain = Chain(pack(range(length)))
    entries = [*chain.blocks, chain.checkpoint(length)]
    tier.keep(state, entries)
    expected = step(forward, (state, [40] * 5))[0].tolist()

    def go_on(token):
        state = tier.restore([entry.key for entry in entries], reserved=700)
        place = address(state.full_attention[0].arrays()[0])
        state.reserve(700)
        logits = step(forward, (state, [token] * 5))[0].tolist()
        assert (address(state.full_attention[0].arrays()[0]), state.capacity) == (place, 768)
        return logits

    assert go_on(41) != expected
    assert go_on(40) == go_on(40) == expected


def test_the_native_step_refuses_what_it_would_read_past(fastest):
    model, _ = pair(fastest, tiny_model("qwen3_5"))
    forward, layout = native_step(fastest, model)
    with pytest.raises(ValueError, match=f"below {VOCABULARY}"):
        step(forward, (layout.new_state(), [VOCABULARY]))
    with pytest.raises(ValueError, match="do not make rows"):
        forward(Batch(mx.array([1, 2]), [Row(layout.new_state(), 3)]))
    with pytest.raises(ValueError, match="need 64 features"):
        forward(Batch(mx.zeros((1, 32)), [Row(layout.new_state(), 1)]))
    for config in ({"num_hidden_layers": 4}, {"linear_num_value_heads": 2}, {"num_key_value_heads": 1}):
        other = Layout(load_model(tiny_model("qwen3_5", **config))[0])
        with pytest.raises(ValueError, match="does not fit the model"):
            step(forward, (other.new_state(), [1]))
    with pytest.raises(ValueError, match="does not fit the model"):
        step(forward, (Layout(model, 8).new_state(), [1]))


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        ("gemma3_text", {}, "no reader"),
        ("llama", {"rope_traditional": True}, "this form of RoPE"),
        ("llama", {"intermediate_size": 72}, "72 columns"),
        ("glm4_moe_lite", {"n_group": 2}, "experts in groups"),
        ("nemotron_h", {"ssm_state_size": 24}, "heads of 24 by 32"),
        ("qwen3_5", {"linear_value_head_dim": 24}, "heads of 32 by 24"),
    ],
)
def test_the_native_step_declines_a_model_that_it_would_get_wrong(fastest, kind, config, reason):
    with pytest.raises(UnsupportedError, match=reason):
        native_step(fastest, pair(fastest, tiny_model(kind, **config))[0])


@pytest.mark.parametrize(
    "path",
    [
        "layers.0.linear_attn.conv1d.weight",
        "layers.0.linear_attn.A_log",
        "layers.0.linear_attn.in_proj_z.weight",
        "layers.0.mlp.switch_mlp.up_proj.scales",
        "layers.0.mlp.gate.weight",
        "layers.1.self_attn.v_proj.weight",
        "layers.1.self_attn.k_norm.weight",
        "layers.1.input_layernorm.weight",
    ],
)
def test_a_weight_that_is_shorter_than_its_neighbours_say_reaches_no_kernel(fastest, path):
    model, _ = pair(fastest, tiny_model("qwen3_5_moe"), "4-bit")
    layout, (owner, _, name) = Layout(model), path.rpartition(".")
    layer = dict(model.model.named_modules())[owner]
    layer[name] = layer[name][:-1]
    with pytest.raises(UnsupportedError, match="is needed"):
        TunedForward(model, layout, lambda decoder: CpuProgram(decoder, fastest))


def test_an_adapter_is_applied_by_the_generic_path(fastest):
    models = [stored_as(load_model(tiny_model())[0], "bfloat16") for _ in range(2)]
    tuned, plain = (load_adapters(model, tiny_adapter(tiny_model())) for model in models)
    plain.set_dtype(mx.float32)
    tuning.tune(tuned, fastest)
    assert_close(tuned(tokens(1, 9)), plain(tokens(1, 9)))


@pytest.mark.parametrize(("alpha", "beta"), [(1, 0), (0.5, 2)])
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 37, 48), (1, 37, 21), (9, 37, 48)])
def test_sgemm_is_right_whichever_way_it_is_routed(fastest, m, n, k, transposed, alpha, beta):
    random = np.random.default_rng(0)
    a, b, c = (random.standard_normal(shape, np.float32) for shape in ((m, k), (k, n), (m, n)))
    expected = alpha * a @ b + beta * c
    a, b = (np.ascontiguousarray(x.T) if flip else x for x, flip in zip((a, b), transposed, strict=True))
    operands = [value for x in (a, b, c) for value in (ctypes.c_void_p(address(x)), x.shape[1])]
    forms = [112 if flip else 111 for flip in transposed]
    scales = ctypes.c_float(alpha), ctypes.c_float(beta)
    fastest.library.cblas_sgemm(101, *forms, m, n, k, scales[0], *operands[:4], scales[1], *operands[4:])
    np.testing.assert_allclose(c, expected, atol=1e-4)
