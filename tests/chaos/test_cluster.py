"""Replicas and shards, here and on a worker, give a single runner's text whatever dies."""

import random
from functools import partial

import pytest

from tests.support.cluster import FAR, Worker, private_network
from tests.support.models import tiny_model
from tests.support.server import Server, wait_until
from tests.support.streams import in_background, replied, saved, stream

BODIES = [
    {"prompt": "".join(random.Random(seed).choices("abcdefgh ", k=1100)), "max_tokens": 40, "temperature": 0}
    for seed in range(2)
]


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """A single runner's replies, by kind of model."""
    home = tmp_path_factory.mktemp("single")
    (home / "models.toml").write_text(f'[models.qwen3_moe]\npath = "{tiny_model("qwen3_moe")}"\n')
    with Server(tiny_model(), home=home) as server:
        replies = {kind: [stream(server, body | {"model": kind}) for body in BODIES] for kind in ("llama", "qwen3_moe")}
    assert replies["llama"] != replies["qwen3_moe"]
    return replies


def serve(kind, *flags, home):
    return Server(tiny_model(kind), "--max-running-requests", len(BODIES), *flags, home=home, gated=True)


def runners(server):
    return [actor for actor in server.status()["actors"] if actor["role"] == "runner"]


def wait_for_all(server):
    wait_until(lambda: all(runner["ready"] for runner in runners(server)), "every runner")
    server.wait_healthy()


def disturbed(server, fault, afterwards=lambda: None):
    """The replies, with a fault in the middle of them once their prompts are on disk."""
    wait_for_all(server)
    with server.gate(reply=15):
        futures = in_background(server, BODIES)
        server.wait_for(saved(replied(15, 15)))
        fault()
    afterwards()
    return [future.result() for future in futures]


def test_streams_move_to_the_surviving_replica_through_the_disk(single, tmp_path):
    with serve("llama", "--replicas", 2, home=tmp_path) as server:

        def kill(nth):
            assert sorted(request["runner"] for request in server.status()["requests"]) == [0, 1]
            server.signal("runner", nth=nth)

        for nth in (0, 1):
            assert disturbed(server, partial(kill, nth)) == single["llama"]
            assert server.status()["cache"]["disk"]["hit_tokens"] >= 1024
        wait_for_all(server)
        assert [runner["restarts"] for runner in runners(server)] == [1, 1]


@pytest.mark.parametrize(("kind", "split", "nth"), [("llama", "tensor", 1), ("qwen3_moe", "pipeline", 0)])
def test_two_shards_give_the_same_text_and_restart_together(single, tmp_path, kind, split, nth):
    with serve(kind, "--shards", 2, "--split", split, home=tmp_path) as server:
        before = runners(server)
        assert disturbed(server, lambda: server.signal("runner", nth=nth)) == single[kind]
        assert {runner["pid"] for runner in runners(server)}.isdisjoint(runner["pid"] for runner in before)
        assert server.status()["cache"]["disk"]["hit_tokens"] >= 1024


@pytest.mark.parametrize("mode", ["--replicas", "--shards"])
def test_a_killed_worker_and_a_cut_link_leave_the_text_unchanged(single, tmp_path, mode):
    with (
        private_network() as network,
        Worker(tmp_path / "worker", "--host", FAR, inside=network.inside) as worker,
        serve("llama", mode, 2, *worker.flags, home=tmp_path / "home") as server,
    ):
        assert [runner["worker"] for runner in runners(server)] == [None, worker.address]
        assert disturbed(server, worker.kill, worker.start) == single["llama"]

        def mend():
            wait_until(lambda: not runners(server)[1]["ready"], "the cut to be noticed")
            network.cable("up")

        assert disturbed(server, lambda: network.cable("down"), mend) == single["llama"]
        wait_for_all(server)
        assert "fell silent" in server.output
