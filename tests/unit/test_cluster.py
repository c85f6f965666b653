import json
import os
import shutil
from unittest.mock import Mock

import pytest
from huggingface_hub import constants

from lungfish.cluster.copies import own_copy
from lungfish.cluster.device_slots import arrange, shards_of, transport_of
from lungfish.cluster.handshake import split_address
from lungfish.cluster.placement import Candidate, Configured, placements
from lungfish.cluster.secret import read_secret
from lungfish.engine.backends import cuda
from lungfish.engine.errors import UnsupportedError
from lungfish.errors import StartupError
from lungfish.messages.shard import Unworkable, Workable
from lungfish.messages.worker import Device, Node, Spawn
from lungfish.model_files import fingerprint
from lungfish.models.config import ModelTable
from lungfish.models.weights import Metadata
from lungfish.settings import ModelSpec, Settings
from tests.support.hub import model_folder

GIB = 2**30
CONFIG = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
VERDICTS = [
    Workable(split="tensor", ranks=2, weights=0.52, state=0.5),
    Unworkable(split="pipeline", ranks=2, reason="it has no pipeline"),
]


def mac(worker=None, rdma=(), gib=36):
    return Node(
        kind="metal", devices=(Device(ceiling=gib * GIB),), worker=worker, rdma=rdma, address=worker or "server"
    )


def gpus(count):
    return Node(kind="cuda", devices=tuple(Device(ceiling=80 * GIB, gpu=str(number)) for number in range(count)))


def test_replicas_get_a_device_each_and_groups_never_half_overlap():
    assert [slot.device.gpu for [slot] in arrange([gpus(2)], 3, 1)] == ["0", "1", "0"]
    assert [[slot.device.gpu for slot in ranks] for ranks in arrange([gpus(5)], 3, 2)] == [
        ["0", "1"],
        ["2", "3"],
        ["0", "1"],
    ]


@pytest.mark.parametrize(
    ("nodes", "transport"),
    [
        ([gpus(2)], "nccl"),
        ([gpus(1)], "ring"),
        ([mac(), mac("b")], "ring"),
        ([mac(rdma=("-", "rdma_en2")), mac("b")], "ring"),
        ([mac(rdma=("-", "rdma_en2")), mac("b", ("rdma_en3", "-"))], "jaccl"),
    ],
)
def test_the_fastest_back_end_that_every_rank_has_is_used(nodes, transport):
    assert transport_of(*arrange(nodes, 1, 2)) == transport


def test_jaccl_ranks_are_told_the_coordinator_and_the_cabling():
    [slots] = arrange([mac(rdma=("-", "rdma_en2")), mac("b", ("rdma_en3", "-"))], 1, 2)
    _, second = shards_of(slots, [5000, 6000], "tensor", group=0)
    assert second.variables == {"MLX_JACCL_COORDINATOR": "server:5000", "MLX_RANK": "1"}
    assert json.loads(second.files["MLX_IBV_DEVICES"]) == [[None, "rdma_en2"], ["rdma_en3", None]]


def preview(*nodes, configured=None, **table):
    model = Candidate("big", Metadata(CONFIG, 40 * GIB), VERDICTS)
    found = placements(nodes, lambda *_: model, ModelTable(**table), configured or Configured())
    return {each.flags: each for each in found}


def test_a_placements_flags_and_context_allow_for_what_is_configured():
    found = preview(mac(), mac("b"), configured=Configured(shards=2, split="pipeline"), context=5000)
    assert [(flags, each.context) for flags, each in found.items() if not each.problem] == [("--split tensor", 5000)]
    assert found["--shards 1"].shards == 1


def test_ranks_are_not_placed_across_ipv6():
    assert "IPv4" in preview(mac(), mac("fd00::2"))["--shards 2"].problem


def test_a_model_that_fits_on_neither_mac_is_placed_on_both_and_the_tighter_sets_the_context():
    found = preview(mac(), mac("b"))
    assert [flags for flags, each in found.items() if not each.problem] == ["--shards 2"]
    assert "this machine allows 36.0 GiB" in found[""].problem
    assert found["--shards 2 --split pipeline"].problem == "it has no pipeline"
    assert 0 < preview(mac(), mac("b", gib=24))["--shards 2"].context < found["--shards 2"].context
    assert "one kind of device" in preview(mac(), gpus(1))["--shards 2"].problem


@pytest.mark.parametrize(
    ("text", "address"),
    [("studio.local", ("studio.local", 8687)), ("[::1]:9", ("::1", 9)), ("[::1]", ("::1", 8687)), ("a:1", ("a", 1))],
)
def test_a_workers_address_may_leave_out_the_port(text, address):
    assert split_address(text) == address


@pytest.mark.parametrize("text", ["http://studio:8687", "::1", "a:0", "a:65536", "a:", ":1", "a b", "me@studio"])
def test_what_is_no_address_is_refused_before_it_is_dialled(text):
    with pytest.raises(StartupError, match="not a worker's address"):
        split_address(text)


def test_replicas_on_different_gpus_name_different_devices(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "_require_gpu", lambda: None)
    monkeypatch.setattr("mlx.core.cuda.is_available", lambda: True)
    monkeypatch.setattr("lungfish.engine.backends.cuda.driver.Driver", Mock(side_effect=UnsupportedError))
    devices = []
    for variables in ({}, {"CUDA_VISIBLE_DEVICES": "1"}, {"CUDA_VISIBLE_DEVICES": "2,3"}):
        monkeypatch.setattr(os, "environ", variables)
        devices.append(cuda.CudaBackend(Settings(model=ModelSpec(name="m", path=tmp_path), home=tmp_path)).device)
    monkeypatch.undo()
    assert devices == ["cuda:0", "cuda:1", "cuda:2"]


def test_a_secret_survives_an_editor_but_may_not_be_short(tmp_path):
    file = tmp_path / "secret"
    file.write_bytes(b"\xef\xbb\xbf0123456789abcdef\r\n")
    assert read_secret(file) == b"0123456789abcdef"
    file.write_text("hunter2")
    with pytest.raises(StartupError, match="under 16 characters"):
        read_secret(file)


def test_copies_match_whatever_lies_beside_the_weights(tmp_path):
    ours, theirs = model_folder(tmp_path / "ours"), model_folder(tmp_path / "theirs")
    for name in ("._model.safetensors", "._own.py", "consolidated.safetensors", "0000100_adapters.safetensors"):
        (theirs / name).write_bytes(b"more")
    assert fingerprint(ours) == fingerprint(theirs)
    (theirs / "model.safetensors").write_bytes(b"x")
    assert fingerprint(ours) != fingerprint(theirs)


def test_a_worker_finds_the_servers_hub_weights_in_its_own_cache_or_says_what_to_pull(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    snapshot = "hub/models--org--big-8bit/snapshots/c0ffee"
    copy = model_folder(tmp_path / snapshot)
    spec = ModelSpec(name="coder", path=tmp_path / "another user" / snapshot)
    settings = Settings(model=spec, home=tmp_path)
    request = Spawn(settings=settings, model=spec, weights=fingerprint(copy), adapter=None, gpu=None)
    assert own_copy(request, tmp_path, (), trust_remote_code=False).path == copy
    shutil.rmtree(copy)
    with pytest.raises(StartupError, match=r"lacks the weights of coder\. Run `lungfish pull --force org/big-8bit`"):
        own_copy(request, tmp_path, (), trust_remote_code=False)
