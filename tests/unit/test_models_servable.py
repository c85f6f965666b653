"""What is refused from config.json, and what is said of other programs' formats."""

import json

import pytest
from mlx_lm.utils import MODEL_REMAPPING

from lungfish.engine.loading import open_model
from lungfish.errors import StartupError
from lungfish.models.catalogue import BUILT_IN_TYPES
from lungfish.models.machine import Machine
from lungfish.models.resolve import Resolver
from lungfish.models.servable import config_problem
from lungfish.settings import ModelSpec
from tests.support.cli import complaint, lungfish
from tests.support.hub import Hub, model_files, model_folder

BLOB = "sha256-" + "ab" * 32


def packed(method, model_type="qwen3", **more):
    return {"model_type": model_type, "quantization_config": {"quant_method": method, **more}}


def test_all_that_the_engine_may_load_is_let_through():
    configs = [{"model_type": kind} for kind in (*MODEL_REMAPPING, *BUILT_IN_TYPES.values(), "lfm2-vl", "qwen3_5_mtp")]
    configs += [packed("awq"), packed("mxfp4"), packed("fp8", "deepseek_v3"), {"model_file": "own.py"}]
    configs += [packed("compressed-tensors", format="pack-quantized"), packed("fp8") | {"quantization": {"bits": 4}}]
    assert [config for config in configs if config_problem(config, "m")] == []


@pytest.mark.parametrize(
    ("config", "task", "expected"),
    [
        ({"model_type": "whisper"}, None, "the whisper architecture"),
        ({"model_type": "\x1b[2J\n"}, None, r"the \x1b[2J\n architecture"),
        ({"model_type": ["llama"]}, None, "has no model_type"),
        ({"model_type": "mpnet"}, None, "one of these: bert"),
        ({"model_type": "bert"}, "chat", "the bert architecture"),
        ({"model_type": "qwen3", "architectures": ["Qwen3ForSequenceClassification"]}, "reranking", "classifier's"),
        (packed("bitsandbytes"), None, "quantised with bitsandbytes"),
        (packed("fp8", weight_block_size=[128, 128]), None, "quantised with fp8"),
        (packed("gptq", bits=8), None, "gptq at 8 bits"),
        ({"model_type": "gemma3", "text_config": packed("compressed-tensors", format="float")}, None, "(float)"),
    ],
)
def test_what_cannot_be_served_is_told_from_its_config(config, task, expected):
    assert expected in config_problem(config, "m", task)


@pytest.fixture
def hub():
    with Hub() as hub:
        hub.repos["org/speech"] = model_files(model_type="whisper")
        hub.repos["org/finder"] = model_files(model_type="gemma3_text") | {"modules.json": b"[]"}
        hub.repos["org/coded"] = model_files(model_file="own.py")
        hub.repos["org/pickled"] = {"config.json": b"{}", "pytorch_model.bin": b"no"}
        yield hub


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["pull", "--force", "org/speech"], "org/speech is of the whisper architecture"),
        (["serve", "--model", "org/finder"], "does not serve for embedding"),
        (["serve", "--model", "org/coded"], "--trust-remote-code"),
        (["pull", "org/pickled"], "has no weights"),
    ],
)
def test_it_is_refused_before_any_download(tmp_path, hub, arguments, expected):
    line = complaint(lungfish(tmp_path, *arguments, **hub.variables))
    assert expected in line
    assert "Download it again" not in line
    assert not list(tmp_path.glob("hf/hub/models--*"))


def test_weights_that_cannot_be_served_are_passed_over_and_a_pull_with_a_catch_is_not_ready(tmp_path, hub):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/models.toml").write_text("[models.m]\nweights = ['org/speech', 'org/coded']")
    result = lungfish(tmp_path, "pull", "m", **hub.variables)
    assert result.stdout.startswith(f"m is downloaded, in {tmp_path}/hf/hub/models--org--coded")
    assert "--trust-remote-code" in result.stderr


def test_what_is_already_here_gets_the_same_cause_everywhere(tmp_path):
    folder = model_folder(tmp_path / "home/speech", model_type="whisper")
    (tmp_path / "home/models.toml").write_text("[models.m]\npath = 'speech'")
    assert "whisper architecture" in complaint(lungfish(tmp_path, "pull", "m"))
    assert "whisper architecture" in json.loads(lungfish(tmp_path, "models", "--json").stdout)[0]["problem"]
    with pytest.raises(StartupError, match="whisper architecture"):
        open_model(ModelSpec(name="m", path=folder))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Model.Q4_K_M.GGUF", "is a GGUF file"),
        ("renamed.bin", "is a GGUF file"),
        (f"models/blobs/{BLOB}", "one of Ollama's blobs"),
        ("models/blobs", "Ollama's store"),
        ("models", "Ollama's store"),
        ("models/manifests/registry.ollama.ai/library/qwen3/8b", "Ollama's manifest"),
        ("llama3.2:3b", "as Ollama names its models"),
        ("hf.co/org/model-GGUF:Q4_K_M", "as Ollama names its models"),
        ("https://huggingface.co/org/model/resolve/main/m.gguf?download=true", "names a GGUF file"),
    ],
)
def test_gguf_and_ollamas_files_are_named_for_what_they_are(tmp_path, monkeypatch, name, expected):
    monkeypatch.chdir(tmp_path)
    manifest = "models/manifests/registry.ollama.ai/library/qwen3/8b"
    for file in ("Model.Q4_K_M.GGUF", "renamed.bin", f"models/blobs/{BLOB}", manifest):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_bytes(b"GGUF\3\0\0\0")
    with pytest.raises(StartupError, match=f"{expected}.*mlx-community"):
        Resolver(tmp_path, Machine(None), print).resolve(name, {}, None)
