"""Replicas and shards, here and on a worker, give a single runner's text whatever dies."""

import random
import signal

import pytest

from tests.support.cluster import FAR, Worker, private_network
from tests.support.models import tiny_model
from tests.support.server import Server, wait_until
from tests.support.streams import decoding, in_background, runner_held, stream

BODIES = [
    {"prompt": "".join(random.Random(length).choices("abcdefgh ", k=length)), "max_tokens": 200, "temperature": 0}
    for length in (30, 1100)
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


def runners(server):
    return [actor for actor in server.status()["actors"] if actor["role"] == "runner"]


def wait_for_all(server):
    wait_until(lambda: all(runner["ready"] for runner in runners(server)), "every runner")
    server.wait_healthy()


def disturbed(server, fault):
    """The replies, with a fault in the middle of them."""
    wait_for_all(server)
    futures = in_background(server, BODIES)
    with runner_held(server, decoding(len(BODIES))) as let_go:
        fault()
        let_go()
    return [future.result() for future in futures]


def test_streams_move_to_the_surviving_replica(single, tmp_path):
    with Server(tiny_model(), "--replicas", 2, "--max-running-requests", 2, home=tmp_path) as server:
        for nth in (0, 1):

            def kill(nth=nth):
                assert sorted(request["runner"] for request in server.status()["requests"]) == [0, 1]
                server.signal("runner", nth=nth)

            assert disturbed(server, kill) == single["llama"]
            # The next round starts afresh, with one stream on each.
            wait_for_all(server)
        assert [runner["restarts"] for runner in runners(server)] == [1, 1]
        assert server.status()["cache"]["disk"]["hit_tokens"] + server.status()["cache"]["ram"]["hit_tokens"] > 1024


@pytest.mark.parametrize(
    ("kind", "split", "fault", "nth"),
    [("llama", "tensor", signal.SIGKILL, 1), ("qwen3_moe", "pipeline", signal.SIGKILL, 0)],
)
def test_two_shards_give_the_same_text_and_restart_together(single, tmp_path, kind, split, fault, nth):
    with Server(tiny_model(kind), "--shards", 2, "--split", split, home=tmp_path) as server:
        assert [stream(server, body) for body in BODIES] == single[kind]
        wait_until(lambda: not server.status()["cache"]["unsaved"], "the disk to catch up")
        before = runners(server)
        assert disturbed(server, lambda: server.signal("runner", fault, nth)) == single[kind]
        assert {runner["pid"] for runner in runners(server)}.isdisjoint(runner["pid"] for runner in before)
        assert server.status()["cache"]["disk"]["hit_tokens"] >= 1024


@pytest.mark.parametrize("mode", ["--replicas", "--shards"])
def test_a_killed_worker_and_a_cut_link_leave_the_text_unchanged(single, tmp_path, mode):
    with (
        private_network() as network,
        Worker(tmp_path / "worker", "--host", FAR, inside=network.inside) as worker,
        Server(tiny_model(), mode, 2, *worker.flags, "--heartbeat", 0.7, home=tmp_path / "home") as server,
    ):
        assert [runner["worker"] for runner in runners(server)] == [None, worker.address]

        def restart_worker():
            worker.kill()
            worker.start()

        assert disturbed(server, restart_worker) == single["llama"]

        wait_for_all(server)
        futures = in_background(server, BODIES)
        with runner_held(server, decoding(len(BODIES))) as let_go:
            network.cable("down")
            let_go()
        wait_until(lambda: not runners(server)[1]["ready"], "the cut to be noticed")
        network.cable("up")
        assert [future.result() for future in futures] == single["llama"]
        wait_for_all(server)
        assert "fell silent" in server.output
