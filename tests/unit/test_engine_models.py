"""The engine against mlx-lm's own loop, and against itself, on every kind of state."""

import shutil
from functools import partial

import mlx.core as mx
import pytest

from lungfish.engine.forward.batch import Batch
from lungfish.engine.loading import load_model
from lungfish.settings import ModelSpec
from tests.support.engine import Driver, PlainBackend, TunedBackend, live_bytes, mlx_lm_greedy, text
from tests.support.models import DESCRIBED, KINDS, quantised_model, tiny_adapter, tiny_model

PROMPTS = [text(length) for length in (1, 3, 40, 270)]
SAMPLED = {"temperature": 1.0, "top_p": 0.95, "repetition_penalty": 1.2, "frequency_penalty": 0.3}


def together(driver, length, **sampling):
    replies = [driver.start(prompt, length, **sampling) for prompt in PROMPTS]
    driver.finish()
    return [reply.tokens for reply in replies]


@pytest.mark.parametrize("kind", KINDS)
def test_a_greedy_batch_of_very_different_lengths_equals_mlx_lm(kind):
    driver = Driver(tiny_model(kind), chunk=100)
    assert driver.loaded.forward.steps == "batched"
    assert together(driver, 30) == mlx_lm_greedy(tiny_model(kind), PROMPTS, 30)
    assert max(len(report.advances) for report in driver.reports if hasattr(report, "advances")) == len(PROMPTS)


@pytest.mark.parametrize("kind", DESCRIBED)
def test_on_a_back_ends_own_ops_prompts_share_a_pass_and_replies_equal_mlx_lms(kind):
    driver = Driver(tiny_model(kind), backend=TunedBackend, chunk=100, lease=300)
    assert driver.loaded.forward.steps == "fast"
    assert together(driver, 30) == mlx_lm_greedy(tiny_model(kind), PROMPTS, 30)
    first = next(report for report in driver.reports if getattr(report, "chunk", None))
    assert (first.chunk.tokens, [advance.computed for advance in first.advances]) == (41, [2, 39])


@pytest.mark.parametrize(("kind", "recurrent_arrays"), [("gemma3_text", 0), ("qwen3_5", 2)])
@pytest.mark.parametrize("streams", [1, 2])
def test_a_decode_step_names_no_kv_among_the_state_to_evaluate(kind, recurrent_arrays, streams):
    loaded = Driver(tiny_model(kind)).loaded
    output = loaded.forward(Batch.of([(loaded.layout.new_state(), [65]) for _ in range(streams)]))
    loaded.forward.separate()
    assert len(output.state) == streams * recurrent_arrays


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_token_of_a_prompt_changes_the_reply(kind):
    driver = Driver(tiny_model(kind))
    assert driver.generate([65, *text(30)], 30) != driver.generate([66, *text(30)], 30)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [*((kind, PlainBackend) for kind in ("llama", "qwen3_5", "gpt_oss")), ("qwen3_5_moe", TunedBackend)],
)
def test_a_sampled_reply_depends_on_neither_its_batch_nor_pipelining_nor_a_resume(kind, backend):
    driver = partial(Driver, tiny_model(kind), backend=backend)
    batched = together(driver(chunk=100), 20, **SAMPLED)[2]
    assert driver(pipelined=False).generate(PROMPTS[2], 20, **SAMPLED) == batched
    assert driver().generate(PROMPTS[2], 20, reply=batched[:9], **SAMPLED) == batched


def test_recurrent_state_stays_with_its_sequence_as_others_join_and_leave():
    driver = Driver(tiny_model("nemotron_h"))
    replies = []
    for seed, length in enumerate((20, 4, 12, 6)):
        replies.append(driver.start(text(5, seed), length))
        driver.step(3)
    driver.finish()
    expected = mlx_lm_greedy(tiny_model("nemotron_h"), [reply.prompt for reply in replies], 20)
    assert [reply.tokens for reply in replies] == [it[:n] for it, n in zip(expected, (20, 4, 12, 6), strict=True)]


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_quantised_weights_give_mlx_lms_reply(kind):
    model = quantised_model(kind)
    assert together(Driver(model, chunk=100), 10) == mlx_lm_greedy(model, PROMPTS, 10)


@pytest.mark.parametrize("build", [tiny_model, quantised_model])
def test_an_adapter_changes_the_reply_as_it_does_in_mlx_lm(build):
    model = build("llama")
    adapted = together(Driver(model, adapter=tiny_adapter(model), chunk=100), 10)
    assert adapted == mlx_lm_greedy(model, PROMPTS, 10, tiny_adapter(model))
    assert adapted[:2] != mlx_lm_greedy(model, PROMPTS[:2], 10)


def test_quantised_kv_is_batched():
    driver = Driver(tiny_model("qwen3"), kv_bits=8, chunk=100)
    assert (driver.loaded.forward.steps, len(driver.loaded.layout.group_sizes)) == ("batched", 2)
    assert together(driver, 10)[:3] == [driver.generate(prompt, 10) for prompt in PROMPTS[:3]]


def test_a_model_that_cannot_be_batched_takes_its_steps_one_at_a_time():
    # Dynamic RoPE needs its offset as a plain number.
    model = tiny_model("llama", rope_scaling={"type": "dynamic", "factor": 2.0})
    driver = Driver(model, chunk=100)
    assert driver.loaded.forward.steps == "one at a time"
    assert together(driver, 6) == mlx_lm_greedy(model, PROMPTS, 6)


def test_experts_that_are_stacked_as_they_load_are_never_all_held_twice(tmp_path):
    source = tiny_model("qwen3_moe", num_hidden_layers=16, moe_intermediate_size=512)
    shutil.copy(source / "config.json", tmp_path)
    apart = {}
    for name, array in mx.load(str(source / "model.safetensors")).items():
        experts = enumerate(array) if "switch_mlp" in name else [(0, array)]
        apart |= {name.replace("switch_mlp", f"experts.{number}"): expert for number, expert in experts}
    mx.save_safetensors(str(tmp_path / "model.safetensors"), apart)
    size, before = (tmp_path / "model.safetensors").stat().st_size, live_bytes()
    mx.reset_peak_memory()
    load_model(ModelSpec(name="apart", path=tmp_path), PlainBackend(), 0)
    assert size * 0.9 < mx.get_peak_memory() - before < size * 1.5
