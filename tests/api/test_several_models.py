"""Two models on one port, under a budget that holds only one."""

import pytest

from lungfish.device import device_kind
from tests.support.cli import lungfish
from tests.support.hub import Hub
from tests.support.models import tiny_model
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.skipif(device_kind() != "cpu", reason="only on CPU is a tiny model's runner this large")

PROMPT = [{"role": "user", "content": "A long enough prompt. " * 30}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("several") / "home"
    home.mkdir()
    (home / "models.toml").write_text(
        f"[models.one]\npath = '{tiny_model(seed=0)}'\n[models.two]\npath = '{tiny_model(seed=1)}'\naliases = ['deux']"
    )
    env = {"HOME": str(home.parent), "HF_HOME": str(home.parent / "hf")}
    with Server("one", "--memory-budget", "200MiB", home=home, env=env) as server:
        yield server


def ask(server, model):
    body = {"model": model, "messages": PROMPT, "max_tokens": 16, "temperature": 0}
    reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def runners(server):
    return [actor["model"] for actor in server.status()["actors"] if actor["role"] == "runner"]


def test_both_models_are_listed(server):
    assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == ["one", "two"]


def test_two_models_alternate_and_each_finds_its_cache_again(server):
    memory = server.status()["memory"]
    assert 2 * memory["weights"] > memory["ceiling"]
    turns = []
    for asked, loaded in (("one", "one"), ("two", "two"), ("unknown", "one"), ("deux", "two")):
        turns.append(ask(server, asked))
        wait_until(lambda loaded=loaded: runners(server) == [loaded], "the other runner to stop")

    texts, cached = zip(*turns, strict=True)
    assert texts[0] == texts[2] != texts[1] == texts[3]
    assert cached[:2] == (0, 0)
    assert min(cached[2:]) >= 512
    assert server.status()["cache"]["disk"]["hit_tokens"] >= 1024


def test_a_model_that_is_pulled_meanwhile_answers_to_its_hub_id(server):
    def answered_by(name):
        return server.http.post("/v1/completions", json={"model": name, "prompt": "a", "max_tokens": 1}).json()["model"]

    assert answered_by("org/late") == answered_by("org/late") == "one"
    with Hub() as hub:
        hub.repos["org/late"] = {file.name: file.read_bytes() for file in tiny_model(seed=1).iterdir()}
        assert lungfish(server.home.parent, "pull", "org/late", **hub.variables).returncode == 0
    assert server.http.get("/v1/models").json()["last_id"] == answered_by("Org/Late") == "org/late"
    assert [line["level"] for line in server.logged() if line.get("name") == "org/late"] == ["warning"]
