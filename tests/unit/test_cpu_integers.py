"""Products with 4-bit and 8-bit weights, in every build of the kernels that this processor runs."""

import ctypes
import mmap
import sys

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn

from lungfish.engine.architecture.weights import Linear
from lungfish.engine.arrays import float_rows, to_host
from lungfish.engine.backends.cpu import tuning
from lungfish.engine.backends.cpu.matrices import address, matrix_of

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or mx.default_device().type != mx.cpu, reason="the kernels serve MLX's Linux CPU build"
)

FORMS = {
    "4-bit by 32": (mx.float32, 32, 4, "affine"),
    "4-bit by 64": (mx.bfloat16, 64, 4, "affine"),
    "4-bit by 128": (mx.float16, 128, 4, "affine"),
    "8-bit by 32": (mx.bfloat16, 32, 8, "affine"),
    "8-bit by 64": (mx.float16, 64, 8, "affine"),
    "8-bit by 128": (mx.float32, 128, 8, "affine"),
    "mxfp4": (mx.bfloat16, 32, 4, "mxfp4"),
}
each_form = pytest.mark.parametrize("form", FORMS)


def tuned_layer(kernels, form, rows, groups):
    dtype, group_size, bits, mode = FORMS[form]
    random = np.random.default_rng(0)
    layer = nn.Linear(groups * group_size, rows)
    spreads = np.repeat(random.uniform(0.1, 4, (rows, groups)), group_size, axis=1)  # So that no two scales are alike.
    layer.weight = mx.array(random.standard_normal(spreads.shape) * spreads, dtype)
    layer = layer.to_quantized(group_size, bits, mode)
    tuning.tune(layer, kernels)
    return layer


def inputs_for(layer, count):
    """With outliers, and a block of zeros."""
    x = np.random.default_rng(count).standard_t(2, (count, Linear.of(layer).columns)).astype(np.float32)
    x[-1, -32:] = 0
    return x


def assert_right(layer, x):
    blocks = x.reshape(-1, 32)
    peaks = np.maximum(np.abs(blocks).max(axis=1, keepdims=True), np.float32(1e-30))
    blocks[np.abs(blocks / peaks * 127 % 1 - 0.5) < 1e-3] = 0  # A tie may go either way.
    rounded = np.rint(blocks / peaks * 127).astype(float) * peaks / 127
    expected = rounded.reshape(x.shape) @ to_host(float_rows(layer, slice(None))).T + to_host(layer.bias)
    assert np.abs(to_host(layer(mx.array(x))) - expected).max() <= 1e-5 * np.abs(expected).max()


@each_form
@pytest.mark.parametrize(("rows", "groups"), [(1, 1), (203, 9), (40, 131)])
def test_a_product_is_that_of_the_weights_and_the_rounded_inputs(kernels, form, rows, groups):
    layer = tuned_layer(kernels, form, rows, groups)
    for count in (1, 2, 3, 4, 5, 6, 7, 50):
        assert_right(layer, inputs_for(layer, count))


@each_form
def test_the_largest_codes_and_inputs_overflow_nothing(kernels, form):
    layer = tuned_layer(kernels, form, 32, 4)
    layer.weight = mx.full(layer.weight.shape, 0x77777777 if form == "mxfp4" else 0xFFFFFFFF, mx.uint32)
    for count in (1, 7):
        for sign in (1, -1):
            assert_right(layer, np.full_like(inputs_for(layer, count), sign))


@each_form
@pytest.mark.parametrize("groups", [9, 131])
def test_a_result_is_the_same_to_the_bit_in_any_batch(kernels, form, groups):
    layer = tuned_layer(kernels, form, 70, groups)
    x = mx.array(inputs_for(layer, 200))  # More than one pass takes.
    whole = layer(x)
    for count in range(1, 14):
        assert mx.array_equal(layer(x[-count:]), whole[-count:])


@pytest.mark.parametrize("wrong", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_own_results_and_no_others(kernels, wrong):
    layer = tuned_layer(kernels, "4-bit by 64", 20, 2)
    x = inputs_for(layer, 3)
    x[1, 40] = wrong
    assert np.isfinite(to_host(layer(mx.array(x)))).sum(axis=1).tolist() == [20, 0, 20]


@each_form
def test_tuning_leaves_weights_and_scales_at_their_size(kernels, form):
    layer = tuned_layer(kernels, form, 16, 2)
    assert layer.scales.dtype == (mx.uint8 if form == "mxfp4" else FORMS[form][0])
    assert tuning.rounds_inputs(layer)


def before_a_guard_page(array):
    """A copy's address, and the memory that holds it."""
    data = bytes(memoryview(array.view(mx.uint8)))
    end = -(-len(data) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, end + mmap.PAGESIZE)
    memory[end - len(data) : end] = data
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address(memory) + end), mmap.PAGESIZE, 0) == 0
    return address(memory) + end - len(data), memory


@each_form
@pytest.mark.parametrize("rows", [32, 37])
def test_nothing_is_read_past_the_end_of_a_matrix(kernels, form, rows):
    layer = tuned_layer(kernels, form, rows, 3)
    linear = Linear.of(layer)
    matrix = matrix_of(linear)
    arrays = {"weights": linear.weight, "scales": linear.scales, "minima": linear.minima, "bias": linear.bias}
    copies = {name: before_a_guard_page(array) for name, array in arrays.items() if array is not None}
    for name, (start, _) in copies.items():
        setattr(matrix, name, start)
    for count in (1, 7):
        x, output = inputs_for(layer, count), np.empty((count, rows), np.float32)
        kernels.library.lf_matmul(matrix, address(x), count, address(output))
        assert np.array_equal(output, to_host(layer(mx.array(x))))
