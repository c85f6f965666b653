"""Footprints against what real models hold."""

import json
import subprocess
import sys
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx_lm.models.cache import ConcatenateKVCache
from mlx_lm.utils import load_model

from lungfish import build
from lungfish.engine.arrays import nbytes, on_cpu
from lungfish.engine.calibration import WarmUp, measure_footprint
from lungfish.engine.forward.batch import Batch
from lungfish.engine.forward.plain import PlainForward
from lungfish.engine.measure import Gauge, is_out_of_memory
from lungfish.engine.state import Layout
from lungfish.errors import StartupError
from lungfish.memory.fitting import FUSING_CHUNKS
from lungfish.memory.geometry import UnknownGeometryError, context_limit, context_within, rough_footprint
from lungfish.messages.control import Share
from lungfish.settings import Settings
from tests.support.engine import TunedBackend, live_bytes, prepared, text
from tests.support.models import KINDS, tiny_model

MIB, GIB = 2**20, 2**30


def prefill(loaded, chunks):
    """The state after those chunks, and the cost of the last."""
    state = loaded.layout.new_state()
    state.reserve(sum(chunks))
    for chunk in chunks:
        with loaded.gauge.chunk(loaded.model, [state], GIB) as cost:
            mx.eval(loaded.forward(Batch.of([(state, text(chunk))], wants_logits=False)).state)
        state.commit(chunk)
    return state, cost


@pytest.mark.parametrize(
    ("kind", "kv_bits"),
    [*((kind, 16) for kind in ("llama", "qwen3_moe", "nemotron_h", "gemma3_text", "deepseek_v3")), ("llama", 4)],
)
def test_the_estimate_covers_a_longer_chunk_and_context_than_were_measured(kind, kv_bits):
    loaded = prepared(tiny_model(kind), kv_bits=kv_bits)
    before = live_bytes()
    state, cost = prefill(loaded, [448] * 6)
    footprint = loaded.footprint
    assert cost.peak <= footprint.prefill(448, state.computed) <= 1.3 * cost.peak
    # The process's own count, which a view of a larger buffer cannot fool.
    arrays = footprint.model_copy(update={"host_per_token": 0}).state(state.computed)
    assert arrays == pytest.approx(mx.get_active_memory() - before, abs=footprint.padding * 2)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5", "qwen3_5_moe"])
def test_the_estimate_for_a_back_ends_own_ops_is_within_15_percent(kind):
    loaded = prepared(tiny_model(kind, intermediate_size=2048, moe_intermediate_size=1024), TunedBackend)
    state, cost = prefill(loaded, [448] * 6)
    assert cost.peak <= loaded.footprint.prefill(448, state.computed) <= 1.15 * cost.peak


def test_the_ledger_covers_windows_that_grow_for_a_long_chunk_and_then_slide():
    shape = {"sliding_window": 100, "num_hidden_layers": 6, "sliding_window_pattern": 6, "head_dim": 128}
    loaded = prepared(tiny_model("gemma4_text", num_kv_shared_layers=0, **shape), TunedBackend)
    footprint, before, state = loaded.footprint, live_bytes(), loaded.layout.new_state()
    state.reserve(reserved := 2048)
    for chunk in (1024, 1, 200, 55, 1, 300, 256, 1):
        mx.reset_peak_memory()
        mx.eval(loaded.forward(Batch.of([(state, text(chunk))], wants_logits=False)).state)
        state.commit(chunk)
        planned = footprint.state(reserved) + footprint.prefill(chunk, state.computed)
        assert mx.get_peak_memory() - before <= planned <= 2 * (mx.get_peak_memory() - before), chunk
        assert live_bytes() - before <= footprint.state(reserved)


@pytest.mark.parametrize(("kind", "kv_bits"), [*((kind, 16) for kind in KINDS), ("gpt_oss", 8), ("deepseek_v3", 8)])
def test_config_json_alone_gives_the_state_that_the_model_has(kind, kv_bits):
    model, _ = load_model(tiny_model(kind))
    layout = Layout(model, kv_bits)
    state = layout.new_state()
    state.reserve(256)
    model(mx.array([text(256)]), cache=state.caches())
    rough = rough_footprint(json.loads((tiny_model(kind) / "config.json").read_text()), 0, kv_bits)
    assert rough.state(256) == nbytes(state.arrays()) - nbytes(state.snapshot_arrays()) + nbytes(state.capture().arrays)


def test_config_json_gives_the_context_that_a_ceiling_leaves():
    language = {"num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
    config = {"text_config": language | {"head_dim": 128, "max_position_embeddings": 262144}}  # 96 KiB a token.
    assert context_within(config, rough_footprint(config, 16 * GIB, 16), 15 * GIB) == 0
    assert 75_000 < context_within(config, rough_footprint(config, 16 * GIB, 16), 24 * GIB) < 8 * GIB / (96 * 1024)
    assert 135_000 < context_within(config, rough_footprint(config, 16 * GIB, 8), 24 * GIB) < 8 * GIB / (51 * 1024)
    assert context_within(config, rough_footprint(config, 16 * GIB, 16), 96 * GIB) == 262144
    with pytest.raises(UnknownGeometryError):
        rough_footprint({"model_type": "other"}, GIB)


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ({"max_position_embeddings": 8192}, 8192),
        ({"text_config": {"max_position_embeddings": 262144}}, 262144),
        ({"n_positions": 1024}, 1024),
        ({}, 32768),
        (
            {
                "max_position_embeddings": 40960,
                "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
            },
            131072,
        ),
    ],
)
def test_the_context_limit_is_read_as_models_state_it(config, limit):
    assert context_limit(config) == limit


def test_judging_a_config_does_not_import_mlx():
    code = "import sys, lungfish.memory.geometry; sys.exit('mlx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_cache_of_an_unknown_kind_is_sized_by_measuring_it():
    loaded = prepared(tiny_model("llama"))
    model, _ = load_model(tiny_model("llama"))
    model.make_cache = lambda: [ConcatenateKVCache() for _ in model.layers]
    layout = Layout(model)
    forward = PlainForward(model)
    footprint = WarmUp(loaded.gauge, model, forward, layout, loaded.vocabulary, loaded.context_limit).footprint()
    state, cost = prefill(replace(loaded, model=model, layout=layout, forward=forward), [256] * 8)
    assert layout.kv_per_token == 0
    assert nbytes(state.snapshot_arrays()) <= footprint.state(2048) <= 1.2 * nbytes(state.snapshot_arrays())
    assert cost.peak <= footprint.prefill(256, 2048)


@pytest.mark.parametrize(("fused_from", "found"), [(300, 302), (350, 402), (10**6, 2**31)])
def test_no_scores_are_reserved_for_chunks_that_a_fused_kernel_takes(monkeypatch, fused_from, found):
    loaded, unfused = prepared(tiny_model("llama")), mx.fast.scaled_dot_product_attention

    def attention(queries, *arguments, **options):
        return 2 * queries if queries.shape[2] >= fused_from else unfused(queries, *arguments, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)
    monkeypatch.setitem(FUSING_CHUNKS, loaded.gauge.device, (302, 402))
    loaded = replace(loaded, forward=PlainForward(loaded.model))
    footprint = WarmUp(loaded.gauge, loaded.model, loaded.forward, loaded.layout, loaded.vocabulary, 1500).footprint()
    assert footprint.scored_tokens == found
    for chunk in (290, 900):
        state, cost = prefill(loaded, [900, chunk])
        assert cost.peak <= footprint.prefill(chunk, state.computed)
    alone, shared = (footprint.prefill(2048, 100_000, prompts) for prompts in (1, 8))
    assert (alone < shared / 3) == (found < 2048)


def test_a_warm_up_is_remembered_unless_its_record_is_damaged_or_from_other_code(tmp_path, monkeypatch):
    loaded = prepared(tiny_model("llama"))
    gauge, warm_ups = Gauge(Settings(model=loaded.spec, home=tmp_path)), []

    def warm_up():
        warm_ups.append(WarmUp(gauge, loaded.model, loaded.forward, loaded.layout, loaded.vocabulary, 1000))
        return warm_ups[-1]

    def measures(path="plain"):
        warm_ups.clear()
        assert measure_footprint(gauge, warm_up, loaded.setup, path, loaded.vocabulary).scores_per_pair
        return bool(warm_ups)

    assert [measures(), measures()] == [True, False]
    next(tmp_path.glob("footprints/*")).write_text('{"conditions": ')
    assert [measures(), measures()] == [True, False]
    monkeypatch.setattr(build, "build_id", lambda: "another")
    assert [measures(), measures(), measures("other kernels")] == [True, False, True]


@pytest.mark.parametrize(
    ("error", "is_memory"),
    [
        (MemoryError(), True),
        (RuntimeError("[malloc] Unable to allocate 1024 bytes."), True),
        (RuntimeError("[metal::malloc] Resource limit (499000) exceeded."), True),
        (RuntimeError("cudaMallocAsync(&data, size, stream) failed: out of memory"), True),
        (RuntimeError("cudaGraphLaunch(graph_exec, stream_) failed: an illegal memory access was encountered"), False),
        (ValueError("the grammar has no rule named 'out of memory'"), False),
    ],
)
def test_running_out_of_memory_is_told_from_other_errors(error, is_memory):
    assert is_out_of_memory(error) == is_memory


@pytest.mark.skipif(not on_cpu(), reason="a GPU's allocator raises by itself")
def test_a_chunk_that_the_system_has_no_room_for_raises_before_mlx_would_crash():
    loaded = prepared(tiny_model("llama"))
    with pytest.raises(MemoryError, match="refused"):
        loaded.gauge.chunk(loaded.model, [loaded.layout.new_state()], 2**62)


@pytest.mark.skipif(not on_cpu(), reason="only on CPU does the whole process count")
def test_lasting_growth_outside_mlx_is_reported_and_a_passing_copy_is_not(tmp_path):
    gauge = Gauge(Settings(model=prepared(tiny_model("llama")).spec, home=tmp_path))
    gauge.release()
    gauge.plan_for(gauge.resident() + gauge.pool + 8 * MIB)
    gauge.reading()
    tables = b"x" * (40 * MIB)
    first, *_, last = (gauge.reading().unplanned for _ in range(5))
    assert (first, last) == (0, pytest.approx(32 * MIB, abs=4 * MIB))
    del tables
    assert gauge.reading().unplanned == 0


def test_a_starting_runner_keeps_to_its_share_and_names_the_flag_that_set_it(tmp_path):
    spec = prepared(tiny_model("llama")).spec
    settings = Settings(model=spec, home=tmp_path)
    resident = Gauge(settings).resident()
    gauge = Gauge(settings, Share(size=resident + 20 * MIB))
    assert 0 < gauge.make_room(spec) < 24 * MIB
    assert 0 < gauge.room() < 24 * MIB
    with pytest.raises(StartupError, match=r"For its weights, .* share under --replicas. Lower --replicas"):
        Gauge(settings, Share(size=resident // 2, flag="--replicas")).make_room(spec)


def test_a_decode_step_with_large_layers_limits_its_run_ahead_and_gives_the_same_logits():
    loaded = prepared(tiny_model("gemma3_text"))

    def step(layer_bytes):
        state, _ = prefill(loaded, [40])
        footprint = loaded.footprint.model_copy(update={"layer_per_sequence": layer_bytes})
        with loaded.gauge.decode(loaded.model, footprint, [state], 1) as limiter:
            logits = loaded.forward(Batch.of([(state, [65])])).logits
        return limiter and limiter.layers, logits.tolist()

    (unlimited, expected), (layers, logits) = step(MIB), step(GIB)
    assert (unlimited, layers, logits) == (None, len(loaded.model.layers), expected)


def test_a_chunk_tells_recurrent_layers_from_attention():
    loaded = prepared(tiny_model("nemotron_h"))
    (_, near), (_, far) = (prefill(loaded, [100] * chunks) for chunks in (2, 22))
    scores = 4 * mx.float32.size * 100 * 2000
    assert near.recurrent > near.peak / 2
    assert far.recurrent == pytest.approx(near.recurrent, rel=0.3)
    assert (far.peak - far.recurrent) - (near.peak - near.recurrent) == pytest.approx(scores, rel=0.15)
