"""Who is measured, on which weights and in which scenarios."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ops.benchmark import gguf_file
from ops.benchmark.scenarios import SCENARIOS
from ops.benchmark.servers import Bench, LlamaCpp, Lungfish, MlxLm, Server

PEERS = ("mlx_lm.server", "llama.cpp")


@dataclass(frozen=True)
class Contender:
    server: Server
    scenarios: list[str]


def lungfish(bench: Bench, chosen: list[str], kv_bits: int | None, adapter: Path | None) -> Iterator[Contender]:
    """Speculation is off in the main column, so that it flatters no comparison."""
    yield Contender(Lungfish("Lungfish", bench, "--no-speculation", new_home="start" in chosen), chosen)
    if kv_bits:
        yield Contender(
            Lungfish(f"Lungfish, {kv_bits}-bit KV", bench, "--no-speculation", "--kv-bits", kv_bits), chosen
        )
    if adapter:
        yield Contender(Lungfish("Lungfish, with an adapter", bench, "--no-speculation", "--adapter", adapter), chosen)
    speculating = [name for name in chosen if name in ("decode-1", "edit")]
    yield Contender(Lungfish("Lungfish, speculating", bench), speculating)
    without_disk = [name for name in chosen if name == "long"]
    yield Contender(Lungfish("Lungfish, no disk tier", bench, "--no-speculation", "--disk-cache", 0), without_disk)


def mlx_lm(bench: Bench, chosen: list[str]) -> Contender:
    too_slow = bench.backend == "cpu"
    scenarios = [name for name in chosen if not (SCENARIOS[name].own or (too_slow and SCENARIOS[name].heavy))]
    return Contender(MlxLm("mlx_lm.server", bench), scenarios)


def llama_cpp(bench: Bench, chosen: list[str], original: Path, program: Path, gguf: Path | None) -> Iterator[Contender]:
    """On CPU, flash attention speeds up its prefill but can halve its decoding in a long context, so both are run."""
    gguf = gguf or converted(original, bench.model, bench.folder, program)
    scenarios = [name for name in chosen if not SCENARIOS[name].own]
    yield Contender(LlamaCpp("llama.cpp", bench, program, gguf), scenarios)
    if bench.backend == "cpu":
        server = LlamaCpp("llama.cpp, no flash attention", bench, program, gguf, "--flash-attn", "off")
        yield Contender(server, [name for name in scenarios if SCENARIOS[name].heavy])


def converted(original: Path, model: Path, folder: Path, program: Path) -> Path:
    """`original` as GGUF, with as many bits a weight as `model` has."""
    bits = json.loads((model / "config.json").read_text()).get("quantization", {}).get("bits")
    folder.mkdir(exist_ok=True)
    gguf = gguf_file.convert(original, folder / "F16.gguf")
    return gguf_file.quantise(gguf, bits, program.parent) if bits else gguf


def quantised(model: Path, bits: int, folder: Path) -> Path:
    target = folder / f"{bits}-bit"
    shutil.rmtree(target, ignore_errors=True)
    options = ["--hf-path", model, "--mlx-path", target, "--quantize", "--q-bits", str(bits)]
    subprocess.run([sys.executable, "-m", "mlx_lm", "convert", *options], check=True, stdout=sys.stderr)
    return target


def random_model(shape: str, tokenizer: Path, bits: int, folder: Path, *more: object) -> Path:
    target = folder / f"{Path(shape).name}-{bits}-bit"
    options = [target, "--shape", shape, "--tokenizer", tokenizer, "--bits", str(bits), *map(str, more)]
    if status := subprocess.run([sys.executable, "-m", "ops.random_model", *options], stdout=sys.stderr).returncode:
        sys.exit(status)  # It has said why.
    return target
