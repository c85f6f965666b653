"""A home that commit 2522f74 wrote, on a processor with AVX-512, opens whole."""

import os
import shutil
from pathlib import Path

import pytest

from lungfish.device import device_kind
from lungfish.engine.backends import fast_path_shortfall
from tests.support.drafters import head_apart
from tests.support.server import Server

HOME = Path(__file__).parents[1] / "homes" / "2522f74"
WRITTEN_WITH = {"mlx": "0.32.5", "mlx-lm": "0.32.2"}
PROMPT = "".join(f"{number} " for number in range(100))
REPLIES = {"sonnet": '7T$&iP"=8djl', "window": "lG'PUG'PPPPP"}  # As that commit gave them.


@pytest.mark.skipif(device_kind() != "cpu" or bool(fast_path_shortfall()), reason="its state is float32, as on the CPU")
@pytest.mark.parametrize("kernels", [True, False])
def test_its_models_are_served_and_its_cache_hits(kernels, tmp_path):
    home = shutil.copytree(HOME, tmp_path / "home")
    # Another version of MLX would rightly be a miss, and the test would then show nothing.
    for name, version in WRITTEN_WITH.items():
        (folder := tmp_path / "versions" / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    path = os.pathsep.join([str(tmp_path / "versions"), *filter(None, [os.environ.get("PYTHONPATH")])])
    flags = ("--draft", head_apart(HOME / "models" / "hybrid")) if kernels else ("--no-kernels",)
    with Server("hybrid", *flags, home=home, env={"PYTHONPATH": path}) as server:
        for model, reply in REPLIES.items():
            body = {"model": model, "prompt": PROMPT, "max_tokens": len(reply)}
            answer = server.http.post("/v1/completions", json=body).raise_for_status().json()
            assert answer["choices"][0]["text"] == reply
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == len(PROMPT) - 1
        hybrid, window = server.logged("model loaded")
        assert ("kernels" in hybrid["path"], window["steps"]) == (kernels, "batched")
        # Without kernels the path is chosen by a timing, which only a path that has passed its check gets.
        assert hybrid["steps"] == "fast" if kernels else server.logged("timed the fast path against mlx-lm's code")
    assert {path.name for path in (home / "cache").iterdir()} == {path.name for path in (HOME / "cache").iterdir()}
