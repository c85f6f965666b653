"""What keeps a cluster from starting is named in one line, and `lungfish placement` says so beforehand."""

import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from lungfish import build
from lungfish.errors import EXIT_CONFIGURATION, EXIT_TEMPORARY
from tests.support.cli import complaint, lungfish
from tests.support.cluster import Worker
from tests.support.hub import model_folder
from tests.support.models import tiny_adapter, tiny_model
from tests.support.server import Server, environment


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worker")
    (folder / "home").mkdir()
    (folder / "home/models.toml").write_text('[serve]\nmemory_budget = "1GiB"')
    with Worker(folder / "home", cwd=folder) as worker:
        yield worker


@pytest.fixture
def two_copies(worker, tmp_path, monkeypatch):
    """As on two machines, one path names one folder for the server and another for the worker."""
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    monkeypatch.chdir(tmp_path)
    name = tmp_path.name
    ours, theirs = (shutil.copytree(tiny_model(), folder / name) for folder in (tmp_path, worker.home.parent))
    return Path("/proc/self/cwd", name), ours, theirs


def placement(home, model, *flags):
    command = [sys.executable, "-m", "lungfish", "placement", model, *flags, "--json"]
    found = json.loads(subprocess.run(command, env=environment(home), capture_output=True, check=True).stdout)
    by_flags = {each["flags"]: each for each in found}
    assert len(found) == len(by_flags)
    return by_flags


def refusal(model, *flags, home, status=EXIT_CONFIGURATION, env=None):
    server = Server(model, *flags, home=home, env=env)
    [line] = [line for line in server.failure().splitlines() if not line.startswith("{")]
    assert server.process.returncode == status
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


def test_another_build_of_the_same_version_is_refused(worker, tmp_path):
    package = shutil.copytree(Path(build.__file__).parent, tmp_path / "other" / "lungfish")
    (package / "added.py").write_text("")
    variables = {"PYTHONPATH": str(package.parent)}
    output = Server(tiny_model(), "--replicas", 2, *worker.flags, home=tmp_path / "home", env=variables).failure()
    assert f"(build {build.build_id()})" in output
    assert "Install the same" in output


def test_an_unreachable_worker_fails_the_start_so_that_a_service_tries_again(worker, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        flags = ("--replicas", 2, "--workers", address, "--secret-file", worker.secret_file)
        line = refusal(tiny_model(), *flags, home=tmp_path, status=EXIT_TEMPORARY, env={"LUNGFISH_SERVICE": "launchd"})
        assert f"Cannot reach the worker {address}: Connection refused" in line


def test_different_weights_are_refused_by_name(worker, two_copies, tmp_path):
    model, _, theirs = two_copies
    shutil.copy(tiny_model(seed=1) / "model.safetensors", theirs)
    line = refusal(model, "--replicas", 2, *worker.flags, home=tmp_path / "home")
    assert f"{worker.address} has different weights of {model}" in line


def test_replicas_with_their_own_copies_of_large_weights_share_one_disk_cache(worker, two_copies, tmp_path):
    model, *copies = two_copies
    for copy in copies:
        with (copy / "unused.safetensors").open("wb") as sparse:
            sparse.truncate(2**31)
    with Server(model, "--replicas", 2, *worker.flags, home=tmp_path / "home"):
        assert re.search(f"^runner .* {worker.address}$", lungfish(tmp_path, "status").stdout, re.MULTILINE)
        # Each runner notes the setup that it has checked in its own home folder.
        ours, theirs = (
            {path.name for path in (home / "checked").iterdir()} for home in (tmp_path / "home", worker.home)
        )
    assert len(ours) == 1
    assert ours <= theirs


@pytest.mark.parametrize(
    ("kind", "shards", "words"),
    [("gemma3_text", 2, ["cannot be split over 2", "--replicas 2"]), ("llama", 3, ["heads", "would work: --shards 2"])],
)
def test_a_model_that_cannot_be_split_says_what_would_work(tmp_path, kind, shards, words):
    line = refusal(tiny_model(kind), "--shards", shards, home=tmp_path)
    assert [word for word in words if word not in line] == []


def test_placement_lists_each_way_once_with_its_nodes(worker, tmp_path):
    host, port = worker.address.split(":")
    by_flags = placement(tmp_path, tiny_model(), *worker.flags, "--workers", f"[{host}]:{port},{worker.address}")
    assert list(by_flags) == ["", "--replicas 2", "--shards 2", "--shards 2 --split pipeline"]
    sharded = by_flags["--shards 2"]
    assert (sharded["split"], sharded["transport"], sharded["problem"]) == ("tensor", "ring", None)
    assert [(load["device"], load["ceiling"]) for load in sharded["loads"]][1] == (worker.address, 2**30)
    assert sharded["loads"][0]["weights"] < by_flags[""]["loads"][0]["weights"]
    assert by_flags["--shards 2 --split pipeline"]["problem"]


def test_placement_judges_the_weights_that_serve_would_take_for_each_way(worker, tmp_path):
    for name, size in (("large", 1000 << 20), ("small", 100 << 20)):
        model_folder(tmp_path / name, size, intermediate_size=4096, rms_norm_eps=1e-5)
    (tmp_path / "models.toml").write_text('[models.m]\nweights = ["./large", "./small"]\nmin_context = 256\n')
    found = placement(tmp_path, "m", *worker.flags, "--memory-budget", "1GiB")
    workable = {flags: Path(each["weights"]).name for flags, each in found.items() if not each["problem"]}
    assert workable == {"": "small", "--replicas 2": "small", "--shards 2": "large"}


def test_placement_offers_no_way_to_run_a_model_that_mlx_lm_lacks(tmp_path):
    model = model_folder(tmp_path / "model", model_type="nosuch")
    assert 'does not know the model_type "nosuch"' in complaint(lungfish(tmp_path, "placement", model))


def test_a_model_with_an_adapter_is_split_by_pipeline(tmp_path):
    model = tiny_model("qwen3_moe")
    (tmp_path / "models.toml").write_text(f'[models.m]\npath = "{model}"\nadapter = "{tiny_adapter(model)}"\n')
    found = placement(tmp_path, "m")
    assert found["--shards 2"]["split"] == "pipeline"
    assert "adapter" in found["--shards 2 --split tensor"]["problem"]
