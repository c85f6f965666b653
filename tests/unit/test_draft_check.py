"""Whether a drafter suits its model, and what it is taken to weigh."""

import json
import subprocess
from unittest.mock import Mock

import pytest
from huggingface_hub import constants

from lungfish.actors.scheduler import Links
from lungfish.cluster.copies import own_copy
from lungfish.cluster.launch import drafter_fingerprint
from lungfish.errors import StartupError
from lungfish.messages.worker import Spawn
from lungfish.model_files import fingerprint, stamp
from lungfish.models.drafts import check_draft, draft_size
from lungfish.settings import DraftSpec, ModelSpec, Settings
from tests.support.heads import HEAD_BYTES, checkpoint_files, folder_of, head_files
from tests.support.hub import CONFIG
from tests.support.models import write_tokenizer

QWEN = checkpoint_files()
LLAMA = QWEN | {"config.json": json.dumps(CONFIG).encode()}


def drafted(folder, model, drafter, required=True):
    draft = DraftSpec(name="small", path=folder_of(folder / "small", drafter), required=required)
    return ModelSpec(name="big", path=folder_of(folder / "big", model), draft=draft)


@pytest.mark.parametrize(
    ("model", "drafter", "kind", "size"),
    [
        (QWEN, head_files(), "head", None),
        (QWEN, checkpoint_files("mtp.fc.weight"), "head", HEAD_BYTES),
        (QWEN, checkpoint_files("language_model.mtp.fc.weight"), "head", HEAD_BYTES),
        (QWEN, checkpoint_files("mtp.fc.weight", hidden_size=512), "model", None),
        (QWEN, checkpoint_files("mtp.fc.weight", num_hidden_layers=8), "model", None),
        (LLAMA, checkpoint_files("mtp.fc.weight"), "model", None),
        (QWEN, checkpoint_files(vocab_size=1024), "model", None),
    ],
    ids=["apart", "original", "nested", "narrower", "shallower", "other family", "padded"],
)
def test_a_checkpoint_is_a_head_only_for_the_model_that_it_is(tmp_path, model, drafter, kind, size):
    spec = drafted(tmp_path, model, drafter)
    assert (check_draft(spec, tmp_path), draft_size(spec)) == (kind, size or len(drafter["model.safetensors"]))


@pytest.mark.parametrize(
    ("model", "drafter", "expected"),
    [
        (LLAMA, head_files(), "small is an MTP head for Qwen3.5, 3.6 or 3.8, and big is of type llama"),
        (QWEN, head_files(hidden_size=512), "has a width of 512, and big of 1024"),
        (QWEN, head_files(vocab_size=999), "has a vocabulary of 999, and big of 1000"),
        (QWEN, QWEN | {"config.json": b'{"model_type": "bert"}'}, "small is for embedding"),
        (QWEN, QWEN | {"config.json": b"[1"}, "config.json of .* is damaged"),
        (QWEN, {"config.json": QWEN["config.json"]}, "drafter small cannot be used. .* has no weights"),
        (QWEN, QWEN | {"model.safetensors": QWEN["model.safetensors"][:-1]}, "49999 of its 50000 bytes"),
        (QWEN, head_files() | {"model.safetensors": b"<html>"}, "has no safetensors header"),
        (QWEN, QWEN | {"tokenizer.json": b"[]"}, "tokenizer.json is damaged"),
    ],
    ids=["family", "width", "vocabulary", "encoder", "config", "no weights", "cut off", "not weights", "tokenizer"],
)
def test_a_drafter_that_cannot_serve_is_refused_with_the_cause(tmp_path, model, drafter, expected):
    with pytest.raises(StartupError, match=expected):
        check_draft(drafted(tmp_path, model, drafter), tmp_path)


def with_tokenizers(folder, change):
    spec = drafted(folder, LLAMA, LLAMA)
    write_tokenizer(spec.path)
    tokenizer = json.loads((spec.path / "tokenizer.json").read_bytes())
    change(tokenizer)
    (spec.draft.path / "tokenizer.json").write_text(json.dumps(tokenizer))
    return spec


def test_a_vocabulary_of_the_same_size_in_another_order_is_refused(tmp_path):
    spec = with_tokenizers(tmp_path, lambda it: it["model"]["vocab"].update(a=ord("b"), b=ord("a")))
    with pytest.raises(StartupError, match=r"2 differ \(token 97 is 'b' in the drafter and 'a' in the model\)"):
        check_draft(spec, tmp_path)


def test_added_tokens_may_differ_and_a_restart_does_not_compare_again(tmp_path, monkeypatch):
    def change(tokenizer):
        added = tokenizer["added_tokens"]
        added[0]["content"] = "<|pad|>"
        added.append(added[-1] | {"id": added[-1]["id"] + 1, "content": "<image>"})

    spec = with_tokenizers(tmp_path, change)
    assert check_draft(spec, tmp_path) == "model"
    monkeypatch.setattr(subprocess, "run", Mock(side_effect=AssertionError("compared again")))
    assert check_draft(spec, tmp_path) == "model"


def test_a_start_needs_room_for_a_named_drafter_and_only_has_use_for_an_optional_one(tmp_path):
    named, optional = (drafted(tmp_path, QWEN, checkpoint_files("mtp.fc"), required) for required in (True, False))
    alone = named.model_copy(update={"draft": None})
    world = Links(Mock(settings=Settings(model=alone, home=tmp_path)))
    assert world.weights_on_disk(named) - HEAD_BYTES == world.weights_on_disk(optional) == world.weights_on_disk(alone)
    without, maybe, surely = map(world.rough_start, (alone, optional, named))
    assert without.least == maybe.least <= surely.least - HEAD_BYTES
    assert without.most + HEAD_BYTES <= maybe.most == surely.most
    assert stamp(named) == stamp(alone)


def test_a_worker_finds_its_own_drafter_and_does_without_only_an_optional_one(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "worker/hub"))
    snapshot = "hub/models--org--head/snapshots/c0ffee"
    server, weights = tmp_path / "server", folder_of(tmp_path / "worker/big", QWEN)

    def found(path, required):
        draft = DraftSpec(name="small", path=server / path, required=required)
        spec = ModelSpec(name="big", path=folder_of(server / "big", QWEN), draft=draft)
        folder_of(server / snapshot, head_files())
        prints = {"weights": fingerprint(spec.path), "adapter": None, "drafter": drafter_fingerprint(spec)}
        request = Spawn(settings=Settings(model=spec, home=server), model=spec, gpu=None, **prints)
        (server / snapshot / "model.safetensors").unlink()  # The worker cannot read the server's disk.
        return own_copy(request, tmp_path / "worker", [weights], trust_remote_code=False).draft

    assert found("big", required=False).path == weights
    assert found(snapshot, required=False) is None
    with pytest.raises(StartupError, match=r"drafter small.* Run `lungfish pull --force org/head`"):
        found(snapshot, required=True)
    copy = folder_of(tmp_path / "worker" / snapshot, head_files())
    assert found(snapshot, required=True).path == copy
