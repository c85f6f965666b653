"""Every build of the native kernels that this processor runs, against MLX's own results."""

import ctypes
import sys

import mlx.core as mx
import numpy as np
import pytest
from lungfish.engine.backends.cpu.decoder import native_forward
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.utils import load_adapters, load_model

from lungfish.cache.entry import Chain
from lungfish.engine.backends.cpu import native, tuning
from lungfish.engine.backends.cpu.layers import NativeLayer
from lungfish.engine.backends.cpu.matrices import address
from lungfish.engine.state import Layout, RamTier
from lungfish.messages.base import pack
from tests.support.models import KINDS, VOCABULARY, tiny_adapter, tiny_model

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
}


@pytest.fixture(scope="module", params=list(native.usable_builds()))
def kernels(request):
    return native.load(request.param, threads=3)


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


def assert_close(got, expected, tolerance=2e-5):
    assert (got.dtype, got.shape) == (mx.float32, expected.shape)
    assert mx.abs(got - expected).max() <= tolerance * mx.abs(expected).max()


@pytest.mark.parametrize("form", FORMATS)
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


@pytest.mark.parametrize("form", ["bfloat16", "4-bit"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_architecture_computes_in_float32_once_tuned(fastest, kind, form, monkeypatch):
    monkeypatch.setitem(FORMATS, "4-bit", (mx.bfloat16, {"group_size": 32, "bits": 4}))
    tuned, plain = pair(fastest, tiny_model(kind), form)
    caches = make_prompt_cache(tuned), make_prompt_cache(plain)
    for length in (40, 3, 1):
        assert_close(tuned(tokens(1, length), cache=caches[0]), plain(tokens(1, length), cache=caches[1]), 1e-4)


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
        ("llama", "8-bit", {"model_type": "qwen2"}),
        ("qwen3", "4-bit", {"tie_word_embeddings": True, "rope_scaling": YARN}),
    ],
)
def test_the_native_step_agrees_with_the_model_on_a_batch_of_unequal_lengths(kernels, kind, form, config):
    tuned, plain = pair(kernels, tiny_model(kind, **config), form)
    forward = native_forward(tuned, kernels)
    ours, theirs = ([make_prompt_cache(plain) for _ in range(3)] for _ in range(2))
    for row, length in enumerate((1, 70, 254)):  # The last then outgrows its buffers.
        assert_close(forward(tokens(1, length), [ours[row]]), plain(tokens(1, length), cache=theirs[row]))
    for step in (tokens(3, 1), tokens(3, 4), tokens(3, 1, seed=1)):
        expected = mx.concatenate([plain(step[row : row + 1], cache=theirs[row]) for row in range(3)])
        assert_close(forward(step, ours), expected)
    for mine, other in zip(ours[2], theirs[2], strict=True):
        assert mine.offset == other.offset
        assert_close(mx.stack(mine.keys_and_values()), mx.stack(other.keys_and_values()))


@pytest.mark.parametrize("form", ["bfloat16", "4-bit"])
def test_logits_do_not_depend_on_chunking_or_on_the_batch(kernels, form):
    model, _ = pair(kernels, tiny_model("qwen3"), form)
    forward = native_forward(model, kernels)
    prompt, step = tokens(1, 150), tokens(25, 1)
    whole, pieces = make_prompt_cache(model), make_prompt_cache(model)
    forward(prompt, [whole])
    for piece in mx.split(prompt, [1, 6, 63, 65, 140], axis=1):
        forward(piece, [pieces])
    others = [make_prompt_cache(model) for _ in range(24)]
    assert mx.array_equal(forward(step[:1], [whole])[0], forward(step, [pieces, *others])[0])


def test_arrays_that_a_cache_was_given_are_never_written_to(fastest):
    model, _ = pair(fastest, tiny_model())
    forward = native_forward(model, fastest)
    first, second = make_prompt_cache(model), make_prompt_cache(model)
    forward(tokens(1, 20), [first])
    before = np.array(first[0].keys)
    for source, borrower in zip(first, second, strict=True):
        borrower.keys, borrower.values, borrower.offset = source.keys, source.values, 10
    forward(tokens(1, 5), [second])
    assert np.array_equal(before, np.array(first[0].keys))
    assert not np.array_equal(before, np.array(second[0].keys))


def test_room_that_was_reserved_is_kept_and_filled_in_place(fastest):
    model, _ = pair(fastest, tiny_model())
    forward, caches = native_forward(model, fastest), make_prompt_cache(model)
    caches[0].keys, caches[0].values = mx.zeros((1, 2, 1024, 32)), mx.zeros((1, 2, 1024, 32))
    forward(tokens(1, 1), [caches])
    place = address(caches[0].keys)
    forward(tokens(1, 300), [caches])
    assert (address(caches[0].keys), caches[0].keys.shape[2]) == (place, 1024)


def test_restored_state_is_copied_once_and_the_cache_is_left_as_it_was(fastest):
    model, _ = pair(fastest, tiny_model())
    forward, layout = native_forward(model, fastest), Layout(model, 16)
    state, tier = layout.new_state(), RamTier(layout, "setup")
    forward(tokens(1, 300), [state.caches])
    state.computed = 300
    chain = Chain(pack(range(300)))
    entries = [*chain.blocks, chain.checkpoint(300)]
    tier.release(state, entries)

    def go_on(token):
        state = tier.restore([entry.key for entry in entries], reserved=700)
        place = address(state.caches[0].keys)
        state.reserve(700)
        logits = forward(mx.array([[token] * 5]), [state.caches]).tolist()
        assert (address(state.caches[0].keys), state.capacity) == (place, 768)
        return logits

    assert go_on(40) != go_on(41)
    assert go_on(40) == go_on(40)


def test_the_native_step_refuses_what_it_would_read_past(fastest):
    model, _ = pair(fastest, tiny_model())
    forward, caches = native_forward(model, fastest), make_prompt_cache(model)
    with pytest.raises(ValueError, match=f"below {VOCABULARY}"):
        forward(mx.array([[VOCABULARY]]), [caches])
    with pytest.raises(ValueError, match="needs 2 caches"):
        forward(tokens(2, 1), [caches])
    with pytest.raises(TypeError, match="QuantizedKVCache"):
        forward(tokens(1, 1), [[cache.to_quantized(32) for cache in caches]])


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("gemma3_text", {}),
        ("llama", {"rope_traditional": True}),
        ("llama", {"intermediate_size": 72}),
        ("llama", {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 8}),
    ],
)
def test_the_native_step_declines_a_model_that_it_would_get_wrong(fastest, kind, config):
    assert native_forward(pair(fastest, tiny_model(kind, **config))[0], fastest) is None


def test_an_adapter_is_applied_by_the_generic_path(fastest):
    models = [stored_as(load_model(tiny_model())[0], "bfloat16") for _ in range(2)]
    tuned, plain = (load_adapters(model, tiny_adapter(tiny_model())) for model in models)
    plain.set_dtype(mx.float32)
    tuning.tune(tuned, fastest)
    assert native_forward(tuned, fastest) is None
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
