"""What keeps a cluster from starting is named in one line, and `lungfish placement` says so beforehand."""

import json
import shutil
import socket
import subprocess
import sys

import pytest

from lungfish.errors import EXIT_CONFIGURATION
from tests.support.cluster import Worker
from tests.support.models import tiny_model
from tests.support.server import Server, environment, wait_until


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with Worker(tmp_path_factory.mktemp("worker") / "home", "--memory-budget", "1GiB") as worker:
        yield worker


def refusal(model, *flags, home):
    server = Server(model, *flags, home=home)
    [line] = [line for line in server.failure().splitlines() if not line.startswith("{")]
    assert server.process.returncode == EXIT_CONFIGURATION
    return line


def test_the_workers_secret_is_for_its_owner_alone(worker):
    assert worker.secret_file.stat().st_mode & 0o777 == 0o600


def test_a_wrong_secret_is_refused(worker, tmp_path):
    (tmp_path / "wrong").write_text("x" * 64)
    flags = ("--replicas", 2, "--workers", worker.address, "--secret-file", tmp_path / "wrong")
    assert f"{worker.address} has another secret" in refusal(tiny_model(), *flags, home=tmp_path / "home")


def test_other_versions_are_refused_by_name(worker, tmp_path):
    (tmp_path / "mlx_lm-0.1.2.dist-info").mkdir()
    (tmp_path / "mlx_lm-0.1.2.dist-info" / "METADATA").write_text("Name: mlx-lm\nVersion: 0.1.2\n")
    server = Server(
        tiny_model(), "--replicas", 2, *worker.flags, home=tmp_path / "home", env={"PYTHONPATH": str(tmp_path)}
    )
    assert "mlx-lm 0.1.2. Install the same" in server.failure()


def test_an_unreachable_worker_fails_the_start(worker, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        flags = ("--replicas", 2, "--workers", address, "--secret-file", worker.secret_file)
        assert f"Cannot reach the worker {address}: Connection refused" in refusal(tiny_model(), *flags, home=tmp_path)


def test_different_weights_are_refused_by_name(worker, tmp_path):
    """On one machine both see the same folder, so it is changed once the server has taken its fingerprint."""
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    with Server(model, "--replicas", 2, *worker.flags, home=tmp_path / "home") as server:
        shutil.copy(tiny_model(seed=1) / "model.safetensors", model)
        server.signal("runner", nth=1)
        [*_, death] = wait_until(lambda: [each for each in server.logged("actor died") if "weights" in each["cause"]])
        assert f"{worker.address} has different weights of {model}" in death["cause"]
        assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("kind", "shards", "words"),
    [("gemma3_text", 2, ["cannot be split over 2", "--replicas 2"]), ("llama", 3, ["heads", "would work: --shards 2"])],
)
def test_a_model_that_cannot_be_split_says_what_would_work(tmp_path, kind, shards, words):
    line = refusal(tiny_model(kind), "--shards", shards, home=tmp_path)
    assert [word for word in words if word not in line] == []


def test_placement_lists_each_way_once_with_its_nodes(worker, tmp_path):
    command = [sys.executable, "-m", "lungfish", "placement", tiny_model(), *worker.flags, "--json"]
    found = json.loads(subprocess.run(command, env=environment(tmp_path), capture_output=True, check=True).stdout)
    by_flags = {each["flags"]: each for each in found}
    assert list(by_flags) == ["", "--replicas 2", "--shards 2", "--shards 2 --split pipeline"]
    assert len(found) == len(by_flags)
    sharded = by_flags["--shards 2"]
    assert (sharded["split"], sharded["transport"], sharded["problem"]) == ("tensor", "ring", None)
    assert [(load["device"], load["ceiling"]) for load in sharded["loads"]][1] == (worker.address, 2**30)
    assert sharded["loads"][0]["weights"] < by_flags[""]["loads"][0]["weights"]
    assert by_flags["--shards 2 --split pipeline"]["problem"]
