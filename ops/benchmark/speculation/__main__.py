"""Measures Lungfish with and without a drafter, beside its peers, and writes results.json and results.md."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from lungfish.models.heads import HEAD_TYPE
from lungfish.models.tasks import model_type_of
from ops.benchmark import contenders, options
from ops.benchmark.gguf_file import Unconvertible
from ops.benchmark.report import Report
from ops.benchmark.runs import Effort
from ops.benchmark.scenarios import CPU_SIZES, GPU_SIZES
from ops.benchmark.servers import Bench, LlamaCpp, Lungfish, MlxLm, describe_llama_build
from ops.benchmark.speculation.scenarios import CHATS, LOADS, SCENARIOS
from ops.benchmark.speculation.turns import SHORTEST_REPLY, Entrant, measure_in_turns

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ACCEPTANCE = 0.8


@dataclass(frozen=True)
class Drafter:
    folder: Path
    original: Path  # Before it was quantised.

    @property
    def is_head(self) -> bool:
        return model_type_of(self.folder) == HEAD_TYPE


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m ops.benchmark.speculation", description=__doc__)
    options.add_shared(parser, MODEL, list(SCENARIOS), "build/speculation")
    add = parser.add_argument
    add("--draft", help=f"a smaller model or an MTP head: a folder or a Hub id (default: {options.SMALL_MODEL})")
    add("--acceptance", type=float, help=f"of the MTP head that is built for --shape (default: {ACCEPTANCE})")
    add("--useless", action="store_true", help="also measure a drafter of the same size that is never right")
    add("--peers", nargs="*", choices=contenders.PEERS, help="default: those that can use the draft model")
    add("--draft-gguf", type=Path, help="llama.cpp's draft model (default: converted from --draft)")
    add("--reply", type=int, help="the tokens of each reply (default: 64 on CPU, 512 on a GPU)")
    add("--repeats", type=int, default=3, help="rounds of each scenario (default: %(default)s)")
    add(
        "--allowance", type=float, help="seconds past which a scenario is not repeated (default: 90 on CPU, 8 on a GPU)"
    )
    arguments = options.parse(parser, words)
    if arguments.shape and arguments.draft:
        parser.error("no --draft can predict the random weights of --shape: give the --acceptance of a head to build")
    if arguments.acceptance is not None and not arguments.shape:
        parser.error("--acceptance needs --shape, since it is set in the weights")
    if arguments.reply is not None and arguments.reply < SHORTEST_REPLY:
        parser.error(f"--reply must be at least {SHORTEST_REPLY}")
    if arguments.acceptance is None:
        arguments.acceptance = ACCEPTANCE
    arguments.draft = arguments.draft or options.SMALL_MODEL
    return arguments


def with_built_heads(arguments: argparse.Namespace) -> tuple[Bench, Path, Drafter, Path]:
    """The bench, the model before it was quantised, the drafter, and the useless one."""
    head, useless = (options.work_folder(arguments) / name for name in ("head", "useless-head"))
    bench, original = options.prepare(arguments, "--head", head, useless, "--acceptance", arguments.acceptance, 0)
    return bench, original, Drafter(head, head), useless


def with_given_drafter(arguments: argparse.Namespace) -> tuple[Bench, Path, Drafter, Path | None]:
    given = options.fetch(arguments.draft)
    drafter, useless = Drafter(given, given), None
    if drafter.is_head and arguments.useless:
        sys.exit("A useless head cannot be built for trained weights. Leave out --useless, or measure a --shape.")
    bench, original = options.prepare(arguments)
    if arguments.bits and not drafter.is_head:
        drafter = Drafter(contenders.quantised(given, arguments.bits, bench.folder / "draft"), given)
    if arguments.useless:
        shape = str(given / "config.json")
        useless = contenders.random_model(shape, given, arguments.bits or 16, bench.folder / "useless")
    return bench, original, drafter, useless


def lungfish(bench: Bench, chosen: list[str], drafter: Path, useless: Path | None) -> Iterator[Entrant]:
    """They share a home for its compiled kernels. With no disk tier, none finds the prompts of another there."""
    yield Entrant(Lungfish("Lungfish", bench, "--disk-cache", 0, "--no-speculation"), chosen)
    for name, folder in (("Lungfish, drafting", drafter), ("Lungfish, useless drafter", useless)):
        if folder:
            yield Entrant(Lungfish(name, bench, "--disk-cache", 0, "--draft", folder), chosen, counts_drafts=True)


def choose_peers(arguments: argparse.Namespace, backend: str, is_head: bool, report: Report) -> list[str]:
    if is_head:
        report.notes.append("The peers cannot load this MTP head. Those named by --peers run without it.")
    if arguments.peers is not None or is_head:
        return arguments.peers or []
    if backend == "cpu":
        report.notes.append("mlx_lm.server needs minutes for each reply on CPU, so it runs only if --peers names it.")
    return ["mlx_lm.server"] * (backend != "cpu") + ["llama.cpp"] * bool(arguments.llama_server)


def mlx_lm(bench: Bench, chosen: list[str], drafter: Drafter) -> Iterator[Entrant]:
    """With a draft model it serves one request at a time."""
    yield Entrant(MlxLm("mlx_lm.server", bench), chosen)
    if not drafter.is_head and (alone := [name for name in chosen if not SCENARIOS[name].batched]):
        yield Entrant(MlxLm("mlx_lm.server, drafting", bench, "--draft-model", drafter.folder), alone, optional=True)


def llama_cpp(
    bench: Bench, chosen: list[str], drafter: Drafter, original: Path, arguments: argparse.Namespace
) -> Iterator[Entrant]:
    program = arguments.llama_server
    weights = arguments.gguf or contenders.converted(original, bench.model, bench.folder, program)
    yield Entrant(LlamaCpp("llama.cpp", bench, program, weights), chosen)
    if not drafter.is_head:
        folder = bench.folder / "draft"
        draft = arguments.draft_gguf or contenders.converted(drafter.original, drafter.folder, folder, program)
        flags = "--model-draft", draft, "--spec-type", "draft-simple"  # Without a type it may load it and never draft.
        yield Entrant(LlamaCpp("llama.cpp, drafting", bench, program, weights, *flags), chosen, optional=True)


def choose_effort(arguments: argparse.Namespace, backend: str) -> Effort:
    sizes, reply, allowance = (CPU_SIZES, 64, 90) if backend == "cpu" else (GPU_SIZES, 512, 8)
    return Effort(replace(sizes, reply=arguments.reply or reply), arguments.repeats, arguments.allowance or allowance)


def main() -> int:
    arguments = parse_arguments(sys.argv[1:])
    bench, original, drafter, useless = (with_built_heads if arguments.shape else with_given_drafter)(arguments)
    chosen = [name for name in SCENARIOS if name in (arguments.scenarios or (LOADS if arguments.shape else CHATS))]
    effort = choose_effort(arguments, bench.backend)
    built = f"a random MTP head, whose acceptance is {arguments.acceptance:g} by construction"
    setup = {"drafter": built if arguments.shape else arguments.draft, "replies": f"{effort.sizes.reply} tokens"}
    report = Report(options.describe(arguments, bench.backend) | setup)
    report.notes.append("A speed-up is over Lungfish with --no-speculation, in the same round.")

    entrants = list(lungfish(bench, chosen, drafter.folder, useless if arguments.useless else None))
    peers = choose_peers(arguments, bench.backend, drafter.is_head, report)
    shared = [name for name in chosen if not SCENARIOS[name].own]
    if shared and "mlx_lm.server" in peers:
        entrants += mlx_lm(bench, shared, drafter)
    if shared and "llama.cpp" in peers:
        try:
            report.notes.append(describe_llama_build(arguments.llama_server))
            entrants += llama_cpp(bench, shared, drafter, original, arguments)
        except (Unconvertible, OSError, subprocess.SubprocessError) as error:
            report.fail("Setting up llama.cpp", error)
    try:
        measure_in_turns(entrants, effort, report)
    finally:
        report.save(arguments.out)
        print(report.table())
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
