import pytest
from huggingface_hub import constants

from lungfish.errors import StartupError
from lungfish.models import lookup, served
from lungfish.models.machine import Machine
from lungfish.models.resolve import Resolver
from lungfish.models.weights import Metadata
from lungfish.settings import ModelSpec, Settings
from tests.support.hub import CONFIG, model_folder

MIB = 2**20


@pytest.fixture(autouse=True)
def empty_hub_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def resolve(home, name, budget=None, **overrides):
    warnings = []
    return Resolver(home, Machine(budget), warnings.append).resolve(name, overrides, progress=None), warnings


def cached(home, repo, commit="1" * 40):
    return model_folder(home / "hub" / f"models--{repo.replace('/', '--')}" / "snapshots" / commit)


@pytest.fixture
def two_sizes(tmp_path):
    """The context of 4096 tokens takes 512 MiB in half precision, and 1 GiB on CPU."""
    model_folder(tmp_path / "large", 1600 * MIB)
    model_folder(tmp_path / "small", 400 * MIB)
    (tmp_path / "models.toml").write_text('[models.m]\nweights = ["./large", "./small"]\naliases = ["other"]\n')
    return tmp_path


@pytest.mark.parametrize(("budget", "expected"), [(3500, "large"), (2000, "small")])
def test_the_first_weights_that_leave_min_context_are_taken(two_sizes, budget, expected):
    spec, warnings = resolve(two_sizes, "m", budget * MIB)
    assert (spec.path.name, warnings) == (expected, [])


@pytest.mark.parametrize(("workers", "expected"), [(1, "large"), (0, "small")])
def test_shards_pool_memory_only_where_each_has_a_device(two_sizes, workers, expected):
    resolver = Resolver(two_sizes, Machine(1800 * MIB, shards=2, workers=workers), warn=print)
    assert resolver.resolve("m", {}, progress=None).path.name == expected


@pytest.mark.parametrize(("workers", "expected"), [(1, "large"), (0, "small")])
def test_replicas_that_share_a_device_share_its_memory(two_sizes, workers, expected):
    resolver = Resolver(two_sizes, Machine(3500 * MIB, workers=workers, replicas=2), warn=print)
    assert resolver.resolve("m", {}, progress=None).path.name == expected


@pytest.mark.parametrize(
    ("gib", "expected"), [(16, "Qwen3.5-9B"), (13, "Qwen3.5-4B"), (9, "Qwen3.5-4B"), (4, "Qwen3-0.6B")]
)
def test_a_gpu_gets_the_smallest_default_only_when_no_other_is_passable(tmp_path, monkeypatch, gib, expected):
    """A token takes 128 KiB, so `min_context` takes 8 GiB."""

    def metadata(_resolver, weights, _quick):
        size = 6 if "9B" in weights.id else 3
        return Metadata(CONFIG | {"max_position_embeddings": 2**17}, size * 2**30)

    monkeypatch.setattr(Resolver, "metadata", metadata)
    machine = Machine(None)
    machine.device, machine.limit = "metal", gib * 2**30
    assert Resolver(tmp_path, machine, warn=print).find(None).name == expected


def test_a_lower_min_context_lets_better_weights_in(two_sizes):
    assert resolve(two_sizes, "m", 2000 * MIB, min_context=64)[0].path.name == "large"


def test_when_all_are_cramped_the_roomiest_is_taken_with_a_warning(two_sizes):
    spec, (warning,) = resolve(two_sizes, "m", 850 * MIB)
    assert spec.path.name == "small"
    assert "short of the 4096 wanted" in warning


def test_when_none_fits_the_error_has_the_numbers(two_sizes):
    with pytest.raises(StartupError, match=r"smallest weights need 400.0 MiB .* --memory-budget allows 300.0 MiB"):
        resolve(two_sizes, "m", 300 * MIB)


def test_a_model_is_served_under_the_name_that_was_given(two_sizes):
    spec, _ = resolve(two_sizes, "other", kv_bits=4)
    assert (spec.name, spec.aliases, spec.kv_bits) == ("other", ("m",), 4)


def test_weights_that_cannot_be_had_are_passed_over(tmp_path):
    snapshot = cached(tmp_path, "org/second")
    (tmp_path / "models.toml").write_text('[models.m]\nweights = ["org/first", "org/second"]')
    spec, (warning,) = resolve(tmp_path, "m")
    assert spec.path == snapshot
    assert "org/first" in warning


def test_an_unknown_architecture_is_left_for_the_runner_to_measure(tmp_path):
    folder = model_folder(tmp_path / "odd")
    (folder / "config.json").write_text('{"model_type": "odd"}')
    assert resolve(tmp_path, str(folder))[0].path == folder


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json of .* is damaged"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "m.gguf"), "only GGUF"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "model-1-of-2.safetensors"), "1 of its 2"),
        (lambda folder: folder.rename(folder.with_name("moved")), "does not exist"),
    ],
)
def test_a_damaged_folder_says_what_it_lacks(tmp_path, spoil, expected):
    spoil(model_folder(tmp_path / "m"))
    with pytest.raises(StartupError, match=expected):
        resolve(tmp_path, str(tmp_path / "m"))


def test_a_folder_that_is_no_adapter_is_refused(two_sizes):
    with pytest.raises(StartupError, match=r"has no adapter_config\.json"):
        resolve(two_sizes, "m", adapter=two_sizes)


def test_a_cut_off_update_leaves_the_older_snapshot_in_use(tmp_path):
    older, newer = cached(tmp_path, "org/m", "1" * 40), cached(tmp_path, "org/m", "2" * 40)
    (older.parents[1] / "refs").mkdir()
    (older.parents[1] / "refs" / "main").write_text(newer.name)
    assert resolve(tmp_path, "org/m")[0].path == newer
    (newer / "model.safetensors").unlink()
    assert resolve(tmp_path, "org/m")[0].path == older


@pytest.fixture
def settings(two_sizes):
    default = ModelSpec(name="default", path=model_folder(two_sizes / "default"), aliases=("usual",))
    return Settings(model=default, home=two_sizes, memory_budget=2000 * MIB)


def test_a_request_finds_a_configured_model_by_name_or_alias(settings):
    assert lookup("OTHER", settings) == lookup("m", settings)
    assert (lookup("m", settings).name, lookup("m", settings).path.name) == ("m", "small")


def test_any_other_name_goes_to_the_default_model(settings):
    cached(settings.home, "org/unlisted")
    for name in (None, "", "usual", "claude-x", "org/unlisted", "Qwen3.5-9B", str(settings.home / "small"), "\0"):
        assert lookup(name, settings) == settings.model


def test_only_downloaded_models_are_served_and_each_once(settings):
    snapshot = cached(settings.home, "mlx-community/Qwen3-0.6B-4bit")
    assert [spec.name for spec in served(settings)] == ["default", "m", "Qwen3-0.6B"]
    same = settings.model_copy(update={"model": ModelSpec(name="by-id", path=snapshot)})
    assert [spec.name for spec in served(same)] == ["by-id", "m"]


def test_edits_are_followed_and_a_broken_file_changes_nothing(settings):
    file = settings.home / "models.toml"
    assert lookup("m", settings).name == "m"
    file.write_text("[models.m")
    assert lookup("m", settings).name == "m"
    file.write_text('[models.new]\npath = "small"')
    assert [lookup(name, settings).name for name in ("m", "new")] == ["default", "new"]
