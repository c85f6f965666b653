"""The path that `lungfish models` shows for each model."""

import json
from dataclasses import replace

import pytest
from mlx_lm.utils import MODEL_REMAPPING

from lungfish.engine.architecture import READERS
from lungfish.engine.patches import model_classes
from lungfish.models import steps
from lungfish.models.catalogue import BUILT_IN_TYPES, Catalogue, ModelEntry
from lungfish.models.config import ModelTable
from lungfish.models.heads import HEAD_TYPE
from lungfish.models.steps import FAMILY_OF, ON_KERNELS, StepPaths
from lungfish.settings import ModelSpec
from ops.random_model import SHAPES
from tests.support.cli import lungfish
from tests.support.engine import MlxOpsBackend, TunedBackend, prepared
from tests.support.hub import model_folder
from tests.support.models import KINDS, tiny_adapter, tiny_model


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "device_kind", lambda: "cpu")
    return StepPaths(tmp_path, kernels=True, kernels_missing=False, shards=1)


def entry(**table):
    return ModelEntry("m", (), ModelTable()).override(table)


def listed(folder, **variables):
    rows = json.loads(lungfish(folder, "models", "--json", **variables).stdout)
    return {row["name"]: (row["steps"], row["steps_checked"]) for row in rows}


def test_the_families_expected_to_be_fast_are_those_that_have_a_reader():
    assert {family for family in READERS if not family.startswith("lungfish.")} == ON_KERNELS


def test_every_other_name_of_those_families_is_known():
    remapped = {name: family for name, family in MODEL_REMAPPING.items() if family in ON_KERNELS}
    assert remapped.items() <= FAMILY_OF.items()
    for name, family in FAMILY_OF.items():
        assert issubclass(model_classes({"model_type": name})[0], model_classes({"model_type": family})[0])


@pytest.mark.parametrize("backend", [TunedBackend, MlxOpsBackend])
@pytest.mark.parametrize(
    ("kind", "kv_bits", "adapted"),
    [*((kind, 16, False) for kind in KINDS), ("llama", 8, False), ("llama", 4, False), ("llama", 16, True)],
)
def test_the_expected_path_is_the_one_that_the_engine_takes(paths, backend, kind, kv_bits, adapted):
    settings = {"kv_bits": kv_bits} | ({"adapter": tiny_adapter(tiny_model(kind))} if adapted else {})
    expected = replace(paths, kernels=not backend.mlx_ops).expected(entry(**settings), {"model_type": kind})
    assert prepared(tiny_model(kind), backend, **settings).forward.steps == expected


def test_every_built_in_model_has_the_type_of_its_shape():
    assert list(BUILT_IN_TYPES) == [model.name for model in Catalogue([]).models]
    shapes = {file.stem: json.loads(file.read_text())["model_type"] for file in SHAPES.iterdir()}
    both = shapes.keys() & BUILT_IN_TYPES.keys()
    assert both
    assert [name for name in both if shapes[name] != BUILT_IN_TYPES[name]] == []


@pytest.mark.parametrize(
    ("machine", "table", "config", "expected"),
    [
        ({}, {}, {"model_type": "mistral"}, "fast"),
        ({"shards": 2}, {}, {"model_type": "llama"}, "batched"),
        ({"kernels_missing": True}, {}, {"model_type": "llama"}, "batched"),
        ({"kernels_missing": True, "kernels": False}, {}, {"model_type": "llama"}, "fast"),
        ({}, {}, {"model_type": "llama", "model_file": "own.py"}, "batched"),
        ({}, {"task": "embedding"}, {"model_type": "modernbert"}, "batched"),
        ({}, {"task": "embedding"}, {"model_type": "qwen3"}, "fast"),
        ({"kernels_missing": True}, {"task": "embedding"}, {"model_type": "qwen3"}, "one at a time"),
        ({"shards": 2}, {"task": "embedding"}, {"model_type": "qwen3"}, None),
        ({}, {}, {"model_type": HEAD_TYPE}, None),
        ({}, {}, {"model_type": ["llama"]}, None),
        ({}, {}, {}, None),
    ],
)
def test_the_machine_and_the_task_count(paths, machine, table, config, expected):
    assert replace(paths, **machine).expected(entry(**table), config) == expected


def test_a_mac_gets_what_mlxs_own_ops_take(paths, monkeypatch):
    def expected(paths):
        return [paths.expected(entry(kv_bits=bits), {"model_type": kind}) for kind in KINDS for bits in (8, 16)]

    with_kernels, without = expected(paths), expected(replace(paths, kernels=False))
    monkeypatch.setattr(steps, "device_kind", lambda: "metal")
    assert expected(paths) == without != with_kernels


def test_a_record_holds_only_for_its_files_settings_build_and_machine(paths, tmp_path, monkeypatch):
    spec = ModelSpec(name="m", path=model_folder(tmp_path / "m"))
    paths.record(spec, "one at a time")
    assert paths.recorded(spec.model_copy(update={"name": "other"})) == "one at a time"
    for change in ({"kv_bits": 8}, {"adapter": spec.path}, {"adapter": tmp_path / "gone"}, {"task": "embedding"}):
        assert paths.recorded(spec.model_copy(update=change)) is None
    for change in ({"kernels": False}, {"kernels_missing": True}, {"shards": 2}):
        assert replace(paths, **change).recorded(spec) is None
    for fact in ("versions", "device_kind", "first_gpu", "platform.node"):
        with monkeypatch.context() as patch:
            patch.setattr(f"lungfish.models.steps.{fact}", lambda: "another")
            assert paths.recorded(spec) is None
    (spec.path / "model.safetensors").write_bytes(b"other weights")
    assert paths.recorded(spec) is None


def test_a_damaged_record_is_ignored(paths, tmp_path):
    spec = ModelSpec(name="m", path=model_folder(tmp_path / "m"))
    paths.record(spec, "fast")
    [file] = (tmp_path / "steps").iterdir()
    for content in (file.read_text().replace("fast", "slow"), "", "[]", "{}"):
        file.write_text(content)
        assert paths.recorded(spec) is None


def test_built_in_models_get_a_path_without_the_hub_or_mlx(tmp_path):
    result = lungfish(tmp_path, "models", LUNGFISH_KERNELS="0", PYTHONPROFILEIMPORTTIME="1")
    rows = {line.split()[0]: line.split()[-1] for line in result.stdout.splitlines()}
    assert (rows["NAME"], rows["Qwen3.5-9B"], rows["all-MiniLM-L6-v2"]) == ("STEPS", "fast*", "batched*")
    assert "*: expected" in result.stderr
    assert "mlx" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_the_list_follows_the_serve_table_and_an_entrys_own_weights(tmp_path):
    model_folder(tmp_path / "home/other", model_type="gpt2")
    table = '[serve]\nkernels = false\n[models."Qwen3.5-4B"]\npath = "other"\n[models."Qwen3-0.6B"]\npath = "gone"\n'
    (tmp_path / "home/models.toml").write_text(table)
    rows = listed(tmp_path)
    names = ("Qwen3.8-27B", "GLM-4.7-Flash", "Qwen3.5-4B", "Qwen3-0.6B")
    assert [rows[name][0] for name in names] == ["fast", "batched", "batched", None]
    assert listed(tmp_path, LUNGFISH_SHARDS="2")["Qwen3.8-27B"] == ("batched", False)
