"""mlx-vlm's encoders and towers on the CPU back end, against stock MLX in float32."""

import tracemalloc

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten, tree_map
from mlx_vlm.models import gemma4, idefics3, qwen3_5
from mlx_vlm.models.base import ensure_fused_sdpa
from mlx_vlm.models.bert import bert
from mlx_vlm.models.modernbert import modernbert
from mlx_vlm.models.xlm_roberta import xlm_roberta

from lungfish.device import device_kind
from lungfish.engine import patches
from lungfish.engine.backends.cpu import CpuBackend
from lungfish.engine.backends.cpu.encoders import EncoderLinear, Encoders, attention
from lungfish.settings import ModelSpec, Settings
from tests.unit.test_cpu_kernels import FORMATS, stored_as

pytestmark = pytest.mark.skipif(device_kind() != "cpu", reason="these are about the CPU back end")

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(0)


def never(*_, **__):
    raise AssertionError("this was left to MLX")


def assert_close(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert mx.abs(got - expected).max() <= 1e-5 * mx.abs(expected).max()


def padded(lengths):
    return mx.arange(max(lengths)) < mx.array(lengths)[:, None]


def text_encoder(module, **options):
    model = module.Model(module.ModelConfig.from_dict({"model_type": "", "vocab_size": 96, **SIZES, **options}))
    tokens, mask = mx.random.randint(0, 96, (3, 70)), padded([70, 3, 41]).astype(mx.int32)
    return model, lambda: model(tokens, mask).last_hidden_state * mask[..., None]


def smolvlm_tower():
    config = {"model_type": "idefics3", "image_size": 32, "patch_size": 4, **SIZES}
    model, pixels = idefics3.VisionModel(idefics3.VisionConfig.from_dict(config)), mx.random.normal((2, 32, 32, 3))
    return model, lambda: model(pixels)[0]


def qwen_tower(grids):
    sizes = {"depth": 2, "hidden_size": 144, "intermediate_size": 80, "num_heads": 2, "out_hidden_size": 32}
    model = qwen3_5.VisionModel(qwen3_5.VisionConfig(patch_size=4, num_position_embeddings=16, **sizes))
    pixels = mx.random.normal((24, 96))
    return model, lambda: model(pixels, mx.array(grids))[0]


def gemma_tower():
    sizes = {"num_key_value_heads": 2, "head_dim": 32, "patch_size": 4, "position_embedding_size": 16}
    model, pixels = gemma4.VisionModel(gemma4.VisionConfig(**SIZES, **sizes)), mx.random.uniform(shape=(1, 3, 24, 36))
    return model, lambda: model(pixels)


MODELS = {
    "bert": lambda: text_encoder(bert, max_position_embeddings=70),
    "bert with another activation": lambda: text_encoder(bert, max_position_embeddings=70, hidden_act="relu"),
    "bert with heads of 4": lambda: text_encoder(bert, max_position_embeddings=70, num_attention_heads=16),
    "xlm-roberta": lambda: text_encoder(xlm_roberta, max_position_embeddings=72, hidden_act="gelu_new"),
    "modernbert": lambda: text_encoder(modernbert, local_attention=8),
    "smolvlm": smolvlm_tower,
    "qwen": lambda: qwen_tower([[1, 4, 6]]),
    "qwen with two pictures": lambda: qwen_tower([[1, 4, 4], [1, 2, 4]]),
    "gemma": gemma_tower,
}


def weight_bytes(model):
    return sum(array.nbytes for _, array in tree_flatten(model.parameters()))


@pytest.mark.parametrize("with_kernels", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_a_tuned_model_agrees_with_mlx_vlm_in_float32(name, with_kernels):
    model, run = MODELS[name]()
    # Norms start as ones and zeros, which would hide a lost weight or bias.
    stored = tree_map(lambda it: (it + 0.05 * mx.random.normal(it.shape)).astype(mx.bfloat16), model.parameters())
    model.update(tree_map(lambda it: it.astype(mx.float32), stored))
    expected = run()
    mx.eval(expected, model.update(stored).parameters())
    backend = CpuBackend(Settings(model=ModelSpec(name="m", path="m"), home="home", kernels=with_kernels))
    before = weight_bytes(model)
    backend.tune_encoder(model)
    with backend.encoding():
        assert_close(run(), expected)
    assert weight_bytes(model) <= 1.25 * before or not with_kernels
    assert ("native" in backend.compute_path) == with_kernels


@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "smolvlm", "qwen"])
def test_a_known_block_runs_whole_and_leaves_no_scratch(kernels, monkeypatch, name):
    monkeypatch.setitem(SIZES, "intermediate_size", 784)  # More than a panel of weights, and not whole strips.
    model, run = MODELS[name]()
    mx.eval(expected := run())
    encoders = Encoders(kernels)
    encoders.tune(model)
    tracemalloc.start()  # NumPy reports here.
    with encoders.encoding(), patches.around_functions(scaled_dot_product_attention=never):
        assert_close(run(), expected)
        during = tracemalloc.get_traced_memory()[0]
    after = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert during - after > 40_000


def test_mlx_has_its_own_functions_back_after_an_error(kernels):
    before = mx.fast.scaled_dot_product_attention
    with pytest.raises(AssertionError), Encoders(kernels).encoding():
        never(during := mx.fast.scaled_dot_product_attention)
    assert during is not before is mx.fast.scaled_dot_product_attention


@pytest.mark.parametrize("form", ["float32", *(name for name in FORMATS if name != "mixed")])
def test_a_product_agrees_with_mlx_and_is_the_same_in_any_batch(kernels, form):
    model = nn.Sequential(nn.Linear(832, 150))  # More than a panel each way, and not whole strips.
    if form != "float32":
        stored_as(model, form)
    layer, x = model.layers[0], mx.random.normal((263, 832))
    weight = layer.weight
    if "scales" in layer:
        scales, biases = layer.scales, layer.get("biases")
        if layer.mode == "affine":
            scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
        weight = mx.dequantize(weight, scales, biases, layer.group_size, layer.bits, layer.mode)
    Encoders(kernels).tune(model)
    assert isinstance(layer, EncoderLinear)
    assert_close(model(x), x @ weight.astype(mx.float32).T + layer.bias)
    assert mx.array_equal(model(x)[5:7], model(x[5:7]))


def hiding(seen, value):
    return mx.where(seen, 0.0, value)


MASKS = {
    "none": lambda _: None,
    "padding": lambda _: hiding(padded([150, 7]), mx.finfo(mx.float32).min)[:, None, None],
    "padding first": lambda _: hiding(padded([150, 7])[:, ::-1], -mx.inf)[:, None, None],
    "window": lambda queries: hiding(mx.abs(mx.arange(queries)[:, None] // 2 - mx.arange(150)) < 9, -1e9),
    "bias": lambda queries: mx.random.normal((4, queries, 150)).astype(mx.bfloat16),
    "one zero": lambda _: mx.zeros((1, 1, 1, 1)),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("queries", "size"), [(1, 8), (30, 72), (297, 16)])
def test_native_attention_agrees_with_mlx(kernels, mask, queries, size):
    q = 3 * mx.random.normal((2, queries, 4, size)).swapaxes(1, 2)
    k, v = mx.random.normal((2, 2, 150, size)), mx.random.normal((2, 2, size, 150)).swapaxes(2, 3)
    options = {"scale": size**-0.5, "mask": MASKS[mask](queries)}
    got = attention.attend(kernels, never, q, k, v, **options)
    assert_close(got, mx.fast.scaled_dot_product_attention(q, k, v, **options))


def test_a_query_that_sees_no_key_has_a_finite_result(kernels):
    x = mx.random.normal((2, 1, 5, 8))
    for seen in (padded([5, 0])[:, None, None], padded([5, 0, 5, 5, 5])):
        got = attention.attend(kernels, never, x, x, x, scale=1.0, mask=hiding(seen, -mx.inf))
        assert mx.isfinite(got).all()


@pytest.mark.parametrize("mask", [*MASKS, "causal", "boolean"])
@pytest.mark.parametrize("rows", [7, 30])
def test_attention_without_a_kernel_goes_in_slices(monkeypatch, mask, rows):
    monkeypatch.setattr(attention, "SLICE_BYTES", rows * 4 * 150 * 4)
    q, (k, v) = mx.random.normal((2, 4, 20, 12)), mx.random.normal((2, 2, 2, 150, 12))
    others = {"causal": "causal", "boolean": padded([150, 7])[:, None, None]}
    options = {"scale": 0.3, "mask": others[mask] if mask in others else MASKS[mask](20)}

    def plain(part, *arguments, **keywords):
        assert part.shape[0] * part.shape[2] <= rows
        return mx.fast.scaled_dot_product_attention(part, *arguments, **keywords)

    got = attention.attend(None, plain, q, k, v, **options)
    assert_close(got, mx.fast.scaled_dot_product_attention(q, k, v, **options))


def test_attention_is_native_inside_a_function_that_mlx_vlm_compiles(kernels):
    x = mx.random.normal((1, 2, 5, 64))
    expected = mx.fast.scaled_dot_product_attention(x, x, x, scale=0.1)
    with patches.uncompiled():  # Which afterwards restores the other tests' setting.
        mx.enable_compile()
        with Encoders(kernels).encoding():
            assert_close(ensure_fused_sdpa(x, x, x, 0.1), expected)
        mx.disable_compile()


@pytest.mark.parametrize("size", [48, 23])
def test_norms_and_activations_agree_with_mlx(kernels, size):
    x, (weight, bias) = 3 * mx.random.normal((size, 700)).T + 1, mx.random.normal((2, size))
    x[0, :4] = mx.array([0, -40, 40, 1e-20])

    def results():
        activations = [nn.GELU(kind)(x) for kind in ("none", "tanh")]
        norms = [mx.fast.layer_norm(x, *given, 0.1) for given in ((weight, bias), (weight, None), (None, None))]
        return [*activations, *norms, mx.fast.rms_norm(x, weight, 0.1), mx.fast.rms_norm(x, None, eps=0.1)]

    with Encoders(kernels).encoding():
        ours = results()
    for got, expected in zip(ours, results(), strict=True):
        assert mx.allclose(got, expected, rtol=2e-6, atol=2e-6)
