"""Which models pool, under which names, and which are refused for what their files ask."""

import json
import sys
from pathlib import Path

import pytest
import trio

from lungfish.cluster.launch import plan_launch
from lungfish.errors import StartupError
from lungfish.models import WrongModelError, lookup, served
from lungfish.models.recipe import read_recipe
from lungfish.models.tasks import task_of
from lungfish.settings import ModelSpec, Settings
from tests.support.cli import complaint, lungfish
from tests.support.hub import Hub, model_files, model_folder
from tests.support.pooling import embedding_files, modules, write

pytest.importorskip("mlx_vlm")

CLASSIFIER = {"architectures": ["BertForSequenceClassification"]}
BARE = dict.fromkeys(embedding_files())


def spec_of(folder, files=None, **config):
    write(model_folder(folder, **{"model_type": "bert"} | config), embedding_files())
    write(folder, files or {})
    return ModelSpec(name=folder.name, path=folder, task=task_of(folder))


@pytest.mark.parametrize(
    ("name", "config", "files", "task"),
    [
        ("m", {"model_type": "qwen3"}, {}, "embedding"),
        ("m", {"model_type": "qwen3"}, BARE, "chat"),
        ("m", {"model_type": "qwen3"}, {"modules.json": modules("LogitScore")}, "reranking"),
        ("m", CLASSIFIER, BARE, "reranking"),
        ("m", {"model_type": "mpnet"}, BARE, "embedding"),
        ("models--org--Qwen3-Reranker-4B-8bit/snapshots/abc", {"model_type": "qwen3"}, BARE, "reranking"),
        ("Qwen3-Embedding-models/chat", {"model_type": "qwen3"}, BARE, "chat"),
    ],
)
def test_a_model_s_task_is_told_from_its_files(tmp_path, name, config, files, task):
    assert spec_of(tmp_path / name, files, **config).task == task


@pytest.mark.parametrize(
    ("config", "files", "said"),
    [
        ({}, {"modules.json": modules("Pooling", "Dense", "Normalize")}, "Dense module in 2_Dense"),
        ({}, {"modules.json": modules("Normalize", "Pooling")}, "Pooling module in 2_Pooling"),
        ({}, {"modules.json": [*modules(), {"type": "own.Pooling", "path": "1_Pooling"}]}, "own.Pooling"),
        ({}, {"modules.json": modules()}, "no Pooling module"),
        ({}, {"modules.json": [3]}, "damaged"),
        ({}, {"1_Pooling/config.json": None}, "no 1_Pooling/config.json"),
        ({}, {"1_Pooling/config.json": {"pooling_mode": "median"}}, "pools by median"),
        ({}, {"sentence_bert_config.json": {"modality_config": {"message": {}}}}, "with a template"),
        ({}, {"sentence_bert_config.json": {"query_length": 32}}, "sets query_length"),
        ({"quantization": {"bits": 4}}, BARE, "no modules.json"),
        ({"model_type": "qwen3"}, {"1_Pooling/config.json": None}, "no 1_Pooling/config.json"),
        ({"model_type": "qwen3"}, {"modules.json": modules("LogitScore")}, "no 1_LogitScore/config.json"),
        ({"model_type": "mpnet"}, {}, "mpnet architecture"),
        ({"position_embedding_type": "alibi"}, {}, "alibi position"),
        ({"model_type": "qwen2", "auto_map": {"AutoModel": "own.Model"}}, {}, "Python code"),
        ({"model_file": "own.py"}, {}, "Python code"),
        ({"model_type": "llama", "is_causal": False}, {}, "another direction"),
        (CLASSIFIER | {"id2label": {"0": "no", "1": "yes"}}, BARE, "2 labels"),
        (CLASSIFIER | {"sbert_ce_default_activation_function": "torch.nn.ReLU"}, BARE, "through torch.nn.ReLU"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, config, files, said):
    with pytest.raises(StartupError, match=said):
        read_recipe(spec_of(tmp_path / "m", files, **config))


def test_older_files_and_the_tables_of_positions_are_read(tmp_path):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False, "pooling_mode_cls_token": True}
    files = {"1_Pooling/config.json": flags, "sentence_bert_config.json": None}
    recipe = read_recipe(spec_of(tmp_path / "a", files, model_type="roberta", max_position_embeddings=514))
    assert (recipe.modes, recipe.length) == (("cls", "mean"), 512)
    recipe = read_recipe(spec_of(tmp_path / "b", BARE | {"tokenizer_config.json": {"model_max_length": 300}}))
    assert (recipe.modes, recipe.normalised, recipe.length) == (("mean",), False, 300)


def test_qwen_s_own_models_need_no_folders_of_modules(tmp_path):
    embedder = spec_of(tmp_path / "Qwen3-Embedding-8bit", {"1_Pooling/config.json": None}, model_type="qwen3")
    reranker = spec_of(tmp_path / "Qwen3-Reranker-8bit", {"modules.json": modules("LogitScore")}, model_type="qwen3")
    assert [read_recipe(it).modes for it in (embedder, reranker)] == [("lasttoken",)] * 2


def test_only_an_encoder_needs_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    read_recipe(spec_of(tmp_path / "decoder", model_type="qwen3"))
    with pytest.raises(StartupError, match=r"pip install 'lungfish\[vlm\]'"):
        read_recipe(spec_of(tmp_path / "encoder"))


def test_a_pooling_model_is_not_split(tmp_path):
    spec = spec_of(tmp_path / "m")
    with pytest.raises(StartupError, match="second server"):
        trio.run(plan_launch, spec, Settings(model=spec, home=tmp_path, shards=2))


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    return Settings(model=ModelSpec(name="talker", path=model_folder(tmp_path / "talker")), home=tmp_path / "home")


def refusal(name, settings, task):
    with pytest.raises(WrongModelError) as caught:
        lookup(name, settings, task)
    return str(caught.value)


def test_no_request_gets_a_model_of_another_task_or_one_that_it_did_not_name(tmp_path, settings):
    assert "lungfish pull all-MiniLM-L6-v2" in refusal(None, settings, "embedding")
    assert "is not downloaded" in refusal("Qwen/Qwen3-Embedding-0.6B", settings, "embedding")
    spec_of(tmp_path / "hf/hub/models--sentence-transformers--all-MiniLM-L6-v2/snapshots/abc")
    for name in (None, "all-minilm-l6-v2", "sentence-transformers/all-MiniLM-L6-v2"):
        assert lookup(name, settings, "embedding").name == "all-MiniLM-L6-v2"
    assert "Name an embedding model: all-MiniLM-L6-v2." in refusal("text-embedding-3-small", settings, "embedding")
    for name in ("talker", "Qwen3.5-9B"):
        assert "is a chat model" in refusal(name, settings, "embedding")
    for name in ("all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2", "Qwen3-Embedding-0.6B"):
        assert "is an embedding model" in refusal(name, settings, "chat")
        assert "is an embedding model" in refusal(name, settings, "reranking")

    embedding = settings.model_copy(update={"model": spec_of(tmp_path / "own")})
    assert lookup(None, embedding, "embedding").name == "own"
    assert "no model answers" in refusal("other", embedding, "embedding")
    assert "the default model, own, is an embedding model" in refusal("claude-x", embedding, "chat")


def test_models_toml_can_state_a_task(tmp_path, settings):
    folder = model_folder(tmp_path / "home/Qwen3-Reranker", model_type="qwen3")
    (settings.home / "models.toml").write_text(
        f"[models.a]\npath = '{folder}'\n[models.b]\npath = '{folder}'\ntask = 'chat'"
    )
    assert [spec.task for spec in served(settings)] == ["chat", "reranking", "chat"]


def test_a_pulled_model_has_its_files_and_answers_to_its_hub_id(tmp_path, settings):
    files = embedding_files("cls") | {"modules.json": modules("Pooling")}
    with Hub() as hub:
        hub.repos["org/finder"] = model_files(model_type="bert") | {k: json.dumps(v).encode() for k, v in files.items()}
        assert "no model answers" in refusal("org/finder", settings, "embedding")
        result = lungfish(tmp_path, "pull", "--json", "org/finder", **hub.variables)
    spec = lookup("org/finder", settings, "embedding")
    assert [json.loads(line)["status"] for line in result.stdout.splitlines()][-2:] == ["downloading", "done"]
    assert spec.path == Path(json.loads(result.stdout.splitlines()[-1])["path"])
    assert read_recipe(spec).modes == ("cls",)
    assert served(settings) == [settings.model, spec]
    assert "is an embedding model" in refusal("org/finder", settings, "chat")

    listed = json.loads(lungfish(tmp_path, "models", "--json").stdout)[-1]
    assert (listed["name"], listed["task"], listed["context"]) == ("org/finder", "embedding", 96)


def test_a_snapshot_is_pooled_by_a_guess_only_once_the_hub_is_known_to_have_no_more(tmp_path, settings):
    spec_of(tmp_path / "hf/hub/models--org--bare/snapshots/abc", BARE)  # All that transformers downloads.
    assert "no model answers" in refusal("org/bare", settings, "embedding")
    lungfish(tmp_path, "pull", "org/bare")  # Offline, this only makes it known.
    with pytest.raises(StartupError, match=r"no modules\.json.*lungfish pull"):
        read_recipe(lookup("org/bare", settings, "embedding"))
    with Hub() as hub:
        hub.repos["org/bare"] = model_files(model_type="bert")
        lungfish(tmp_path, "pull", "org/bare", **hub.variables)
    assert read_recipe(lookup("org/bare", settings, "embedding")).modes == ("mean",)


def test_commands_say_at_once_what_is_wrong_with_such_a_model(tmp_path):
    dense = spec_of(tmp_path / "dense", {"modules.json": modules("Pooling", "Dense")}).path
    assert "Dense module" in complaint(lungfish(tmp_path, "serve", "--model", dense, "--port", 0))
    assert "Give --model a chat model" in complaint(lungfish(tmp_path, "selftest", "--model", dense))
    doctor = lungfish(tmp_path, "doctor", "--port", 0, LUNGFISH_MODEL=dense)
    assert (doctor.returncode, "Dense module" in doctor.stdout) == (1, True)
