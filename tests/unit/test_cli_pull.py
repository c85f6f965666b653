import json
import socket
import subprocess
import threading
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

from tests.support.cli import command, complaint, lungfish, variables
from tests.support.hub import Hub, model_files, model_folder
from tests.support.server import wait_until

FILES = model_files()
WEIGHTS = FILES["model.safetensors"]


@pytest.fixture
def hub():
    with Hub() as hub:
        hub.repos["org/model"] = FILES | {"pytorch_model.bin": b"no", "onnx/config.json": b"no"}
        yield hub


def pulled(folder, hub, *arguments):
    result = lungfish(folder, "pull", "--json", *arguments, **hub.variables)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def files_of(lines):
    return {file.name: file.read_bytes() for file in Path(lines[-1]["path"]).iterdir()}


def test_pull_puts_only_what_is_needed_in_the_hub_cache(tmp_path, hub):
    lines = pulled(tmp_path, hub, "org/model")
    assert files_of(lines) == FILES
    assert lines[-2]["completed"] == lines[-2]["total"] == sum(map(len, FILES.values()))
    assert try_to_load_from_cache("org/model", "model.safetensors", cache_dir=tmp_path / "hf/hub")


def test_a_killed_pull_goes_on_from_where_it_stopped(tmp_path, hub):
    killed = threading.Event()

    def stall(stream, content):
        stream.write(content[: len(content) // 2])
        killed.wait()
        return 0

    whole, hub.send = hub.send, stall
    with subprocess.Popen(command("pull", "org/model"), env=variables(tmp_path, **hub.variables)) as process:
        wait_until(lambda: any(file.stat().st_size > len(WEIGHTS) // 3 for file in tmp_path.rglob("*.lungfish.*")))
        process.kill()
    killed.set()
    hub.send = whole

    assert files_of(pulled(tmp_path, hub, "org/model")) == FILES
    assert hub.weights_sent < len(WEIGHTS) * 2 // 3


def test_a_connection_that_keeps_breaking_still_gets_there(tmp_path, hub):
    hub.send = lambda stream, content: stream.write(content[:300_000])
    assert files_of(pulled(tmp_path, hub, "org/model")) == FILES


def test_weights_that_arrive_damaged_are_not_kept(tmp_path, hub):
    hub.send = lambda stream, content: stream.write(content[::-1])
    result = lungfish(tmp_path, "pull", "--json", "org/model", **hub.variables)
    assert "arrived damaged" in complaint(result)
    assert json.loads(result.stdout.splitlines()[-1])["status"] == "error"
    assert not [file for file in tmp_path.rglob("*") if file.stat().st_size == len(WEIGHTS)]


def test_weights_are_chosen_before_any_are_downloaded_and_then_need_no_hub(tmp_path, hub):
    hub.repos["org/huge"], hub.claimed["org/huge"] = FILES, 2**45
    (tmp_path / "home").mkdir()
    (tmp_path / "home/models.toml").write_text('[models.m]\nweights = ["org/huge", "org/model"]\nmin_context = 64')
    assert pulled(tmp_path, hub, "m")[-1]["weights"] == "org/model"
    assert hub.weights_sent == len(WEIGHTS)

    hub.requests.clear()
    taken = hub.variables["HF_ENDPOINT"].rpartition(":")[2]  # So it gets as far as listening, and no further.
    assert "is in use" in complaint(lungfish(tmp_path, "serve", "--model", "m", "--port", taken, **hub.variables))
    assert hub.requests == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["pull", "org/gated"], "org/gated is gated. Accept its terms"),
        (["serve", "--model", "org/missing"], "neither a folder nor a public model"),
        (["pull", "org/gguf"], "org/gguf has only GGUF weights"),
        (["pull", "org/huge"], "does not fit: its weights need 1024.0 TiB"),
        (["pull", "org/huge", "--force"], "needs 1024.0 TiB of disk"),
    ],
)
def test_what_cannot_be_pulled_gets_one_line_and_no_download(tmp_path, hub, arguments, expected):
    hub.repos |= {"org/gated": FILES, "org/gguf": {"model-q4.gguf": b"GGUF"}, "org/huge": FILES}
    hub.gated.add("org/gated")
    hub.claimed["org/huge"] = 2**50
    assert expected in complaint(lungfish(tmp_path, *arguments, **hub.variables))
    assert hub.weights_sent == 0


def test_a_hub_that_is_down_gets_one_line(tmp_path):
    with Hub() as hub:
        pass
    assert "Cannot reach" in complaint(lungfish(tmp_path, "pull", "org/model", **hub.variables))


def test_a_silent_hub_does_not_keep_downloaded_weights_from_serving(tmp_path):
    model_folder(tmp_path / "home/here")
    (tmp_path / "home/models.toml").write_text('[models.m]\nweights = ["org/better", "org/good", "./here"]')
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        online = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_OFFLINE": None}
        output = lungfish(tmp_path, "serve", "--model", "m", "--port", port, **online).stderr
    assert "Passing over" in output
    assert "is in use" in output  # It got as far as listening.


def test_better_weights_that_fail_to_download_do_not_keep_others_from_serving(tmp_path, hub):
    model_folder(tmp_path / "home/here")
    (tmp_path / "home/models.toml").write_text('[models.m]\nweights = ["org/model", "./here"]\nmin_context = 64')
    hub.send = lambda stream, content: stream.write(content[::-1])
    taken = hub.variables["HF_ENDPOINT"].rpartition(":")[2]
    output = lungfish(tmp_path, "serve", "--model", "m", "--port", taken, **hub.variables).stderr
    assert f"Serving {tmp_path}/home/here meanwhile" in output
    assert "is in use" in output


def test_models_shows_size_and_context_before_a_download(tmp_path, hub):
    hub.repos["mlx-community/Qwen3-0.6B-4bit"] = model_files(max_position_embeddings=512)
    hub.repos["mlx-community/Qwen3.8-27B-4bit"] = FILES
    hub.claimed["mlx-community/Qwen3.8-27B-4bit"] = 2**45
    asked = lungfish(tmp_path, "models", **hub.variables).stdout
    rows = {line.split()[0]: line.split()[1:-2] for line in asked.splitlines()}
    assert rows["Qwen3-0.6B"] == ["1.0", "MiB", "no", "512"]
    assert rows["Qwen3.8-27B"] == ["32.0", "TiB", "no", "too", "large"]
    assert lungfish(tmp_path, "models").stdout == asked  # Offline, from the answers that were kept.

    pulled(tmp_path, hub, "qwen3-0.6b")
    listed = json.loads(lungfish(tmp_path, "models", "--json").stdout)
    assert [row["name"] for row in listed if row["downloaded"]] == ["Qwen3-0.6B"]
