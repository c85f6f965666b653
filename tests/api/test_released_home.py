"""A home that commit 2522f74 wrote, on a processor with AVX-512, opens whole."""

import shutil
from pathlib import Path

import pytest

from lungfish.device import device_kind
from lungfish.engine.backends import fast_path_shortfall
from tests.support.server import Server

HOME = Path(__file__).parents[1] / "homes" / "2522f74"
WRITTEN_WITH = {"mlx": "0.32.5", "mlx-lm": "0.32.2"}
PROMPT = "".join(f"{number} " for number in range(100))
REPLIES = {"sonnet": '7T$&iP"=8djl', "window": "lG'PUG'PPPPP"}  # As that commit gave them.


@pytest.mark.skipif(device_kind() != "cpu" or bool(fast_path_shortfall()), reason="its state is float32, as on the CPU")
def test_its_models_are_served_and_its_cache_hits(tmp_path):
    home = shutil.copytree(HOME, tmp_path / "home")
    # Another version of MLX would rightly be a miss, and the test would then show nothing.
    for name, version in WRITTEN_WITH.items():
        (folder := tmp_path / "versions" / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    with Server("hybrid", home=home, env={"PYTHONPATH": str(tmp_path / "versions")}) as server:
        for model, reply in REPLIES.items():
            body = {"model": model, "prompt": PROMPT, "max_tokens": len(reply)}
            answer = server.http.post("/v1/completions", json=body).raise_for_status().json()
            assert answer["choices"][0]["text"] == reply
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == len(PROMPT) - 1
        assert [loaded["steps"] for loaded in server.logged("model loaded")] == ["fast", "batched"]
    assert {path.name for path in (home / "cache").iterdir()} == {path.name for path in (HOME / "cache").iterdir()}
