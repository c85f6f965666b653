"""A model's files are replaced or taken away under a running server."""

import json
import shutil

import pytest

from tests.support.models import tiny_model
from tests.support.server import Server, wait_until
from tests.support.streams import in_background, replied, stream

BODY = {"prompt": "The lungfish", "max_tokens": 60, "temperature": 0}
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 20}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["yes", "no"]}}}


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def replace_weights(model, seed):
    shutil.copy(tiny_model(seed=seed) / "model.safetensors", model / "draft")
    (model / "draft").replace(model / "model.safetensors")


def test_a_reply_comes_from_one_model(model, tmp_path):
    def prompt_tokens():
        return server.http.post("/v1/chat/completions", json=CHAT).json()["usage"]["prompt_tokens"]

    with Server(model, "--max-running-requests", 1, home=tmp_path / "home", gated=True) as server:
        old, short = stream(server, BODY), prompt_tokens()
        with server.gate(reply=10):
            [cut] = in_background(server, [BODY])
            server.wait_for(replied(10))
            [queued] = in_background(server, [BODY])
            server.wait_for(replied(10, 0))
            replace_weights(model, seed=1)
            config = json.loads((model / "tokenizer_config.json").read_text())
            config["chat_template"] = "12345" + config["chat_template"]
            (model / "tokenizer_config.json").write_text(json.dumps(config))
            server.signal("runner")
        with pytest.raises(AssertionError, match=r"weights_changed.*The weights of .* changed"):
            cut.result()
        new = queued.result()
        assert old != new == stream(server, BODY)
        assert prompt_tokens() == short + 5

        # The same bytes in a new file are the same model.
        with server.gate(reply=10):
            [carried] = in_background(server, [BODY])
            server.wait_for(replied(10))
            replace_weights(model, seed=1)
            server.signal("runner")
        assert carried.result() == new

        # Larger weights wait for the scheduler to make room.
        shutil.copytree(tiny_model(intermediate_size=512), model, dirs_exist_ok=True)
        server.signal("runner")
        assert stream(server, BODY) != new
        assert len(server.logged("stopping model")) == 1


def test_a_folder_that_is_gone_is_named_at_once_and_the_server_mends_when_it_is_back(model, tmp_path):
    def health():
        return server.http.get("/health")

    with Server(model, home=tmp_path / "home", gated=True) as server:
        whole = stream(server, BODY)
        model.rename(tmp_path / "away")
        first_schema = server.http.post("/v1/chat/completions", json=CHAT | {"response_format": SCHEMA})
        assert first_schema.json()["choices"][0]["message"]["content"] in ('"yes"', '"no"')
        with server.gate(reply=10):
            [cut] = in_background(server, [BODY])
            server.wait_for(replied(10))
            server.signal("runner")
        with pytest.raises(AssertionError, match=f"Cannot read {model}"):
            cut.result()
        assert (health().status_code, f"Cannot read {model}" in health().text) == (503, True)
        assert f"Cannot read {model}" in server.http.post("/v1/completions", json=BODY).text
        assert len(server.logged("actor died")) == 1
        pid = server.signal("scheduler")
        wait_until(lambda: (now := server.actor("scheduler"))["pid"] != pid and now["ready"], "another")
        wait_until(lambda: f"Cannot read {model}" in health().text, "the new scheduler to know")

        (tmp_path / "away").rename(model)
        server.wait_healthy()
        assert stream(server, BODY) == whole

        model.rename(tmp_path / "away")
        server.signal("admission")
        wait_until(lambda: str(model) in health().text, "the cause")
        assert str(model) in server.http.post("/v1/completions", json=BODY).text
        (tmp_path / "away").rename(model)
        server.wait_healthy()
        assert stream(server, BODY) == whole
