import json
import shutil
import subprocess
import sys

import pytest

from lungfish.engine.loading import load_model
from lungfish.errors import StartupError
from lungfish.settings import ModelSpec
from tests.support.engine import PlainBackend
from tests.support.models import tiny_adapter, tiny_model


def refusal(path, **spec):
    with pytest.raises(StartupError) as caught:
        load_model(ModelSpec(name="tiny", path=path, **spec), PlainBackend(), 0)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1000])


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "line 1"),
        (lambda folder: (folder / "config.json").write_text("{}"), "missing 'model_type'"),
        (lambda folder: (folder / "model.safetensors").unlink(), "No safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"version https://git-lfs"), "header"),
        (lambda folder: truncate(folder / "model.safetensors"), "incomplete download"),
        (lambda folder: configure(folder, model_type="newfangled"), "newfangled not supported"),
        (lambda folder: configure(folder, num_hidden_layers=1), "not laid out as MLX expects"),
        (lambda folder: configure(folder, intermediate_size=8), "not laid out as MLX expects"),
        (lambda folder: configure(folder, num_hidden_layers=30), "Missing"),
    ],
)
def test_a_damaged_model_is_refused_in_one_line(folder, damage, cause):
    damage(folder)
    message = refusal(folder)
    assert str(folder) in message
    assert cause in message


def test_a_models_own_code_runs_only_when_it_is_trusted(folder):
    ran = folder / "ran"
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w').close()\nfrom mlx_lm.models.llama import Model, ModelArgs")
    configure(folder, model_file="own.py")
    assert "--trust-remote-code" in refusal(folder)
    assert not ran.exists()
    load_model(ModelSpec(name="tiny", path=folder, trust_remote_code=True), PlainBackend(), 0)
    assert ran.exists()


def test_a_folder_that_is_no_adapter_is_refused(tmp_path):
    assert "no adapter_config.json" in refusal(tiny_model(), adapter=tmp_path)


def test_another_models_adapter_is_refused():
    assert "does not match" in refusal(tiny_model(), adapter=tiny_adapter(tiny_model(intermediate_size=64)))


def test_a_runner_stands_by_without_transformers_or_the_extra_and_can_import_them_later():
    program = """
import sys
from lungfish.actors.runner import stand_by
from lungfish.settings import ModelSpec, Settings
stand_by(Settings(model=ModelSpec(name="m", path="m"), home="home"))
print(sorted({"mlx_lm", "transformers", "mlx_vlm", "PIL"} & sys.modules.keys()))
from transformers import AutoTokenizer
print(hasattr(AutoTokenizer, "from_pretrained"))
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["['mlx_lm']", "True"]
