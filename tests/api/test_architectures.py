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
from tests.support.cli import lungfish
from tests.support.drafters import near_copy
from tests.support.engine import mlx_lm_greedy, text
from tests.support.models import EOS, VOCABULARY, quantised_model, tiny_adapter, tiny_model, write_tokenizer
from tests.support.server import Server
from tests.support.streams import in_background, replied, saved

PROMPTS = [text(length) for length in (1, 9, 70, 400)]
LENGTH = 24
FAMILIES = ["gpt_oss", "gemma4_text", "glm4_moe_lite", "nemotron_h"]
BODIES = [{"prompt": bytes(prompt).decode(), "max_tokens": LENGTH, "temperature": 0} for prompt in PROMPTS]
# These models are float32, which only the CPU's own ops take.
needs_kernels = pytest.mark.skipif(
    device_kind() != "cpu" or bool(fast_path_shortfall()), reason="needs the CPU kernels"
)


def expected(model, **options):
    return [bytes(reply).decode() for reply in mlx_lm_greedy(model, PROMPTS, LENGTH, **options)]


def complete(server, body):
    """The text, and the tokens that were cached."""
    answer = server.http.post("/v1/completions", json=body).raise_for_status().json()
    return answer["choices"][0]["text"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(("kind", "config"), [("nemotron_h", {"n_group": 2}), ("gemma3_text", {}), ("deepseek_v3", {})])
def test_on_mlx_lms_code_greedy_replies_to_concurrent_prompts_equal_its_own(kind, config, tmp_path):
    model = tiny_model(kind, **config)
    with Server(model, "--disk-cache", 0, home=tmp_path / "home") as server, ThreadPoolExecutor() as pool:
        replies = [reply for reply, _ in pool.map(complete, [server] * len(BODIES), BODIES)]
        [loaded] = server.logged("model loaded")
    assert replies == expected(model)
    assert loaded["steps"] == "batched"


@needs_kernels
@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"])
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


@pytest.fixture(scope="module")
def drafting_server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    tables = (f'[models.{it}]\npath = "{tiny_model(it)}"\ndraft = "{near_copy(tiny_model(it))}"\n' for it in FAMILIES)
    (home / "models.toml").write_text("".join(tables))
    with Server(FAMILIES[0], home=home, gated=True, env={"ALWAYS_DRAFT": "1"}) as server:
        yield server


@needs_kernels
@pytest.mark.parametrize("kind", FAMILIES)
def test_with_drafts_the_tuned_path_gives_mlx_lms_replies_cold_and_warm(kind, drafting_server):
    server, replies = drafting_server, expected(tiny_model(kind))
    bodies = [body | {"model": kind} for body in BODIES]
    assert [future.result()[0] for future in in_background(server, bodies)] == replies
    warm, cached = complete(server, bodies[-1])
    assert (warm, cached >= 256) == (replies[-1], True)
    [status] = (it for it in server.status()["models"] if it["name"] == kind)
    assert status["steps"] == "fast"
    assert 0 < status["accepted_tokens"] < status["drafted_tokens"]


@needs_kernels
def test_each_model_gets_its_own_path_and_quantised_kv_and_an_adapter_stay_on_the_tuned_one(tmp_path):
    model, adapter = tiny_model(), tiny_adapter(tiny_model())
    odd = tiny_model("gpt_oss", intermediate_size=72)  # No kernel takes that many columns.
    (tmp_path / "models.toml").write_text(
        f'[models.packed]\npath = "{model}"\nkv_bits = 8\nadapter = "{adapter}"\n[models.odd]\npath = "{odd}"'
    )
    with Server("packed", home=tmp_path) as server:
        for name, replies in (("packed", expected(model, adapter=adapter, kv_bits=8)), ("odd", expected(odd))):
            futures = in_background(server, [body | {"model": name} for body in BODIES])
            assert [future.result()[0] for future in futures] == replies
        assert {it["name"]: it["steps"] for it in server.status()["models"]} == {"packed": "fast", "odd": "batched"}


@needs_kernels
def test_the_list_of_models_shows_the_path_that_a_runner_found(tmp_path):
    def listed():
        row = json.loads(lungfish(tmp_path, "models", "--json").stdout)[0]
        return row["steps"], row["steps_checked"]

    (tmp_path / "home").mkdir()
    # Its family is on the fast path, but no kernel takes heads of this size.
    (tmp_path / "home/models.toml").write_text(f'[models.odd]\npath = "{tiny_model(head_dim=6)}"')
    assert listed() == ("fast", False)
    with Server("odd", home=tmp_path / "home") as server:
        assert server.status()["models"][0]["steps"] == "batched"
    assert listed() == ("batched", True)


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
