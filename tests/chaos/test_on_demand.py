"""A model that is loaded for a request fails that request, and not the server."""

import shutil

from tests.support.models import tiny_model
from tests.support.server import Server, wait_until


def test_the_default_model_can_fail_to_come_back_from_idle_and_be_tried_again(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    weights = next(model.glob("*.safetensors"))
    whole = weights.read_bytes()
    with Server(model, "--idle-timeout", 1, home=tmp_path / "home") as server:

        def ask():
            return server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 3})

        wait_until(lambda: all(actor["role"] != "runner" for actor in server.status()["actors"]), "the runner to stop")
        weights.write_bytes(whole[:100])
        failed = ask()
        assert failed.status_code == 500
        assert str(model) in failed.json()["error"]["message"]
        weights.write_bytes(whole)
        assert ask().status_code == 200
