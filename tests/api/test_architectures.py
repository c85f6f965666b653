"""Every kind of state through the whole server, on this machine's tuned path."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import gpt2

from lungfish.device import device_kind
from lungfish.engine.backends import fast_path_shortfall
from tests.support.engine import mlx_lm_greedy, text
from tests.support.models import DESCRIBED, EOS, VOCABULARY, quantised_model, tiny_model, write_tokenizer
from tests.support.server import Server
from tests.support.streams import in_background, replied, saved

PROMPTS = [text(length) for length in (1, 9, 70, 400)]
LENGTH = 24
BODIES = [{"prompt": bytes(prompt).decode(), "max_tokens": LENGTH, "temperature": 0} for prompt in PROMPTS]
# These models are float32, which only the CPU's own ops take.
needs_kernels = pytest.mark.skipif(
    device_kind() != "cpu" or bool(fast_path_shortfall()), reason="needs the CPU kernels"
)


def expected(model):
    return [bytes(reply).decode() for reply in mlx_lm_greedy(model, PROMPTS, LENGTH)]


def complete(server, body):
    """The text, and the tokens that were cached."""
    answer = server.http.post("/v1/completions", json=body).raise_for_status().json()
    return answer["choices"][0]["text"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("kind", ["nemotron_h", "gemma3_text", "gpt_oss", "deepseek_v3"])
def test_greedy_replies_to_concurrent_prompts_equal_mlx_lms(kind, tmp_path):
    with Server(tiny_model(kind), "--disk-cache", 0, home=tmp_path / "home") as server, ThreadPoolExecutor() as pool:
        replies = [reply for reply, _ in pool.map(complete, [server] * len(BODIES), BODIES)]
        [loaded] = server.logged("model loaded")
    assert replies == expected(tiny_model(kind))
    assert loaded["steps"] == "batched"


@needs_kernels
@pytest.mark.parametrize("kind", DESCRIBED)
def test_the_tuned_path_gives_mlx_lms_replies_cold_warm_in_a_batch_and_across_a_kill(kind, tmp_path):
    assert_always_replies(tiny_model(kind), expected(tiny_model(kind)), tmp_path / "home")


@needs_kernels
def test_4_bit_weights_give_the_same_replies_alone_warm_in_a_batch_and_across_a_kill(tmp_path):
    """They are not mlx-lm's, since the kernels round their inputs."""
    model = quantised_model("qwen3_5_moe")
    with Server(model, "--no-speculation", home=tmp_path / "alone") as server:
        replies = [complete(server, body)[0] for body in BODIES]
    assert_always_replies(model, replies, tmp_path / "home")


def assert_always_replies(model, replies, home):
    with Server(model, home=home, gated=True) as server:
        assert server.status()["models"][0]["steps"] == "fast"
        assert complete(server, BODIES[-1]) == (replies[-1], 0)
        warm, cached = complete(server, BODIES[-1])
        assert (warm, cached >= 256) == (replies[-1], True)
        with server.gate(reply=LENGTH // 2):
            futures = in_background(server, BODIES)
            server.wait_for(saved(replied(*[LENGTH // 2] * len(BODIES))))
            server.signal("runner")
        assert [future.result()[0] for future in futures] == replies
        assert server.status()["counters"]["resumed_streams"] == len(BODIES)
        assert [loaded["steps"] for loaded in server.logged("model loaded")] == ["fast", "fast"]


@needs_kernels
def test_each_model_gets_its_own_path(tmp_path):
    (tmp_path / "models.toml").write_text(
        f'[models.packed]\npath = "{tiny_model()}"\nkv_bits = 8\n[models.plain]\npath = "{tiny_model("qwen3_5")}"'
    )
    with Server("packed", home=tmp_path) as server:
        complete(server, BODIES[0] | {"model": "plain"})
        assert {it["name"]: it["steps"] for it in server.status()["models"]} == {"packed": "batched", "plain": "fast"}


@pytest.mark.parametrize("positions", [16, 1024])
def test_a_model_with_a_table_of_positions_is_never_run_past_it(positions, tmp_path):
    config = {"model_type": "gpt2", "n_embd": 256, "n_head": 4, "n_layer": 1, "layer_norm_epsilon": 1e-5}
    config |= {"n_ctx": positions, "n_positions": positions, "vocab_size": VOCABULARY, "eos_token_id": EOS}
    folder = tmp_path / "gpt2"
    folder.mkdir()
    mx.random.seed(0)
    weights = tree_flatten(gpt2.GPT2Model(gpt2.ModelArgs.from_dict(config)).parameters())
    # As they are published, with each layer's matrix transposed.
    mx.save_safetensors(
        str(folder / "model.safetensors"), {name: it.T if ".c_" in name else it for name, it in weights}
    )
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    with Server(folder, "--context", 100_000, home=tmp_path / "home") as server:
        body = {"prompt": "x" * (positions - 4), "max_tokens": 100, "logit_bias": {"65": 100}}
        assert complete(server, body)[0] == "AAAA"
        assert server.http.post("/v1/completions", json=body | {"prompt": "x" * 2000}).status_code == 400
        assert server.actor("runner")["restarts"] == 0
        assert f"--context is clamped from 100000 to {positions}" in server.output


def test_a_damaged_model_ends_the_server_with_one_line(tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "config.json").write_bytes((tiny_model(num_hidden_layers=3) / "config.json").read_bytes())
    output = Server(folder, home=tmp_path / "home").failure()
    assert output.count(f"Cannot load the model in {folder}") == 1
    assert "Traceback" not in output
