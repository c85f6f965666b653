"""Which models a request can name."""

import json

import pytest
from huggingface_hub import constants
from structlog.testing import capture_logs

from lungfish.models import lookup, served
from lungfish.models.machine import Machine
from lungfish.models.resolve import Resolver
from lungfish.models.unknown_names import MOST_NAMES
from lungfish.settings import ModelSpec, Settings
from tests.support.cli import lungfish
from tests.support.hub import Hub, model_files, model_folder


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    home = tmp_path / "home"
    return Settings(model=ModelSpec(name="default", path=model_folder(home / "default")), home=home)


def cached(user, repo, **config):
    return model_folder(user / f"hf/hub/models--{repo.replace('/', '--')}/snapshots/c0ffee", **config)


def resolve(settings, name):
    return Resolver(settings.home, Machine(None), print).resolve(name, {}, None)


def names(settings):
    return [spec.name for spec in served(settings)]


def test_another_programs_download_is_out_of_reach_until_it_is_served(tmp_path, settings):
    with Hub() as hub:
        hub.repos["org/Model"] = model_files()
        assert lungfish(tmp_path, "placement", "org/Model", **hub.variables).returncode == 0
    snapshot = cached(tmp_path, "org/Model")
    assert (lookup("org/Model", settings).name, names(settings)) == ("default", ["default"])
    resolve(settings, "org/Model")
    assert (lookup("ORG/model", settings).path, names(settings)) == (snapshot, ["default", "org/Model"])


def test_a_hub_id_gives_exactly_its_weights_and_none_are_offered_twice(tmp_path, settings):
    paths = {repo: cached(tmp_path, repo) for repo in ("org/best", "org/second", "org/base")}
    cached(tmp_path, "mlx-community/Qwen3.5-9B-4bit")
    (settings.home / "models.toml").write_text(
        "[models.m]\nweights = ['org/best', 'org/second']\n[models.tuned]\nweights = 'org/base'\nadapter = 'lora'"
    )
    found = [lookup(repo, settings) for repo in paths]
    assert [(spec.path, spec.adapter) for spec in found] == [(path, None) for path in paths.values()]
    assert (found[0].name, lookup("mlx-community/Qwen3.5-9B-4bit", settings).name) == ("m", "Qwen3.5-9B")
    expected = ["m", "tuned", "Qwen3.5-9B", "org/second", "org/base"]
    assert names(settings) == ["default", *expected]
    tuned = settings.model_copy(update={"model": lookup("tuned", settings)})
    assert lookup("org/base", tuned).adapter is None
    listed = json.loads(lungfish(tmp_path, "models", "--json").stdout)
    assert [row["name"] for row in listed if row["downloaded"]] == expected


@pytest.mark.parametrize("name", ["tuned", "Qwen3-0.6B"])
def test_a_built_ins_hub_id_gives_its_weights_alone_when_the_default_model_has_an_adapter(tmp_path, settings, name):
    path = cached(tmp_path, repo := "mlx-community/Qwen3-0.6B-4bit")
    tuned = settings.model_copy(update={"model": ModelSpec(name=name, path=path, adapter=tmp_path / "lora")})
    found = lookup(repo, tuned)
    assert (found.path, found.adapter, names(tuned)) == (path, None, [name, repo])


def test_the_default_model_keeps_its_hub_id_when_a_pull_updates_it(tmp_path, settings):
    repo = "mlx-community/Qwen3-0.6B-4bit"
    older = cached(tmp_path, repo)
    running = settings.model_copy(update={"model": resolve(settings, "Qwen3-0.6B")})
    model_folder(older.with_name("newer"))
    (older.parents[1] / "refs").mkdir()
    (older.parents[1] / "refs/main").write_text("newer")
    assert (lookup(repo, running).path, names(running)) == (older, ["Qwen3-0.6B"])


def test_each_unknown_name_is_warned_of_once_and_a_built_in_with_how_to_pull_it(settings):
    (settings.home / "models.toml").write_text("[models.gone]\npath = 'moved'")
    asked = (
        "gpt-4o",
        "GPT-4o",
        "default",
        None,
        "qwen3.5-9b",
        "mlx-community/Qwen3.5-9B-4bit",
        "gone",
        "\x1b[2J\ud800",
    )
    with capture_logs() as lines:
        assert {lookup(name, settings).name for name in asked * 2} == {"default"}
    other, built_in, by_id, gone, odd = lines
    assert (other["name"], other["model"], other["log_level"]) == ("gpt-4o", "default", "warning")
    assert "`lungfish pull Qwen3.5-9B`" in built_in["advice"]
    assert "`lungfish pull mlx-community/Qwen3.5-9B-4bit`" in by_id["advice"]
    assert "moved does not exist" in gone["advice"]
    assert odd["name"].isprintable()


def test_the_warnings_are_bounded_in_number_and_length(settings):
    with capture_logs() as lines:
        for number in range(2 * MOST_NAMES):
            lookup(f"{number}" + "x" * 10_000, settings)
    assert len(lines) == MOST_NAMES + 1
    assert "not logged" in lines[-1]["event"]
    assert max(len(str(line)) for line in lines) < 1000


@pytest.mark.parametrize(
    ("folder", "files"),
    [
        (".lmstudio/models", {}),
        (".cache/lm-studio/models", {}),
        (".lmstudio/models", {".lmstudio/settings.json": "{", ".lmstudio-home-pointer": ""}),
        ("moved/models", {".lmstudio-home-pointer": "USER/moved\n"}),
        ("big disk", {".lmstudio/settings.json": '{"downloadsFolder": "USER/big disk"}'}),
    ],
)
def test_lm_studios_mlx_models_can_be_named_wherever_it_keeps_them(tmp_path, settings, folder, files):
    model = model_folder(tmp_path / folder / "pub/Model-MLX-4bit")
    (model_folder(tmp_path / folder / "pub/Model-GGUF") / "model.safetensors").rename(
        model.parent / "Model-GGUF/m.gguf"
    )
    (tmp_path / folder / ".DS_Store").touch()
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text.replace("USER", str(tmp_path)))
    assert names(settings) == ["default", "pub/Model-MLX-4bit"]
    assert lookup("pub/model-mlx-4bit", settings).path == resolve(settings, "pub/Model-MLX-4bit").path == model
    assert lookup("pub/../pub/Model-MLX-4bit", settings).name == "default"


def test_lm_studios_copy_takes_settings_and_yields_to_the_hub_cache(tmp_path, settings):
    copy = model_folder(tmp_path / ".lmstudio/models/pub/model")
    (settings.home / "models.toml").write_text('[models."pub/model"]\nkv_bits = 8')
    assert [(spec.path, spec.kv_bits) for spec in served(settings)[1:]] == [(copy, 8)]
    snapshot = cached(tmp_path, "pub/model")
    assert resolve(settings, "pub/model").path == snapshot
