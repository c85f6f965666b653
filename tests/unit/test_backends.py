import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.models import base, gated_delta, llama, qwen3_moe
from mlx_lm.utils import load_model
from structlog.testing import capture_logs

from lungfish.device import device_kind
from lungfish.engine.backends import select_backend
from lungfish.engine.backends.cpu import native
from lungfish.engine.backends.cpu.native import thread_count
from lungfish.engine.errors import UnsupportedError
from lungfish.engine.forward.tuned import TunedForward
from lungfish.engine.state import Layout, setup_of
from lungfish.errors import StartupError
from lungfish.settings import ModelSpec, Settings
from tests.support.models import tiny_model
from tests.support.steps import step

pytestmark = pytest.mark.skipif(device_kind() != "cpu", reason="these are about the CPU back end")

IN_A_NEW_PROCESS = """
import os, sys, time
os.environ["OPENBLAS_NUM_THREADS"] = "2"
from lungfish.engine.backends import fast_path_shortfall, select_backend
from lungfish.settings import ModelSpec, Settings
assert fast_path_shortfall() is None
backend = select_backend(Settings(model=ModelSpec(name="m", path="m"), home="home"))
assert "mlx.core" not in sys.modules

import mlx.core as mx, mlx.nn as nn
layer, x = nn.Linear(512, 512, bias=False), mx.random.normal((40, 512))
layer.set_dtype(mx.bfloat16)
by_mlx = x @ layer.weight.astype(mx.float32).T
backend.tune(layer, 0)
assert mx.array_equal(by_mlx, layer(x)), "MLX's float32 products do not go through the kernels"

def spinning():
    states = [open(f"/proc/self/task/{t}/stat").read().rpartition(") ")[2][0] for t in os.listdir("/proc/self/task")]
    return states.count("R") - 1
while spinning():
    time.sleep(0.01)
"""


def settings(**model):
    return Settings(model=ModelSpec(name="tiny", path=tiny_model(), **model), home=Path("unused"))


@pytest.fixture(autouse=True)
def _mlx_lm_is_put_back(monkeypatch):
    """Tuning rebinds these, and other tests take mlx-lm as their reference."""
    for module in (llama, qwen3_moe):
        monkeypatch.setattr(module, "scaled_dot_product_attention", base.scaled_dot_product_attention)
    monkeypatch.setattr(gated_delta, "gated_delta_ops", gated_delta.gated_delta_ops)


def half_precision_model(kind="llama"):
    model, _ = load_model(tiny_model(kind))
    model.set_dtype(mx.bfloat16)
    return model


def tuned(backend, model, kv_bits=16):
    return TunedForward(model, Layout(model, kv_bits), backend.program)


def test_the_kernels_take_over_mlx_products_and_their_threads_sleep_when_idle():
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS], check=True, timeout=120)


def test_tuning_changes_the_compute_path_with_the_dtype_of_state():
    backend, model = select_backend(settings()), half_precision_model()
    assert "float32" not in backend.compute_path
    backend.tune(model, 2**30)
    state = Layout(model).new_state()
    step(tuned(backend, model), (state, [1]))
    assert state.arrays()[0].dtype == mx.float32
    assert "float32" in backend.compute_path
    assert llama.scaled_dot_product_attention is not base.scaled_dot_product_attention


def test_a_model_with_no_room_to_widen_is_left_alone_and_the_log_says_why():
    backend, model = select_backend(settings()), half_precision_model()
    with capture_logs() as logs:
        backend.tune(model, 100)
    assert "--memory-budget" in logs[0]["event"]
    assert model(mx.array([[1]])).dtype == mx.bfloat16
    assert backend.compute_path == "stock MLX"
    with pytest.raises(UnsupportedError, match="not in use"):
        tuned(backend, model)


@pytest.mark.parametrize(("default_bits", "bits", "dtype"), [(8, 16, mx.float32), (16, 8, mx.uint32)])
def test_a_models_own_kv_decides_its_form_and_not_the_default_models(default_bits, bits, dtype):
    backend, model = select_backend(settings(kv_bits=default_bits)), half_precision_model()
    backend.tune(model, 2**30)
    step(tuned(backend, model, bits), (state := Layout(model, bits).new_state(), [1]))
    assert state.arrays()[0].dtype == dtype


@pytest.mark.parametrize("builds", [{}, {"baseline": Path(__file__)}], ids=["not built", "damaged"])
def test_without_kernels_the_model_still_runs_and_the_log_says_how_to_get_them(monkeypatch, builds):
    monkeypatch.setattr(native, "usable_builds", lambda: builds)
    with capture_logs() as logs:
        backend, model = select_backend(settings()), half_precision_model()
        backend.tune(model, 2**30)
    assert "Install a C compiler" in logs[0]["event"]
    assert model(mx.array([[1]])).dtype == mx.bfloat16
    with pytest.raises(UnsupportedError, match="not in use"):
        tuned(backend, model)


def test_without_kernels_experts_are_widened_or_refused_since_mlx_runs_them_only_in_float32(monkeypatch):
    monkeypatch.setattr(native, "usable_builds", dict)
    backend, model = select_backend(settings()), half_precision_model("qwen3_moe")
    with pytest.raises(StartupError, match="only in float32"):
        backend.tune(model, 100)
    backend.tune(model, 2**30)
    assert mx.isfinite(model(mx.array([[1]]))).all()
    assert "float32" in backend.compute_path


def test_with_kernels_turned_off_none_is_loaded_and_state_keeps_its_name_in_the_prompt_cache(monkeypatch):
    def setup_on(backend):
        model = half_precision_model()
        backend.tune(model, 2**30)
        return setup_of(settings().model, Layout(model), model(mx.array([[1]])).dtype)

    with monkeypatch.context() as patch:
        patch.delattr(native, "load")
        backend = select_backend(settings().model_copy(update={"kernels": False}))
        without = setup_on(backend)
    assert backend.mlx_ops
    assert llama.scaled_dot_product_attention is base.scaled_dot_product_attention
    assert without == setup_on(select_backend(settings()))


def test_a_build_is_usable_only_with_all_its_instructions(monkeypatch):
    monkeypatch.setattr(native, "_processor_features", lambda: {"avx2", "avx512f"})
    assert list(native.usable_builds()) == ["baseline"]


def test_a_processor_with_avx512_and_no_vnni_gets_the_build_without_it(monkeypatch):
    if "avx512vnni" not in native.usable_builds():
        pytest.skip("this processor has no VNNI to hide")
    features = native._processor_features() - {"avx512_vnni", "avx_vnni"}
    monkeypatch.setattr(native, "_processor_features", lambda: features)
    assert list(native.usable_builds()) == ["avx512", "avx2", "baseline"]


def test_threads_follow_the_variable_or_else_share_the_cores(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "5")
    assert thread_count(runners=2) == 5
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "many")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert thread_count(runners=10_000) == 1
