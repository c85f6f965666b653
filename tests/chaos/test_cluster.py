"""Replicas and shards, here and on a worker, give a single runner's text whatever dies."""

import random
from functools import partial

import pytest

from tests.support.cluster import FAR, Worker, private_network
from tests.support.models import tiny_model
from tests.support.server import Server, wait_until
from tests.support.streams import Hold, decoding, stream

# Replicas run apart, so their replies must be long to overlap. Ranks spin while they wait, so theirs are short.
REPLY = {"--replicas": 800, "--shards": 100}


def bodies(tokens):
    prompts = ("".join(random.Random(seed).choices("abcdefgh ", k=1100)) for seed in range(2))
    return [{"prompt": prompt, "max_tokens": tokens, "temperature": 0} for prompt in prompts]


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """A single runner's replies, by kind of model and length."""
    home = tmp_path_factory.mktemp("single")
    (home / "models.toml").write_text(f'[models.qwen3_moe]\npath = "{tiny_model("qwen3_moe")}"\n')
    with Server(tiny_model(), home=home) as server:
        replies = {
            (kind, mode): [stream(server, body | {"model": kind}) for body in bodies(tokens)]
            for kind in ("llama", "qwen3_moe")
            for mode, tokens in REPLY.items()
        }
    assert replies["llama", "--shards"] != replies["qwen3_moe", "--shards"]
    return replies


def runners(server):
    return [actor for actor in server.status()["actors"] if actor["role"] == "runner"]


def wait_for_all(server):
    wait_until(lambda: all(runner["ready"] for runner in runners(server)), "every runner")
    server.wait_healthy()


def disturbed(server, mode, fault, afterwards=lambda: None):
    """The replies, with a fault in the middle of them once their prompts are on disk."""
    wait_for_all(server)
    with Hold(server) as hold:
        futures = hold.start(bodies(REPLY[mode]))
        hold.until(lambda status: decoding(2)(status) and not status["cache"]["unsaved"])
        fault()
    afterwards()
    return [future.result() for future in futures]


def test_streams_move_to_the_surviving_replica_through_the_disk(single, tmp_path):
    with Server(tiny_model(), "--replicas", 2, "--max-running-requests", 2, home=tmp_path) as server:

        def kill(nth):
            assert sorted(request["runner"] for request in server.status()["requests"]) == [0, 1]
            server.signal("runner", nth=nth)

        for nth in (0, 1):
            assert disturbed(server, "--replicas", partial(kill, nth)) == single["llama", "--replicas"]
            assert server.status()["cache"]["disk"]["hit_tokens"] >= 1024
        wait_for_all(server)
        assert [runner["restarts"] for runner in runners(server)] == [1, 1]


@pytest.mark.parametrize(("kind", "split", "nth"), [("llama", "tensor", 1), ("qwen3_moe", "pipeline", 0)])
def test_two_shards_give_the_same_text_and_restart_together(single, tmp_path, kind, split, nth):
    with Server(tiny_model(kind), "--shards", 2, "--split", split, home=tmp_path) as server:
        before = runners(server)
        assert disturbed(server, "--shards", lambda: server.signal("runner", nth=nth)) == single[kind, "--shards"]
        assert {runner["pid"] for runner in runners(server)}.isdisjoint(runner["pid"] for runner in before)
        assert server.status()["cache"]["disk"]["hit_tokens"] >= 1024


@pytest.mark.parametrize("mode", REPLY)
def test_a_killed_worker_and_a_cut_link_leave_the_text_unchanged(single, tmp_path, mode):
    with (
        private_network() as network,
        Worker(tmp_path / "worker", "--host", FAR, inside=network.inside) as worker,
        Server(tiny_model(), mode, 2, *worker.flags, "--max-running-requests", 2, home=tmp_path / "home") as server,
    ):
        assert [runner["worker"] for runner in runners(server)] == [None, worker.address]
        assert disturbed(server, mode, worker.kill, worker.start) == single["llama", mode]

        def mend():
            wait_until(lambda: not runners(server)[1]["ready"], "the cut to be noticed")
            network.cable("up")

        assert disturbed(server, mode, lambda: network.cable("down"), mend) == single["llama", mode]
        wait_for_all(server)
        assert "fell silent" in server.output
