"""The arithmetic of memory: footprints, capacity, the chunk predictor and the fit of a warm-up."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lungfish.errors import StartupError
from lungfish.memory.capacity import (
    MODEST_REPLY,
    STANDARD_RUNNING,
    plan_capacity,
    refusal_for,
    step_peak,
    working_memory,
)
from lungfish.memory.chunks import MIN_CHUNK, SAFETY, ChunkPredictor
from lungfish.memory.fitting import MARGIN, Sample, fit_prefill
from lungfish.messages.footprint import Footprint, WindowLayers
from lungfish.messages.refusal import OverBudget, TooLong
from lungfish.messages.runner import Chunk
from lungfish.settings import ModelSpec, Settings

MIB = 2**20
DENSE = Footprint(weights=200 * MIB, kv_per_token=32 * 1024, scratch_per_token=40_000, scores_per_pair=32)
RECURRENT = Footprint(weights=200 * MIB, kv_per_token=0, snapshot=50 * MIB)

sizes = st.integers(0, 10**5)
curves = st.lists(st.tuples(st.integers(1, 600), sizes), max_size=4, unique_by=lambda point: point[0]).map(
    lambda points: tuple(zip(sorted(at for at, _ in points), sorted(size for _, size in points), strict=True))
)
footprints = st.builds(
    Footprint,
    **dict.fromkeys([name for name, field in Footprint.model_fields.items() if field.annotation is int], sizes),
    windows=st.lists(st.builds(WindowLayers, size=st.integers(1, 4096), per_token=sizes), max_size=2).map(tuple),
    scratch_curve=curves,
    scores_per_pair=st.floats(0, 1000),
)


def plan(footprint, budget, limit=131072, context=None, running=None, checkpoints=False):
    spec = ModelSpec(name="m", path=Path("m"), context=context)
    settings = Settings(model=spec, home=Path(), max_running_requests=running)
    return plan_capacity(footprint, budget, limit, spec, settings, checkpoints)


@given(footprints, st.integers(0, 3000), st.integers(0, 50_000), st.integers(0, 300), st.integers(0, 300))
def test_more_tokens_never_cost_less(footprint, count, context, more, longer):
    assert footprint.state(context) <= footprint.state(context + longer)
    assert footprint.prefill(count, context) <= footprint.prefill(count + more, context + longer)
    assert step_peak(footprint, count + 1, context) <= step_peak(footprint, count + 1 + more, context + longer)
    assert footprint.decode(count, context) <= footprint.decode(count + more, context + longer)


def test_a_window_stops_growing_and_kv_grows_in_blocks():
    footprint = Footprint(weights=0, kv_per_token=10, windows=(WindowLayers(size=512, per_token=1000),))
    assert [footprint.state(tokens) for tokens in (1, 256, 257, 1024)] == [258_560, 258_560, 517_120, 522_240]


def test_the_context_shrinks_to_the_last_token_that_memory_holds():
    capacity, [warning] = plan(DENSE, 600 * MIB)
    assert working_memory(DENSE, capacity.context) <= 400 * MIB < working_memory(DENSE, capacity.context + 1)
    assert str(capacity.context) in warning
    assert refusal_for(capacity, capacity.context - 1) is None
    assert refusal_for(capacity, capacity.context) == TooLong(tokens=capacity.context, context=capacity.context)


def test_with_memory_to_spare_the_models_limit_stands_without_a_warning():
    capacity, warnings = plan(DENSE, 60_000 * MIB, limit=8192)
    assert (capacity.context, capacity.max_running, warnings) == (8192, STANDARD_RUNNING, [])


def test_a_given_context_stands_and_what_cannot_fit_in_it_is_over_budget():
    capacity, [warning] = plan(DENSE, 600 * MIB, context=60_000)
    assert "--context is 60000" in warning
    estimated = working_memory(DENSE, 40_000 + MODEST_REPLY)
    assert refusal_for(capacity, 40_000) == OverBudget(estimated=estimated, available=400 * MIB, limit=600 * MIB)
    assert isinstance(refusal_for(capacity, 70_000), TooLong)
    assert refusal_for(capacity, 2500) is None


@pytest.mark.parametrize(("checkpoints", "backed"), [(False, 8), (True, 4)])
def test_running_requests_are_clamped_and_checkpoints_count_only_when_kept(checkpoints, backed):
    capacity, [warning] = plan(RECURRENT, 600 * MIB, running=16, checkpoints=checkpoints)
    assert capacity.max_running == backed
    assert f"--max-running-requests is clamped from 16 to {backed}" in warning


def test_the_standard_number_of_requests_is_clamped_quietly():
    capacity, warnings = plan(RECURRENT, 600 * MIB)
    assert (capacity.max_running, warnings) == (8, [])


def test_memory_that_backs_no_request_names_the_flags_that_would_help():
    with pytest.raises(StartupError, match=r"--max-running-requests.*--memory-budget.*--prompt-cache 0"):
        plan(RECURRENT, 280 * MIB, checkpoints=True)
    assert plan(RECURRENT, 280 * MIB)[0].max_running == 1


def observed(*multiples, tokens=256):
    """The prediction for another chunk, as a multiple of its static estimate."""
    predictor = ChunkPredictor(DENSE)
    for multiple in multiples:
        peak = int(multiple * DENSE.prefill(tokens, 1000))
        predictor.observe(Chunk(tokens=tokens, context=1000, seconds=1, peak=peak))
    return predictor.peak(512, 9000) / DENSE.prefill(512, 9000)


def test_cheap_chunks_never_lower_the_prediction():
    assert observed() == observed(0.1, 0.1) == observed(1 / MARGIN) == 1


def test_one_costly_chunk_raises_the_prediction_at_once_and_fades_slowly():
    assert observed(1, 1, 3) == pytest.approx(3 * SAFETY)
    assert 3 * SAFETY > observed(3, 0.5) > observed(3, 0.5, 0.5) > observed(3, *[0.5] * 20) == 1


def test_a_short_tail_does_not_train_the_prediction():
    assert observed(50, tokens=MIN_CHUNK - 1) == 1


@pytest.mark.parametrize(
    ("straight", "cost"),
    [
        (True, lambda chunk, context: 10**6 + 30_000 * chunk + context * (2000 + 64 * chunk)),
        (False, lambda chunk, context: 10**7 + 30_000 * chunk + 64 * chunk * (chunk + 1024) + 64 * chunk * context),
    ],
)
def test_a_fit_covers_chunks_and_contexts_far_beyond_its_samples(straight, cost):
    points = [(36, 79), (36, 2082), (100, 143), (100, 2146)] + ([] if straight else [(250, 293), (506, 549)])
    samples = [Sample(chunk, context, cost(chunk, context)) for chunk, context in points]
    fitted = fit_prefill(Footprint(weights=0, kv_per_token=0), samples, straight)
    for context in (2048, 100_000):
        assert all(cost(chunk, context) <= fitted.prefill(chunk, context) for chunk in range(1, 2049))
        assert all(fitted.prefill(chunk, context) <= 1.15 * cost(chunk, context) for chunk in (64, 128, 256, 512))


def test_a_lucky_small_chunk_does_not_steepen_the_line():
    peaks = {(36, 79): 3000, (36, 2082): 3000, (100, 143): 10_000, (100, 2146): 10_000}
    samples = [Sample(chunk, context, peak) for (chunk, context), peak in peaks.items()]
    fitted = fit_prefill(Footprint(weights=0, kv_per_token=0), samples, straight=True)
    assert fitted.prefill(2000, 2000) == pytest.approx(MARGIN * 200_000, rel=0.01)


def test_what_recurrent_layers_vary_by_is_not_taken_for_a_cost_of_the_context():
    scans = {(36, 79): 170 * MIB, (36, 30090): 200 * MIB, (250, 293): 1080 * MIB, (250, 30304): 900 * MIB}
    samples = [Sample(chunk, context, 32 * chunk * context + scan, scan) for (chunk, context), scan in scans.items()]
    fitted = fit_prefill(Footprint(weights=0, kv_per_token=0), samples, straight=False)
    assert (fitted.scores_per_pair, fitted.scratch_per_context) == (pytest.approx(32 * MARGIN), 0)
