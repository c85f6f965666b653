"""What is read from a model's folder goes with the weights that a runner has loaded."""

import pytest
import trio

from lungfish.chat.per_model import PerModel
from lungfish.model_files import stamp
from lungfish.settings import ModelSpec
from tests.support.hub import model_folder


@pytest.mark.parametrize("used_before", [False, True])
def test_a_replaced_folder_is_read_again_only_once_its_weights_are_loaded(tmp_path, used_before):
    spec = ModelSpec(name="m", path=model_folder(tmp_path / "model", 1000))
    weights, sizes = spec.path / "model.safetensors", PerModel(lambda _: weights.stat().st_size)
    old, size = stamp(spec), trio.run(sizes.get, spec)
    weights.write_bytes(bytes(7))
    if used_before:
        assert trio.run(sizes.get, spec, old) == size
    assert trio.run(sizes.get, spec, stamp(spec)) == 7
