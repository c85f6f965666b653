"""The options that the benchmarks of servers share, and the weights and folders that they name."""

import argparse
import signal
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import snapshot_download

from lungfish.device import device_kind
from ops.benchmark import contenders
from ops.benchmark.machine import describe_machine, executable
from ops.benchmark.servers import Bench

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_shared(parser: argparse.ArgumentParser, model: str, scenarios: Sequence[str], out: str) -> None:
    add = parser.add_argument
    add("--model", default=model, help="a folder or a Hub id (default: %(default)s)")
    add("--shape", help="measure random weights of a shape in ops/shapes, or a config.json, with the model's tokenizer")
    add("--bits", type=int, choices=(4, 8), help="quantise the model first, for every server")
    add("--scenarios", nargs="+", choices=scenarios, metavar="NAME", help=f"any of: {', '.join(scenarios)}")
    add("--out", type=Path, default=Path(out), help="for the results (default: %(default)s)")
    add("--work", type=Path, help="for logs, converted weights and compiled kernels (default: OUT/work)")
    add("--llama-server", type=executable, metavar="PATH", help="compare with this llama.cpp, built for the machine")
    add("--gguf", type=Path, help="llama.cpp's weights (default: converted from the model)")


def parse(parser: argparse.ArgumentParser, options: list[str]) -> argparse.Namespace:
    """The parser also has --repeats and --peers, whose defaults are its own."""
    arguments = parser.parse_args(options)
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not arguments.llama_server and ("llama.cpp" in (arguments.peers or ()) or arguments.gguf):
        parser.error("to compare with llama.cpp, build it for this machine and pass --llama-server PATH")
    return arguments


def fetch(model: str, weights: bool = True) -> Path:
    if (folder := Path(model).resolve()).is_dir():
        return folder
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja"] + ["model*.safetensors"] * weights))


def work_folder(arguments: argparse.Namespace) -> Path:
    return (arguments.work or arguments.out / "work").resolve()


def prepare(arguments: argparse.Namespace, *shape_options: object) -> tuple[Bench, Path]:
    """Also returns the model as it was before it was quantised. `shape_options` go to ops.random_model."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `timeout` leaves no server behind.
    work = work_folder(arguments)
    for folder in (arguments.out, work):
        folder.mkdir(parents=True, exist_ok=True)
    original = fetch(arguments.model, weights=not arguments.shape)
    if arguments.shape:
        original = contenders.random_model(arguments.shape, original, arguments.bits or 16, work, *shape_options)
    quantises = arguments.bits and not arguments.shape
    model = contenders.quantised(original, arguments.bits, work) if quantises else original
    return Bench(device_kind(), model, work), original


def describe(arguments: argparse.Namespace, backend: str) -> dict[str, str]:
    return {
        "Model": (f"random weights of {arguments.shape}" if arguments.shape else arguments.model)
        + (f", {arguments.bits}-bit" if arguments.bits else ""),
        "machine": describe_machine(backend),
        "versions": ", ".join(f"{name} {version(name)}" for name in ("mlx", "mlx-lm")),
    }
