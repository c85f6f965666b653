"""Seen from outside, runners stay within the budget whatever they come to need, with a vocabulary like Qwen's."""

import json
import re
import sys

import pytest

from tests.support.http import COMPLETIONS
from tests.support.models import wordy_model
from tests.support.pressure import HEAVY, MIB, RunnersMemory, completion, heavy_model, high_water_mark
from tests.support.server import Server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only on CPU is a budget a resident size")

SCHEMA = {"type": "object", "properties": {"a": {"enum": ["yes"]}}, "required": ["a"], "additionalProperties": False}


def chat(server, **fields):
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 16} | fields
    return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"][0]["message"]


def fill_cache(server, prompts):
    """With 16 MiB of KV for each."""
    for seed in range(prompts):
        server.http.post(COMPLETIONS, json=completion(500, seed, reply=1)).raise_for_status()
    server.wait_for(lambda status: status["memory"]["cache"] > (prompts - 1) * 15 * MIB)


def test_a_start_and_a_first_schema_beside_a_full_cache_stay_within_the_budget(tmp_path):
    with Server(wordy_model(**HEAVY), "--memory-budget", "310MiB", home=tmp_path / "home") as server:
        assert high_water_mark(server.actor("runner")["pid"]) < server.status()["memory"]["weights"] + 32 * MIB
        fill_cache(server, prompts=3)
        reply = chat(server, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}})
        assert json.loads(reply["content"]) == {"a": "yes"}
        # This fits only without the grammar's tables.
        server.http.post(COMPLETIONS, json=completion(1500, seed=9, reply=1)).raise_for_status()
        runner = server.actor("runner")
        assert (runner["restarts"], server.http.get("/health").status_code) == (0, 200)
        assert high_water_mark(runner["pid"]) <= 310 * MIB


def test_a_second_model_starts_beside_a_full_cache_within_the_budget(tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "models.toml").write_text(f"[models.one]\npath = '{heavy_model()}'\n[models.two]\npath = '{wordy_model()}'")
    with Server("one", "--memory-budget", "430MiB", home=home) as server:
        fill_cache(server, prompts=11)
        with RunnersMemory(server) as memory:
            assert chat(server, model="two")["content"]
        assert [model["state"] for model in server.status()["models"]] == ["ready", "ready"]
        # Sampling may miss the start's brief peak, so it is the eviction that shows that memory was short.
        assert server.status()["memory"]["cache"] < 100 * MIB
        assert 250 * MIB < memory.peak <= 430 * MIB


def test_replicas_that_cannot_fit_are_refused_before_any_is_loaded(tmp_path):
    output = Server(wordy_model(), "--memory-budget", "420MiB", "--replicas", 2, home=tmp_path / "home").failure()
    assert re.fullmatch(r"lungfish: --replicas 2 puts 2 runners .* allows 420.0 MiB.* Lower --replicas.*\n", output)
