"""Measures Lungfish beside its peers, and writes results.json, results.md and results.png."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from ops.benchmark import contenders, options
from ops.benchmark.gguf_file import Unconvertible
from ops.benchmark.lookup import measure_lookup
from ops.benchmark.report import Report
from ops.benchmark.runs import Effort, measure, measure_bounds
from ops.benchmark.scenarios import CPU_SIZES, GPU_SIZES, SCENARIOS
from ops.benchmark.servers import Bench, describe_llama_build

EVERYTHING = [*SCENARIOS, "bare", "lookup"]
QUICK = ["mixed", "first-token", "decode-1", "decode-8", "edit", "kill", "bare"]
RANDOM = object()


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m ops.benchmark", description=__doc__)
    options.add_shared(parser, options.SMALL_MODEL, EVERYTHING, "build/benchmark")
    add = parser.add_argument
    add("--peers", nargs="*", choices=contenders.PEERS, help="default: mlx_lm.server, and any --llama-server")
    add("--not-for-peers", nargs="+", default=[], choices=SCENARIOS, metavar="NAME", help="scenarios that they skip")
    add("--only-peers", action="store_true", help="leave Lungfish's servers out")
    add("--kv-bits", type=int, choices=(4, 8), help="also measure Lungfish with KV of this precision")
    add("--adapter", nargs="?", const=RANDOM, metavar="DIR", help="also with this adapter, or a random one for --shape")
    add("--repeats", type=int, help="attempts at each scenario (default: 5)")
    add("--allowance", type=float, help="seconds past which a scenario is not repeated (default: 20)")
    add("--quick", action="store_true", help=f"3 repeats and 5 seconds of {', '.join(QUICK)}")
    arguments = options.parse(parser, words)
    if arguments.adapter is RANDOM and not arguments.shape:
        parser.error("a random adapter needs --shape; for other weights, pass --adapter DIR")
    if arguments.peers is None:
        arguments.peers = contenders.PEERS if arguments.llama_server else ["mlx_lm.server"]
    return arguments


def prepare(arguments: argparse.Namespace) -> tuple[Bench, Path]:
    """As `options.prepare`. A random adapter is written with the weights, and its folder becomes the argument."""
    if arguments.adapter is not RANDOM:
        return options.prepare(arguments)
    arguments.adapter = options.work_folder(arguments) / "adapter"
    return options.prepare(arguments, "--adapter", arguments.adapter)


def line_up(
    arguments: argparse.Namespace, bench: Bench, original: Path, chosen: list[str], report: Report
) -> Iterator[contenders.Contender]:
    peers = arguments.peers
    if not arguments.only_peers:
        yield from contenders.lungfish(bench, chosen, arguments.kv_bits, arguments.adapter)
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
    bench, original = prepare(arguments)
    wanted = arguments.scenarios or (QUICK if arguments.quick else EVERYTHING)
    repeats, allowance = (3, 5) if arguments.quick else (5, 20)
    sizes = CPU_SIZES if bench.backend == "cpu" else GPU_SIZES
    effort = Effort(sizes, arguments.repeats or repeats, arguments.allowance or allowance)

    report = Report(options.describe(arguments, bench.backend))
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
