"""Real servers with drafters give the replies of single steps, and draft as well after a kill or a cache hit."""

import json
import shutil

import pytest

from tests.support.drafters import head_apart, near_copy, with_head
from tests.support.engine import text
from tests.support.models import tiny_model
from tests.support.server import Server
from tests.support.streams import background, in_background, replied, saved, stream

DRAFTING = {"gated": True, "env": {"ALWAYS_DRAFT": "1"}}
PROMPT = bytes(text(1100)).decode()
BODIES = [
    {"prompt": PROMPT, "max_tokens": 60, "temperature": 0},
    {"prompt": PROMPT[:230], "max_tokens": 60, "seed": 2, "temperature": 2.0, "presence_penalty": 0.3},
]
SCHEMA = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 30}


def under_a_schema(server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 60, "seed": 3}
    body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answers", "schema": SCHEMA}}
    return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"][0]["message"]


def drafts(server):
    counters = server.status()["counters"]
    return counters["drafted_tokens"], counters["accepted_tokens"]


@pytest.mark.parametrize(("kind", "drafter"), [("qwen3_5_moe", None), ("gemma3_text", near_copy)])
def test_replies_across_a_kill_are_those_of_a_server_that_does_not_draft(kind, drafter, tmp_path):
    model = tiny_model(kind) if drafter else with_head(tiny_model(kind))
    with Server(model, "--no-speculation", "--disk-cache", 0, home=tmp_path) as server:
        expected = [*(stream(server, body) for body in BODIES), under_a_schema(server)]
        assert (server.status()["models"][0]["drafter"], drafts(server)) == (None, (0, 0))
    with Server(model, *(("--draft", drafter(model)) if drafter else ()), home=tmp_path, **DRAFTING) as server:
        with server.gate(reply=30):
            futures = [*in_background(server, BODIES), background(under_a_schema, server)]
            server.wait_for(replied(30, 30, 30))
            server.signal("runner")
        assert [future.result() for future in futures] == expected
        [status], (drafted, accepted) = server.status()["models"], drafts(server)
        assert status["drafter"] == (str(drafter(model)) if drafter else f"{model} (MTP)")
        assert 0 < status["accepted_tokens"] == accepted < drafted == status["drafted_tokens"]
        assert f'lungfish_accepted_tokens_total{{model="{model}"}} {accepted}' in server.http.get("/metrics").text


def test_a_drafter_that_is_always_right_stays_so_after_a_kill_and_shares_its_cache_with_none(tmp_path):
    model, long = tiny_model("qwen3_5"), {"prompt": bytes(text(2100)).decode(), "max_tokens": 60, "temperature": 0}
    with Server(model, "--draft", model, home=tmp_path, **DRAFTING) as server:
        expected = stream(server, long)
        assert server.stop() == 0
    with Server(model, "--draft", model, home=tmp_path, **DRAFTING) as server:
        with server.gate(reply=30):
            [future] = in_background(server, [long])
            server.wait_for(saved(replied(30)))
            server.signal("runner")
        assert future.result() == expected
        drafted, accepted = drafts(server)
        assert accepted == drafted > 40
        assert server.status()["counters"]["prefill_tokens"] < 100
    with Server(model, home=tmp_path) as server:
        assert stream(server, long) == expected
        assert server.status()["cache"]["disk"]["hit_tokens"] > 2000


def test_a_broken_head_that_nobody_named_costs_one_line_and_a_named_one_the_start(tmp_path):
    import mlx.core as mx

    model = shutil.copytree(tiny_model("qwen3_5"), tmp_path / "model")
    mx.save_safetensors(str(model / "model-mtp.safetensors"), {"mtp.fc.weight": mx.ones((3, 3))})
    with Server(model, home=tmp_path / "home") as server:
        assert stream(server, BODIES[1])[2] == 60
        [warning] = [line for line in server.logged() if line["level"] == "warning"]
        assert warning["event"].startswith("serving without the draft head")
        assert server.status()["models"][0]["drafter"] is None
    head = shutil.copytree(head_apart(model), tmp_path / "head")
    config = json.loads((head / "config.json").read_text())
    config["text_config"]["intermediate_size"] *= 2
    (head / "config.json").write_text(json.dumps(config))
    assert "Cannot load the drafter" in Server(model, "--draft", head, home=tmp_path / "home").failure()
