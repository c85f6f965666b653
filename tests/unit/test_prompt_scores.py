"""A prompt's log-probabilities: what the engine computes, and how the scheduler makes room and resumes."""

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

from lungfish.messages.footprint import MAX_SCORED
from lungfish.messages.job import Job, Sampling
from lungfish.messages.refusal import OverBudget
from lungfish.messages.runner import Stepped
from lungfish.tokens import pack
from tests.support import simulation
from tests.support.engine import Driver, MlxOpsBackend, PlainBackend, TunedBackend, text
from tests.support.models import tiny_model
from tests.support.simulation import KV, Simulation


@pytest.mark.parametrize(
    ("kind", "backend"), [("gemma3_text", PlainBackend), ("gemma4_text", TunedBackend), ("qwen3_5", MlxOpsBackend)]
)
def test_scores_equal_mlx_lms_in_bounded_chunks_beside_another_prompt(kind, backend):
    driver, prompt = Driver(tiny_model(kind), backend=backend, chunk=2048), text(MAX_SCORED + 4)
    fields = {"max_tokens": 2, "stop_tokens": (), "sampling": Sampling(seed=0, logprobs=1), "scores_prompt": True}
    scored = driver.start_job(Job(id="r", model="tiny", prompt=pack(prompt), **fields))
    other = driver.start(text(9), 2)
    driver.finish()

    logits = load_model(tiny_model(kind))[0](mx.array([prompt[:-1]]))[0]
    expected = (logits - mx.logsumexp(logits, axis=1, keepdims=True)).tolist()
    chosen = [row[token] for row, token in zip(expected, prompt[1:], strict=True)]
    assert [it.chosen for it in scored.prompt_logprobs] == pytest.approx(chosen, abs=5e-3)
    assert [it.top[0][1] for it in scored.prompt_logprobs] == pytest.approx(list(map(max, expected)), abs=5e-3)
    assert not other.prompt_logprobs
    assert max(it.chunk.tokens for it in driver.reports if isinstance(it, Stepped) and it.chunk) == MAX_SCORED


def test_a_prompt_that_fits_only_without_its_logits_is_refused():
    world = Simulation(room=700 * KV)
    world.ask(simulation.text(400))
    client = world.submit(simulation.text(400), scores_prompt=True)
    world.settle()
    assert isinstance(client.refusal, OverBudget)


def test_prompts_are_scored_in_chunks_whose_logits_fit_the_budget():
    world = Simulation(room=1500 * KV)  # Its runner checks every step against that.
    clients = [world.submit(simulation.text(250, seed), scores_prompt=True) for seed in range(5)]
    world.settle()
    assert all(client.served for client in clients)


@pytest.mark.parametrize("reuse", ["anywhere", "checkpoints"])
def test_a_preempted_prompt_takes_from_the_cache_only_what_it_has_scored(reuse):
    world, prompt = Simulation(reuse=reuse), simulation.text(5000)
    world.ask(prompt)
    client = world.submit(prompt, scores_prompt=True)
    world.run_until(lambda: len(client.scored) > 1500, steps=1)
    [replica] = world.core.models.replicas
    replica.halt(*replica.sequences.values())
    world.settle()
    assert (client.served, client.cached, client.scored) == (True, 0, list(range(1, 5000)))
    assert world.status().counters.preemptions == 1
    assert world.prefilled <= 2 * 5000
