import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ops.benchmark import contenders
from ops.benchmark.__main__ import parse_arguments
from ops.benchmark.client import EndedEarly, Failed, decode_rate
from ops.benchmark.servers import Bench, describe_llama_build
from ops.benchmark.texts import Texts, copied_share
from tests.support.models import tiny_model


def stream(times, tokens=None):
    finished = SimpleNamespace(times=list(times), tokens=tokens or len(times))
    finished.finish = lambda: finished
    return finished


def test_the_decode_rate_counts_only_the_time_in_which_all_streams_ran():
    assert decode_rate([stream(range(20))]) == 1
    assert decode_rate([stream(range(20)), stream(range(10, 30))]) == 2


def test_a_piece_of_several_tokens_counts_for_them_all():
    assert decode_rate([stream(range(5), tokens=13)]) == 3


def test_streams_that_give_no_rate_are_not_given_one():
    with pytest.raises(Failed, match="never ran all at once"):
        decode_rate([stream(range(10)), stream(range(10, 20))])
    with pytest.raises(EndedEarly):
        decode_rate([stream(range(3))])


def test_every_server_gets_the_same_passages_and_no_two_begin_alike():
    ours, theirs = (Texts(tiny_model(), "seed") for _ in range(2))
    passages = [ours.prose(60) for _ in range(8)]
    assert passages == [theirs.prose(60) for _ in range(8)]
    assert len(set(passages)) == 8
    assert len(ours.code(32_000).encode()) == 32_000  # This model's tokens are bytes.


def test_the_copied_share_tells_an_edit_from_new_text():
    assert copied_share("a b c d e", "b c d x") == 0.5


def test_one_command_measures_lungfish_beside_mlx_lm(tmp_path):
    options = ["--model", tiny_model(), "--out", tmp_path, "--repeats", "2", "--peers", "mlx_lm.server"]
    command = [sys.executable, "-m", "ops.benchmark", *options, "--scenarios", "prefill", "decode-1", "bare"]
    table = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    metrics = {row["label"]: row["results"] for row in json.loads((tmp_path / "results.json").read_text())["metrics"]}
    for label in ("prefill, 512 tokens", "decode, 1 stream"):
        assert {"Lungfish", "mlx_lm.server"} <= set(metrics[label])
        assert all(result["min"] > 0 for result in metrics[label].values())
        assert f"| {label} (tok/s) |" in table
    assert metrics["decode, 1 stream"]["bare loop"]["min"] > 0
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_quantised_kv_and_a_random_adapter_are_measured_beside_plain_lungfish(tmp_path):
    options = ["--model", tiny_model(), "--shape", tiny_model() / "config.json", "--out", tmp_path, "--repeats", "1"]
    options += ["--kv-bits", "8", "--adapter", "--scenarios", "prefill", "--peers"]
    subprocess.run([sys.executable, "-m", "ops.benchmark", *options], check=True)

    results = json.loads((tmp_path / "results.json").read_text())
    names = ["Lungfish", "Lungfish, 8-bit KV", "Lungfish, with an adapter"]
    assert [list(row["results"]) for row in results["metrics"] if row["label"].startswith("prefill")] == [names]
    assert all(results["setup"][f"steps of {name}"] in ("fast", "batched") for name in names)


def test_each_variant_of_lungfish_differs_from_the_plain_one_by_its_flag(tmp_path):
    variants = contenders.lungfish(Bench("cpu", tmp_path, tmp_path), ["deep"], 8, tmp_path / "adapter")
    plain, *others = (variant.server.arguments for variant in variants if variant.scenarios)
    assert others == [(*plain, "--kv-bits", 8), (*plain, "--adapter", tmp_path / "adapter")]


def test_a_random_adapter_is_refused_for_real_weights(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["--adapter"])
    assert "needs --shape" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--peers", "llama.cpp"], "pass --llama-server PATH"),
        (["--gguf", "weights.gguf"], "pass --llama-server PATH"),
        (["--llama-server", "missing/llama-server"], "missing/llama-server is not a program"),
    ],
)
def test_llama_cpp_is_refused_without_a_build(options, complaint, capsys):
    with pytest.raises(SystemExit):
        parse_arguments(options)
    assert complaint in capsys.readouterr().err


def test_llama_cpp_is_a_peer_only_when_a_build_is_given():
    assert "llama.cpp" not in parse_arguments([]).peers
    assert "llama.cpp" in parse_arguments(["--llama-server", sys.executable]).peers


@pytest.mark.parametrize(
    ("features", "note"),
    [
        ("SSE3 = 1 | AVX2 = 1 | AVX512 = 0 |", "built with SSE3, AVX2."),
        ("SSE3 = 1 |", "built with SSE3. That leaves out AVX2"),
        ("", "does not name its instruction sets"),
    ],
)
def test_a_note_names_the_instruction_sets_of_llama_cpp(features, note, tmp_path):
    program = tmp_path / "llama-server"
    program.write_text(f"#!/bin/sh\necho 'system_info: n_threads = 2 / 2 | CPU : {features}' >&2\nexit 1\n")
    program.chmod(0o755)
    assert note in describe_llama_build(program)
