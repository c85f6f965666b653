"""The start-up check: which mistakes it finds, what it excuses, and what it remembers."""

from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import pytest
from mlx import nn
from mlx_lm.models.cache import RotatingKVCache
from mlx_lm.utils import load_model
from structlog.testing import capture_logs

from lungfish import build
from lungfish.engine import patches
from lungfish.engine.backends.mlx_ops import MlxForward, feed_forward
from lungfish.engine.calibration import WarmUp
from lungfish.engine.forward import timing
from lungfish.engine.forward.batch import Batch
from lungfish.engine.forward.batched import BatchedForward
from lungfish.engine.forward.checking import Checker
from lungfish.engine.forward.plain import PlainForward
from lungfish.engine.forward.replay import Recording
from lungfish.engine.loading import choose_forward
from lungfish.engine.state import Layout
from tests.support.engine import MlxOpsBackend, PlainBackend, TunedBackend, prepared, text
from tests.support.models import VOCABULARY, tiny_model
from tests.support.steps import plain_logits, step


def checker_of(model, dtype=mx.float32, limit=10**5):
    return Checker(model, Layout(model), VOCABULARY, dtype, limit, 2**30)


class Tampering(PlainForward):
    """The plain call, after `tamper` has had its way with each row's caches."""

    def __init__(self, model, tamper):
        super().__init__(model)
        self._tamper = tamper

    def compute(self, batch, tap):
        for row in batch.rows:
            self._tamper(row, row.state.caches())
        return super().compute(batch, tap)


def forgets_recurrent_state(row, caches):
    caches[0].cache = [None, None]


def miscounts_long_chunks(row, caches):
    caches[-1].offset += 9 * (row.length > 64)


def miscounts_drafts(row, caches):
    caches[-1].offset -= 2 * (row.length == 3)


def empties_a_wrapped_window(row, caches):
    for cache in caches:
        if isinstance(cache, RotatingKVCache) and cache.offset > cache.max_size:
            cache.values = mx.zeros_like(cache.values)


@pytest.mark.parametrize(
    ("kind", "config", "tamper", "found"),
    [
        ("qwen3_5", {}, forgets_recurrent_state, "layer 0 is off"),
        ("llama", {}, miscounts_long_chunks, "layer 1 is off"),
        ("llama", {}, miscounts_drafts, "layer 1 is off"),
        ("gemma3_text", {"sliding_window": 1024}, empties_a_wrapped_window, "layer 0 is off"),
    ],
)
def test_a_mistake_in_one_layer_or_one_kind_of_step_is_found(kind, config, tamper, found):
    model, _ = load_model(tiny_model(kind, **config))
    checker = checker_of(model)
    assert checker.flaw(Tampering(model, lambda *_: None)) is None
    assert found in (checker.flaw(Tampering(model, tamper)) or "")


class Garbling(PlainForward):
    """Spoils what the first layer makes of some columns, in rows of some lengths."""

    def __init__(self, model, lengths, columns):
        super().__init__(model)
        self._lengths, self._columns = lengths, columns

    def compute(self, batch, tap):
        def garble(layer, first, stream):
            if layer == 0 and len(stream) in self._lengths:
                stream = mx.array(stream)
                stream[self._columns] *= -1
            return tap(layer, first, stream)

        return super().compute(batch, garble)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize(
    ("lengths", "columns", "found"),
    [
        (range(2, 9), slice(1, None), "a few tokens"),
        (range(9, 17), slice(None), "a short chunk"),
        (range(17, 65), slice(None), "a short chunk"),
        (range(65, 999), slice(32, None), "second half of a long chunk"),
    ],
)
def test_a_mistake_in_part_of_a_step_or_in_one_size_of_step_is_found(kind, lengths, columns, found):
    model, _ = load_model(tiny_model(kind))
    assert found in (checker_of(model).flaw(Garbling(model, lengths, columns)) or "")


def test_without_experts_a_mistake_in_every_third_token_is_found():
    model, _ = load_model(tiny_model("qwen3_5"))
    assert "long chunk" in (checker_of(model).flaw(Garbling(model, range(65, 999), slice(0, None, 3))) or "")


def test_running_out_of_memory_is_no_disagreement():
    def exhausts(*_):
        raise MemoryError

    model, _ = load_model(tiny_model())
    with pytest.raises(MemoryError):
        checker_of(model).flaw(Tampering(model, exhausts))


def test_inputs_that_are_rounded_to_8_bits_get_the_tolerance_of_half_precision():
    model, other = (load_model(tiny_model())[0] for _ in range(2))
    rounding = Checker(model, Layout(model), VOCABULARY, mx.float32, 100, 2**30, rounds_inputs=True)
    for projection in (other.layers[0].self_attn.o_proj, other.layers[0].mlp.down_proj):
        projection.weight *= 1.04
    assert rounding.flaw(PlainForward(other)) is None
    assert "layer 0 is off" in checker_of(model, limit=100).flaw(PlainForward(other))
    assert "layer 0 is off" in rounding.flaw(Garbling(model, range(2, 9), slice(1, None)))


def test_rounding_that_changes_experts_all_through_a_deep_model_is_excused():
    def in_bfloat16():
        model, _ = load_model(tiny_model("gpt_oss", num_hidden_layers=36, num_local_experts=32, num_experts_per_tok=4))
        model.set_dtype(mx.bfloat16)
        nn.quantize(model, 32, 8)
        return model

    model, other = in_bfloat16(), in_bfloat16()
    for layer in other.layers:
        layer.post_attention_layernorm.weight *= 1 + mx.finfo(mx.bfloat16).eps  # Another last bit.
    ours, theirs = (plain_logits(it, text(30))[:, 32:127].astype(mx.float32) for it in (model, other))
    assert mx.max(mx.linalg.norm(ours - theirs, axis=1) / mx.linalg.norm(ours, axis=1)) > 0.2
    assert checker_of(model, mx.bfloat16).flaw(PlainForward(other)) is None


@pytest.mark.parametrize("limit", [16, 100, 300])
def test_no_probe_passes_the_models_limit(limit):
    reached = []
    loaded = prepared(tiny_model("gemma3_text"))
    forward = Tampering(loaded.model, lambda row, _: reached.append(row.state.computed + row.length))
    assert checker_of(loaded.model, limit=limit).flaw(forward) is None
    WarmUp(loaded.gauge, loaded.model, forward, loaded.layout, VOCABULARY, limit).footprint()
    assert limit // 2 < max(reached) <= limit


def test_a_sequence_cannot_step_past_a_table_of_positions():
    model = prepared(tiny_model()).model
    state = Layout(model, positions=8).new_state()
    step(PlainForward(model), (state, text(8)))
    with pytest.raises(ValueError, match="has 8 positions"):
        PlainForward(model)(Batch.of([(state, [1])]))


class SwapsQueriesNorm(TunedBackend):
    def program(self, decoder):
        *earlier, (mixer, mlp) = decoder.layers
        swapped = replace(mixer, body=replace(mixer.body, query_norm=mixer.body.key_norm))
        return super().program(replace(decoder, layers=[*earlier, (swapped, mlp)]))


def test_a_back_ends_ops_are_used_only_if_they_agree_and_a_pass_holds_for_one_build(tmp_path, monkeypatch):
    loaded = prepared(tiny_model("qwen3_5"), TunedBackend)

    def steps(backend):
        return choose_forward(
            loaded.model, loaded.layout, backend, checker_of(loaded.model), tmp_path, 999, 2**30
        ).steps

    with capture_logs() as logs:
        assert steps(SwapsQueriesNorm()) == "batched"
    assert "layer 1 is off by" in logs[0]["reason"]
    assert steps(TunedBackend()) == "fast"
    assert steps(SwapsQueriesNorm()) == "fast"  # It is not checked again.
    monkeypatch.setattr(build, "build_id", lambda: "another")
    assert steps(SwapsQueriesNorm()) == "batched"


@pytest.mark.parametrize(
    ("costs", "expected"), [({1: 0.5, 4: 0.5}, "fast"), ({1: 1.2, 4: 0.5}, "batched"), ({1: 0.5, 4: 1.2}, "batched")]
)
def test_mlxs_ops_are_kept_unless_they_lose_a_timing_which_is_done_once(costs, expected, tmp_path, monkeypatch):
    """On this clock a step of mlx-lm's takes a second, and one on MLX's ops what `costs` gives for its batch."""
    model, _ = load_model(tiny_model())
    clock = [0.0]

    def spending(compute, seconds):
        def slowly(self, batch, tap):
            clock[0] += seconds(len(batch.rows))
            return compute(self, batch, tap)

        return slowly

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(MlxForward, "compute", spending(MlxForward.compute, lambda rows: costs.get(rows, 0)))
    monkeypatch.setattr(BatchedForward, "compute", spending(BatchedForward.compute, lambda rows: 1))

    def steps():
        checker = checker_of(model, limit=20)
        return choose_forward(model, Layout(model), MlxOpsBackend(), checker, tmp_path, 999, 2**30).steps

    assert steps() == expected
    clock[0] = 0
    assert (steps(), clock[0]) == (expected, 0)


def test_a_timing_has_only_as_many_streams_as_memory_holds():
    model, _ = load_model(tiny_model())
    layout, forward = Layout(model), PlainForward(model)
    found = timing.speed_ups(forward, forward, layout, False, 999, room=9 * 256 * layout.kv_per_token)
    assert list(found) == ["batch of 1", "batch of 2"]


def test_mlxs_ops_are_not_used_if_they_disagree(tmp_path, monkeypatch):
    model, _ = load_model(tiny_model())
    monkeypatch.setattr(feed_forward, "_swiglu", mx.multiply)
    checker = checker_of(model, limit=20)
    assert choose_forward(model, Layout(model), MlxOpsBackend(), checker, tmp_path, 999, 2**30).steps == "batched"
    assert not (tmp_path / "timed").exists()


def test_a_replay_that_leaves_other_state_is_not_used(tmp_path, monkeypatch):
    model, _ = load_model(tiny_model("qwen3_5"))

    def chosen(backend, folder):
        return choose_forward(model, Layout(model), backend, checker_of(model, limit=20), tmp_path / folder, 999, 2**30)

    assert chosen(PlainBackend(), "sound").replays
    monkeypatch.setattr(Recording, "replay", lambda self, kept: None)
    monkeypatch.setattr(MlxForward, "_replay", lambda *arguments: None)
    forward = chosen(MlxOpsBackend(), "unsound")
    assert (forward.steps, forward.replays) == ("batched", False)


def test_a_mixer_that_is_called_by_keyword_is_replayed():
    model, _ = load_model(tiny_model("nemotron_h"))
    block = model.layers[0]
    patches.mix_in(
        block, type("ByKeyword", (), {"__call__": lambda self, x, **rest: x + self.mixer(hidden_states=x, **rest)})
    )
    assert checker_of(model).replay_flaw(PlainForward(model, replays=True)) is None


@pytest.mark.parametrize("kind", ["qwen3_5", "nemotron_h"])
def test_a_replay_in_mlx_lms_code_uses_no_projection(kind, monkeypatch):
    model, _ = load_model(tiny_model(kind))
    forward, states = BatchedForward(model, wide=True, replays=True), [Layout(model).new_state() for _ in range(2)]
    output = forward(replace(Batch.of([(state, text(4)) for state in states]), drafted=True))
    whole = states[0].side_arrays()
    monkeypatch.setattr(nn.Linear, "__call__", lambda *_: pytest.fail("it read the weights"))
    output.replay([2, 4])
    assert not any(map(mx.allclose, states[0].side_arrays(), whole))
    assert all(map(mx.allclose, states[1].side_arrays(), whole))
