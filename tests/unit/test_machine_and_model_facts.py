import sys
from unittest.mock import Mock

import pytest

from lungfish.actors.scheduler import Links
from lungfish.cluster.nodes import this_node
from lungfish.device import device_kind
from lungfish.errors import TooEarlyError
from lungfish.model_files import stamped
from lungfish.models.machine import Machine
from lungfish.models.weights import read_metadata
from lungfish.settings import ModelSpec, Settings
from tests.support.hub import model_folder


def test_only_the_files_that_are_loaded_count_as_weights(tmp_path):
    model, adapter = model_folder(tmp_path / "model", 1000), tmp_path / "adapter"
    (model / "consolidated.safetensors").write_bytes(bytes(1000))
    adapter.mkdir()
    for name in ("adapters.safetensors", "0000100_adapters.safetensors"):
        (adapter / name).write_bytes(bytes(10))
    spec = ModelSpec(name="m", path=model)
    world = Links(Mock(settings=Settings(model=spec, home=tmp_path)))
    assert world.weights_on_disk(spec) == read_metadata(model).size == 1000
    assert world.weights_on_disk(spec.model_copy(update={"adapter": adapter})) == 1010


@pytest.mark.skipif(sys.platform != "linux", reason="MLX's CUDA build is for Linux")
@pytest.mark.parametrize("memory", ["8192 MiB, 4096 MiB", "[N/A], [N/A]"])
def test_plans_are_made_for_the_device_that_a_runner_will_use(tmp_path, monkeypatch, memory):
    (tmp_path / "mlx_cuda_13-1.dist-info").mkdir()
    (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\ncase "$*" in *memory*) echo "{memory}";; *) echo 0; echo 1; esac')
    (tmp_path / "nvidia-smi").chmod(0o700)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    node = this_node(None, (), tmp_path)
    assert device_kind() == Machine(None).device == node.kind == "cuda"
    assert [device.gpu for device in node.devices] == ["0", "1"]
    assert Machine(None).ceiling.source.startswith("the GPU") == ("MiB" in memory)


def test_files_that_change_while_they_load_are_not_taken_for_one_model(tmp_path):
    spec = ModelSpec(name="m", path=model_folder(tmp_path / "model", 1000))
    with pytest.raises(TooEarlyError, match="changed while they were loaded"), stamped(spec):
        (spec.path / "model.safetensors").write_bytes(bytes(999))
