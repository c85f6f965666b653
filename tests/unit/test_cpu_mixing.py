"""Native attention and linear attention, against the mlx-lm functions that they replace."""

import mlx.core as mx
import pytest
from mlx_lm.models import base
from mlx_lm.models.cache import KVCache, QuantizedKVCache

from lungfish.device import device_kind
from lungfish.engine import patches
from lungfish.engine.backends.cpu.mixing import NativeAttention, NativeDeltaRule

pytestmark = pytest.mark.skipif(device_kind() != "cpu", reason="these are about the CPU back end")


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(0)


def never(*_):
    raise AssertionError("this was left to mlx-lm")


def assert_close(got, expected):
    assert got.shape == expected.shape
    assert mx.abs(got - expected).max() <= 1e-5 * mx.abs(expected).max()


@pytest.mark.parametrize("bits", [4, 8, None])
@pytest.mark.parametrize(("sequences", "query_heads", "kv_heads"), [(1, 6, 2), (2, 2, 1)])
def test_attention_over_a_cache_agrees_with_mlx(kernels, bits, sequences, query_heads, kv_heads):
    cache = QuantizedKVCache(32, bits) if bits else KVCache()
    for length in (1, 130, 1, 5):
        queries = 3 * mx.random.normal((sequences, query_heads, length, 64))
        keys, values = cache.update_and_fetch(*mx.random.normal((2, sequences, kv_heads, length, 64)))
        arguments = keys, values, cache, 0.125, "causal" if length > 1 else None
        got = NativeAttention(kernels, never)(queries, *arguments)
        assert_close(got, base.scaled_dot_product_attention(queries, *arguments))


@pytest.mark.parametrize("heads", [2, 20, 40])
def test_threads_that_share_a_long_context_get_the_bits_of_a_chunk(kernels, heads):
    queries, (keys, values) = mx.random.normal((1, heads, 70, 16)), mx.random.normal((2, 1, 1, 9000, 16))
    rest = keys, values, None, 0.5, "causal"
    chunk, last = (NativeAttention(kernels, never)(it, *rest) for it in (queries, queries[:, :, -1:]))
    assert_close(last, base.scaled_dot_product_attention(queries[:, :, -1:], *rest))
    assert mx.array_equal(last, chunk[:, :, -1:])


def test_attention_reads_keys_that_lie_in_another_order(kernels):
    queries, keys, values = mx.random.normal((3, 1, 9, 2, 24)).swapaxes(2, 3)
    arguments = queries, keys, values, None, 0.2, "causal"
    assert_close(NativeAttention(kernels, never)(*arguments), base.scaled_dot_product_attention(*arguments))


@pytest.mark.parametrize(
    "change",
    [
        {"mask": None},
        {"mask": base.create_causal_mask(4, window_size=2)},
        {"sinks": mx.ones(2)},
        {"values": mx.ones((1, 2, 4, 16))},
        {"keys": mx.ones((1, 2, 4, 32), mx.bfloat16)},
    ],
    ids=["not causal", "a window", "sinks", "narrower values", "half precision"],
)
def test_other_attention_is_left_to_mlx(kernels, change):
    x = mx.ones((1, 2, 4, 32))
    arguments = {"queries": x, "keys": x, "values": x, "cache": None, "scale": 1.0, "mask": "causal"}
    assert NativeAttention(kernels, lambda *_: "mlx")(**arguments | change) == "mlx"


@pytest.mark.parametrize("length", [1, 20])
def test_the_delta_rule_agrees_with_mlx_lm_and_leaves_the_old_state_alone(kernels, length):
    q, k = mx.random.normal((2, 2, length, 2, 32)) / 32**0.5
    g, beta = mx.random.uniform(shape=(2, 2, length, 4))
    arguments = q, k, mx.random.normal((2, length, 4, 16)), g, beta, mx.random.normal((2, 4, 16, 32))
    got = NativeDeltaRule(kernels, never)(*arguments)
    for ours, theirs in zip(got, patches.PLAIN_DELTA_RULE(*arguments), strict=True):
        assert_close(ours, theirs)
    assert NativeDeltaRule(kernels, lambda *_: "mlx")(*arguments, mx.ones((2, length), mx.bool_)) == "mlx"
