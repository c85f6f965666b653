"""An error that MLX reports late never becomes a token, or state that is kept."""

import math
import os
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx import nn
from mlx_lm.models.switch_layers import SwitchLinear

from lungfish.cache.chain import Chain
from lungfish.engine.backends.cpu import tuning
from lungfish.engine.backends.cpu.mixing import NativeAttention, NativeDeltaRule
from lungfish.engine.commands import Engine
from lungfish.engine.forward.batch import Batch, Forward
from lungfish.engine.forward.checking import Checker
from lungfish.messages.runner import Save
from lungfish.tokens import pack
from tests.support.engine import Driver, PlainBackend, TunedBackend, fastest_kernels, prepared, text
from tests.support.models import tiny_model

pytestmark = pytest.mark.skipif(mx.default_device().type != mx.cpu, reason="a GPU reads files before it returns")
CAUSE = "Unable to read"


@pytest.fixture
def spoil(tmp_path):
    """Makes an array depend on a file that is cut short before MLX's reader gets to it."""

    def spoiled(array):
        file = str(tmp_path / "zeros.safetensors")
        mx.save_safetensors(file, {"zeros": mx.zeros(4096)})
        zeros = mx.load(file)["zeros"]
        os.truncate(file, 100)
        slow = mx.ones((400, 400))
        result = array + ((slow @ slow).sum() * 0 + zeros[0]).astype(array.dtype)
        mx.async_eval(result)
        return result

    return spoiled


class Spoiling(Forward):
    """Spoils the inputs or the logits of the step that starts at `position`."""

    def __init__(self, forward, spoil, position, what):
        self.steps, self._forward, self._spoil, self._position, self._what = (
            forward.steps,
            forward,
            spoil,
            position,
            what,
        )

    def compute(self, batch, tap):
        due = batch.rows[0].state.computed == self._position
        if due and self._what == "inputs":
            batch = Batch(self._spoil(batch.inputs) % 100, batch.rows)
        output = self._forward.compute(batch, tap)
        return replace(output, logits=self._spoil(output.logits)) if due and self._what == "logits" else output


@pytest.mark.parametrize("backend", [PlainBackend, TunedBackend])
@pytest.mark.parametrize("pipelined", [True, False])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "logprobs": 2}])
@pytest.mark.parametrize(("position", "what"), [(0, "inputs"), (12, "inputs"), (12, "logits"), (14, "logits")])
def test_a_step_that_fails_on_the_device_ends_the_runner_before_its_token_is_sent(
    spoil, backend, pipelined, sampling, position, what
):
    driver = Driver(tiny_model("qwen3_5"), backend=backend, pipelined=pipelined)
    driver.engine = Engine(
        replace(driver.loaded, forward=Spoiling(driver.loaded.forward, spoil, position, what)), False
    )
    driver.engine.connect(driver.hear)
    reply = driver.start(text(10), 6, **sampling)
    with pytest.raises(RuntimeError, match=CAUSE):
        driver.finish()
    assert reply.end is None
    assert reply.computed <= position
    assert len(reply.tokens) <= max(0, position - 9)


def test_an_error_that_only_the_back_end_knows_of_stops_a_chunk_and_a_step():
    class Faulty(PlainBackend):
        left = math.inf

        def raise_errors(self):
            self.left -= 1
            if self.left < 0:
                raise RuntimeError("an illegal memory access was encountered")

    for good, tokens in ((0, 0), (3, 2)):
        driver = Driver(tiny_model(), backend=Faulty)
        driver.loaded.backend.left = good
        reply = driver.start(text(10))
        with pytest.raises(RuntimeError, match="illegal"):
            driver.finish()
        assert (len(reply.tokens), bool(reply.computed)) == (tokens, bool(good))


def test_state_that_failed_is_not_sent_to_the_disk(spoil):
    driver, sent = Driver(tiny_model()), []
    reply = driver.start(text(300), 1)
    driver.finish()
    driver.engine.save_to(sent.append)
    [cache, _] = driver.engine.loop.sequences[reply.attempt].state.caches()
    cache.keys = spoil(cache.keys)
    with pytest.raises(RuntimeError, match=CAUSE):
        driver.engine.obey(Save(entry=Chain(pack(reply.prompt)).blocks[0], attempt=reply.attempt))
    assert sent == []


def test_a_way_that_fails_on_the_device_does_not_pass_the_check(spoil):
    loaded = prepared(tiny_model())
    checker = Checker(loaded.model, loaded.layout, loaded.vocabulary, loaded.dtype, 1000, 2**30)
    assert CAUSE in checker.flaw(Spoiling(loaded.forward, spoil, 6, "logits"))


def test_no_kernel_inside_mlx_lms_model_computes_on_what_failed(spoil):
    kernels, model = fastest_kernels(), nn.Sequential(nn.Linear(32, 8), SwitchLinear(32, 8, 2))
    model.set_dtype(mx.bfloat16)
    tuning.tune(model, kernels)
    x, gates = mx.ones((1, 2, 2, 32)), mx.ones((1, 2, 2))
    for call in (
        lambda: model.layers[0](spoil(x)),
        lambda: model.layers[1](spoil(x), mx.array([[0, 1]])),
        lambda: model.layers[1](x, spoil(mx.array([[0, 1]]))),
        lambda: NativeAttention(kernels, None)(x, spoil(x), x, None, 1.0, "causal"),
        lambda: NativeDeltaRule(kernels, None)(x, x, x, gates, gates, spoil(mx.ones((1, 2, 32, 32)))),
    ):
        with pytest.raises(RuntimeError, match=CAUSE):
            call()
