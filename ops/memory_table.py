"""Compares the ledger's estimate of one request with the peak that is measured while a runner's engine computes it.

    python -m ops.memory_table [--jobs N] [--only PATTERN] [--raw FILE]

It prints a Markdown table, and exits 1 if an estimate, of the runner or the request, is under its peak or over 1.15
times it. Each case runs in a process of its own, with no slack to spend, as under a full ledger.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from lungfish.device import device_kind
from lungfish.engine.backends import select_backend
from lungfish.logs import configure_logging
from lungfish.settings import ModelSpec, Settings

MOST = 1.15
MIB = 2**20

# The heads, windows and recurrent state are those of the named model. The stream, the experts and the vocabulary are
# narrowed, so that the request outweighs the weights and an error in its estimate cannot hide behind them.
_NARROW = {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "vocab_size": 1024,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
}
MODELS: dict[str, dict[str, Any]] = {
    "dense": {  # Qwen3-0.6B
        "model_type": "qwen3",
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "MoE": {  # Qwen3-Coder-30B-A3B
        "model_type": "qwen3_moe",
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 16,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    "sliding window": {  # Gemma 3 12B
        "model_type": "gemma3_text",
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "sliding_window": 1024,
        "sliding_window_pattern": 6,
    },
    "recurrent": {  # Qwen3.5-4B
        "model_type": "qwen3_5",
        "full_attention_interval": 2,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_value_heads": 32,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}
MODELS["recurrent MoE"] = MODELS["recurrent"] | {  # Qwen3.6-35B-A3B
    "model_type": "qwen3_5_moe",
    "num_key_value_heads": 2,
    "num_experts": 16,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}


@dataclass(frozen=True)
class Scale:
    prompts: tuple[int, int]
    chunk: int
    budget: int
    layers: dict[str, int]


CPU = Scale(
    prompts=(1536, 4096), chunk=512, budget=4096 * MIB, layers=dict(zip(MODELS, (28, 12, 12, 8, 12), strict=True))
)
GPU = Scale(
    prompts=(8192, 32768), chunk=2048, budget=16384 * MIB, layers=dict(zip(MODELS, (28, 48, 48, 16, 20), strict=True))
)


@dataclass(frozen=True)
class Case:
    model: str
    prompt: int
    kv_bits: Literal[8, 16]


@dataclass(frozen=True)
class Result:
    case: Case
    idle: int  # Measured before the request.
    peak: int
    estimate: int

    @property
    def ratios(self) -> tuple[float, float]:
        """For the whole runner, and for what lies above the idle one."""
        return self.estimate / self.peak, (self.estimate - self.idle) / (self.peak - self.idle)


def write_model(folder: Path, config: dict[str, Any]) -> None:
    import mlx.core as mx
    from mlx.utils import tree_flatten

    from lungfish.engine.patches import model_classes

    mx.set_default_device(mx.Device(mx.cpu))
    mx.random.seed(0)
    model_class, arguments = model_classes(config)
    model = model_class(arguments.from_dict(dict(config)))
    weights = {name: array.astype(mx.bfloat16) for name, array in tree_flatten(model.parameters())}
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))


def measure(case: Case, scale: Scale, folder: Path, raw_file: Path | None) -> Result:
    started = time.monotonic()
    spec = ModelSpec(name=case.model, path=folder / case.model, kv_bits=case.kv_bits)
    home = Path(tempfile.mkdtemp(dir=folder))
    settings = Settings(model=spec, home=home, memory_budget=scale.budget, log_level="warning")
    configure_logging(settings, "runner")
    backend = select_backend(settings)
    from lungfish.engine.loading import prepare
    from lungfish.engine.peak import measure_request

    loaded = prepare(spec, settings, backend)
    footprint, ready = loaded.footprint, time.monotonic()
    peak, chunks = measure_request(loaded, case.prompt, scale.chunk)
    raw = {
        "footprint": footprint.model_dump(),
        "warm_up": [json.loads(file.read_text()) for file in home.glob("footprints/*")],
        "chunks": [(it.tokens, it.context, it.peak, footprint.prefill(it.tokens, it.context)) for it in chunks],
        "seconds": [round(ready - started, 1), round(time.monotonic() - ready, 1)],
    }
    result = Result(case, peak.idle, peak.measured, peak.predicted)
    if raw_file:
        with raw_file.open("a") as file:
            file.write(json.dumps(asdict(result) | {"raw": raw}) + "\n")
    return result


def line(result: Result) -> str:
    whole, own = result.ratios
    cells = [result.case.model, f"{result.case.prompt:,}", result.case.kv_bits]
    cells += [f"{result.peak / MIB:,.0f}", f"{result.estimate / MIB:,.0f}", f"{whole:.2f}"]
    cells += [
        f"{(result.peak - result.idle) / MIB:,.0f}",
        f"{(result.estimate - result.idle) / MIB:,.0f}",
        f"{own:.2f}",
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1, help="cases at once")
    parser.add_argument("--only", default="", metavar="PATTERN", help="of 'MODEL PROMPT BITS', such as 'dense .* 16'")
    parser.add_argument("--raw", type=Path, help="add every measurement to this file, as JSON lines")
    arguments = parser.parse_args()
    scale = CPU if device_kind() == "cpu" else GPU
    cases = [Case(model, prompt, bits) for model in MODELS for bits in (16, 8) for prompt in scale.prompts]
    cases = [case for case in cases if re.search(arguments.only, f"{case.model} {case.prompt} {case.kv_bits}")]

    print("| model | prompt | KV bits | peak MiB | estimate | ratio | request's peak | its estimate | its ratio |")
    print("|---|" + "--:|" * 8, flush=True)
    holds = True
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(arguments.jobs, spawn, max_tasks_per_child=1) as pool,
    ):
        folder = Path(scratch)
        names = {case.model for case in cases}
        configs = [_NARROW | MODELS[name] | {"num_hidden_layers": scale.layers[name]} for name in names]
        list(pool.map(write_model, [folder / name for name in names], configs))
        for case, running in [(case, pool.submit(measure, case, scale, folder, arguments.raw)) for case in cases]:
            if error := running.exception():
                print(f"{case} failed: {error!r}", error.__cause__, file=sys.stderr, flush=True)
                holds = False
                continue
            result = running.result()
            print(line(result), flush=True)
            holds &= all(1 <= ratio <= MOST for ratio in result.ratios)
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
