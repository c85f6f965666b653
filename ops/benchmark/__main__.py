"""Measures Lungfish beside its peers, and writes results.json, results.md and results.png."""

import argparse
import signal
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import snapshot_download

from lungfish.device import device_kind
from ops.benchmark import contenders
from ops.benchmark.gguf_file import Unconvertible
from ops.benchmark.lookup import measure_lookup
from ops.benchmark.machine import describe_machine, executable
from ops.benchmark.report import Report
from ops.benchmark.runs import Effort, measure, measure_bounds
from ops.benchmark.scenarios import CPU_SIZES, GPU_SIZES, SCENARIOS
from ops.benchmark.servers import Bench, describe_llama_build

EVERYTHING = [*SCENARIOS, "bare", "lookup"]
QUICK = ["mixed", "first-token", "decode-1", "decode-8", "edit", "kill", "bare"]


def parse_arguments(options: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m ops.benchmark", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a Hub id (default: %(default)s)")
    add("--shape", help="measure random weights of a shape in ops/shapes, or a config.json, with the model's tokenizer")
    add("--bits", type=int, choices=(4, 8), help="quantise the model first, for every server")
    add("--scenarios", nargs="+", choices=EVERYTHING, metavar="NAME", help=f"any of: {', '.join(EVERYTHING)}")
    add("--peers", nargs="*", choices=contenders.PEERS, help="default: mlx_lm.server, and any --llama-server")
    add("--not-for-peers", nargs="+", default=[], choices=SCENARIOS, metavar="NAME", help="scenarios that they skip")
    add("--only-peers", action="store_true", help="leave Lungfish's servers out")
    add("--repeats", type=int, help="attempts at each scenario (default: 5)")
    add("--allowance", type=float, help="seconds past which a scenario is not repeated (default: 20)")
    add("--quick", action="store_true", help=f"3 repeats and 5 seconds of {', '.join(QUICK)}")
    add("--out", type=Path, default=Path("build/benchmark"), help="for the results (default: %(default)s)")
    add("--work", type=Path, help="for logs, converted weights and compiled kernels (default: OUT/work)")
    add("--llama-server", type=executable, metavar="PATH", help="compare with this llama.cpp, built for the machine")
    add("--gguf", type=Path, help="llama.cpp's weights (default: converted from the model)")
    arguments = parser.parse_args(options)
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.peers is None:
        arguments.peers = contenders.PEERS if arguments.llama_server else ["mlx_lm.server"]
    if not arguments.llama_server and ("llama.cpp" in arguments.peers or arguments.gguf):
        parser.error("to compare with llama.cpp, build it for this machine and pass --llama-server PATH")
    return arguments


def describe(arguments: argparse.Namespace, backend: str) -> dict[str, str]:
    return {
        "Model": (f"random weights of {arguments.shape}" if arguments.shape else arguments.model)
        + (f", {arguments.bits}-bit" if arguments.bits else ""),
        "machine": describe_machine(backend),
        "versions": ", ".join(f"{name} {version(name)}" for name in ("mlx", "mlx-lm")),
    }


def line_up(
    arguments: argparse.Namespace, bench: Bench, original: Path, chosen: list[str], report: Report
) -> Iterator[contenders.Contender]:
    peers = arguments.peers
    if not arguments.only_peers:
        yield from contenders.lungfish(bench, chosen)
    if peers and (spared := [name for name in chosen if name in arguments.not_for_peers]):
        report.notes.append(f"Skipped for the peers, as asked: {', '.join(spared)}.")
        chosen = [name for name in chosen if name not in spared]
    if "llama.cpp" in peers and chosen:
        try:
            report.notes.append(describe_llama_build(arguments.llama_server))
            yield from contenders.llama_cpp(bench, chosen, original, arguments.llama_server, arguments.gguf)
        except (Unconvertible, OSError, subprocess.SubprocessError) as error:
            report.fail("Setting up llama.cpp", error)
    if "mlx_lm.server" in peers:
        peer = contenders.mlx_lm(bench, chosen)
        if skipped := [name for name in chosen if name not in peer.scenarios and not SCENARIOS[name].own]:
            report.notes.append(
                f"Skipped for mlx_lm.server, which needs minutes for each on CPU: {', '.join(skipped)}."
            )
        yield peer
    if peers and (own := [name for name in chosen if SCENARIOS[name].own]):
        report.notes.append(f"Skipped for the peers, since only Lungfish has what they measure: {', '.join(own)}.")


def main() -> int:
    arguments = parse_arguments(sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `timeout` leaves no server behind.
    backend = device_kind()
    work = (arguments.work or arguments.out / "work").resolve()
    for folder in (arguments.out, work):
        folder.mkdir(parents=True, exist_ok=True)
    original = Path(arguments.model).resolve()
    if not original.is_dir():
        patterns = ["*.json", "*.jinja"] + ["model*.safetensors"] * (not arguments.shape)
        original = Path(snapshot_download(arguments.model, allow_patterns=patterns))
    if arguments.shape:
        model = original = contenders.random_model(arguments.shape, original, arguments.bits or 16, work)
    else:
        model = contenders.quantised(original, arguments.bits, work) if arguments.bits else original
    bench = Bench(backend, model, work)
    wanted = arguments.scenarios or (QUICK if arguments.quick else EVERYTHING)
    repeats, allowance = (3, 5) if arguments.quick else (5, 20)
    sizes = CPU_SIZES if backend == "cpu" else GPU_SIZES
    effort = Effort(sizes, arguments.repeats or repeats, arguments.allowance or allowance)

    report = Report(describe(arguments, backend))
    try:
        if "lookup" in wanted:
            measure_lookup(effort.repeats, report)
        if "bare" in wanted:
            measure_bounds(bench, effort, report)
        for contender in line_up(arguments, bench, original, [name for name in SCENARIOS if name in wanted], report):
            if contender.scenarios:
                measure(contender, effort, report)
    finally:
        report.save(arguments.out)
        print(report.table())
    try:
        if report.samples:
            report.plot(arguments.out / "results.png")
    except ImportError:
        print("There is no plot, since matplotlib is not installed.", file=sys.stderr)
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
