"""A model split over real processes on loopback, and the verdicts on how one can be split."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import mlx.core as mx
import pytest

from lungfish.engine.distributed import RankGroup
from lungfish.engine.patches import offline
from lungfish.engine.ranks.lockstep import Lockstep
from lungfish.engine.ranks.split_probe import judge
from lungfish.errors import StartupError
from lungfish.messages.runner import Freed, Release, Sync
from lungfish.messages.shard import Shard
from tests.support.engine import Driver, mlx_lm_greedy, text
from tests.support.models import quantised_model, tiny_adapter, tiny_model
from tests.support.server import PATIENCE

PROMPTS = [text(length) for length in (2, 70, 9)]


def free_addresses(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [[f"127.0.0.1:{each.getsockname()[1]}"] for each in sockets]


def run_ranks(model, split, home, sampling=None, **spec):
    shard = {"group": 1, "ranks": 2, "split": split, "transport": "ring"}
    shard["files"] = {"MLX_HOSTFILE": json.dumps(free_addresses(2))}
    order = {"spec": {"name": "m", "path": model, **spec}, "home": home, "prompts": PROMPTS}
    order["sampling"] = sampling or {"temperature": 0}
    with ExitStack() as stack:
        processes = []
        for rank in range(2):
            own = order | {"shard": shard | {"rank": rank, "variables": {"MLX_RANK": str(rank)}}}
            command = [sys.executable, "-m", "tests.support.rank", json.dumps(own, default=str)]
            processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]))
            stack.callback(processes[-1].kill)
        first, second = [json.loads(process.communicate(timeout=PATIENCE)[0]) for process in processes]
    assert (first["replies"], first["advances"]) == (second["replies"], second["advances"])
    assert first["setup"] != second["setup"]
    assert first["steps"] == "batched"
    return first, second


@pytest.mark.parametrize(("kind", "split"), [("qwen3_5", "tensor"), ("deepseek_v3", "tensor"), ("qwen3_5", "pipeline")])
def test_two_ranks_give_the_whole_models_replies(kind, split, tmp_path):
    model = tiny_model(kind, num_hidden_layers=4)
    assert run_ranks(model, split, tmp_path)[0]["replies"] == mlx_lm_greedy(model, PROMPTS, 16)


def test_a_pipeline_takes_quantised_weights_and_an_adapter(tmp_path):
    model = quantised_model("qwen3_moe", bits=6)  # The CPU's kernels round the inputs of 4 and 8 bits.
    first, _ = run_ranks(model, "pipeline", tmp_path, adapter=tiny_adapter(model))
    assert first["replies"] == mlx_lm_greedy(model, PROMPTS, 16, tiny_adapter(model))


def test_ranks_hold_half_the_weights_even_while_loading_and_follow_the_first_ranks_draws(tmp_path):
    model = tiny_model("llama", num_hidden_layers=6, intermediate_size=1024, attention_bias=True)
    ranks = run_ranks(model, "tensor", tmp_path, {"temperature": 1})
    assert ranks[0]["replies"] == [Driver(model).generate(prompt, 16, temperature=1) for prompt in PROMPTS]
    whole = (model / "model.safetensors").stat().st_size
    assert all(0.5 * whole < rank["loaded"] <= rank["peak"] < 0.62 * whole for rank in ranks)


def test_a_models_compiled_function_does_not_keep_a_stand_in_for_a_collective(monkeypatch):
    monkeypatch.delenv("MLX_DISABLE_COMPILE", raising=False)
    summed = mx.compile(lambda x: mx.distributed.all_sum(x))
    mx.enable_compile()
    try:
        with offline(ranks=3):
            assert summed(mx.array(1)).item() == 3
        assert summed(mx.array(1)).item() == 1
    finally:
        mx.disable_compile()


@pytest.mark.skipif(mx.distributed.is_available("jaccl"), reason="this machine has RDMA")
def test_a_back_end_that_is_missing_is_a_mistake_and_no_crash():
    with pytest.raises(StartupError, match=r"no jaccl back end.*--rdma"):
        RankGroup(Shard(group=0, rank=0, ranks=2, split="tensor", transport="jaccl"))


def config_of(model):
    return json.loads((model / "config.json").read_text())


@pytest.mark.parametrize(
    ("kind", "split", "state"), [("llama", "tensor", 0.5), ("deepseek_v3", "tensor", 1), ("qwen3_moe", "pipeline", 0.5)]
)
def test_a_split_halves_the_layers_and_all_state_but_latent_attentions(kind, split, state):
    verdict = judge(config_of(tiny_model(kind)) | {"num_hidden_layers": 40}, split, 2)
    assert 0.5 < verdict.weights < 0.6
    assert verdict.state == state


@pytest.mark.parametrize(
    ("kind", "changes", "split", "ranks", "reason"),
    [
        ("llama", {}, "pipeline", 2, "mlx-lm has no pipeline split for llama models"),
        ("nemotron_h", {}, "tensor", 2, "mlx-lm has no tensor split for nemotron_h models"),
        ("llama", {"num_attention_heads": 9, "num_key_value_heads": 3}, "tensor", 2, "9 attention heads do not divide"),
        ("llama", {}, "tensor", 4, "its 2 key-value heads do not divide by 4"),
        ("llama", {"quantization": {"group_size": 128, "bits": 4}}, "tensor", 2, "quantisation groups of 128"),
        ("qwen3_moe", {}, "pipeline", 3, "its 2 layers are too few for 3 ranks"),
        ("llama", {"model_file": "own.py"}, "tensor", 2, "code of its own"),
        ("llama", {"model_type": "newfangled"}, "tensor", 2, "newfangled not supported"),
    ],
)
def test_an_unworkable_split_says_why(kind, changes, split, ranks, reason):
    assert reason in judge(config_of(tiny_model(kind)) | changes, split, ranks).reason


def test_a_model_far_larger_than_memory_is_judged_from_its_config_alone():
    config = config_of(tiny_model("qwen3_moe")) | {"hidden_size": 8192, "moe_intermediate_size": 8192}
    config |= {"num_experts": 512, "num_hidden_layers": 10, "quantization": {"group_size": 64, "bits": 4}}
    question = json.dumps({"config": config, "ranks": [2, 3], "adapted": False})
    answer = subprocess.check_output(
        [sys.executable, "-m", "lungfish.engine.ranks.split_probe"], input=question, text=True
    )
    verdicts = [json.loads(line) for line in answer.splitlines()]
    assert [(it["split"], it["ranks"], round(it.get("weights", 0), 2)) for it in verdicts] == [
        ("tensor", 2, 0.5),
        ("pipeline", 2, 0.5),
        ("tensor", 3, 0),
        ("pipeline", 3, 0.4),
    ]


def test_a_rank_says_that_memory_is_free_only_once_it_has_obeyed():
    driver, held = Driver(tiny_model()), []
    attempt = driver.start(text(9)).attempt
    sequences = driver.engine.loop.sequences
    driver.engine.connect(lambda report: isinstance(report, Freed) and held.append(len(sequences)))
    lockstep = Lockstep(driver.engine, driver.loaded.ranks)
    lockstep.obey(Release(attempt=attempt, keep=()))
    lockstep.obey(Sync())
    assert held == []
    lockstep.step()
    assert held == [0]
