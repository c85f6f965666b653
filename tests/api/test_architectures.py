"""Every kind of state through the whole server, on this machine's tuned path."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engine import mlx_lm_greedy, text
from tests.support.models import tiny_model
from tests.support.server import Server

PROMPTS = [text(length) for length in (1, 9, 70, 400)]
LENGTH = 24


@pytest.mark.parametrize(
    "kind", ["llama", "qwen3_moe", "qwen3_5", "nemotron_h", "gemma3_text", "gpt_oss", "deepseek_v3"]
)
def test_greedy_replies_to_concurrent_prompts_equal_mlx_lms(kind, tmp_path):
    with Server(tiny_model(kind), "--disk-cache", 0, home=tmp_path / "home") as server, ThreadPoolExecutor() as pool:

        def complete(prompt):
            body = {"model": "tiny", "prompt": bytes(prompt).decode(), "max_tokens": LENGTH, "temperature": 0}
            return server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]["text"]

        replies = list(pool.map(complete, PROMPTS))
        [loaded] = server.logged("model loaded")
    assert replies == [bytes(reply).decode() for reply in mlx_lm_greedy(tiny_model(kind), PROMPTS, LENGTH)]
    assert loaded["steps"] in ("fast", "batched")


def test_a_damaged_model_ends_the_server_with_one_line(tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "config.json").write_bytes((tiny_model(num_hidden_layers=3) / "config.json").read_bytes())
    output = Server(folder, home=tmp_path / "home").failure()
    assert output.count(f"Cannot load the model in {folder}") == 1
    assert "Traceback" not in output
