"""`lungfish placement`."""

import json
from dataclasses import asdict, replace
from functools import cache
from typing import TYPE_CHECKING, Annotated

import typer

from lungfish.cli.flags import DEFAULT_HOME, NONE_LISTED, AsJson, Flags, Home, MemoryBudget, Rdma, SecretFile, Workers
from lungfish.cli.table import printable, table
from lungfish.models.weights import Weights
from lungfish.sizes import format_size

if TYPE_CHECKING:
    from lungfish.cluster.placement import Placement


def placement(
    model: Annotated[str, typer.Argument(help="A configured name, a folder or a Hub id.")],
    workers: Workers = NONE_LISTED,
    secret_file: SecretFile = None,
    memory_budget: MemoryBudget = None,
    rdma: Rdma = NONE_LISTED,
    as_json: AsJson = False,
    home: Home = DEFAULT_HOME,
) -> None:
    """Show the ways to spread a model over machines.

    It asks each worker what it offers, and neither loads nor downloads the model.

    Example: lungfish placement Qwen3.8-27B --workers 10.0.0.2
    """
    flags = Flags.of_home(home, workers=workers, secret_file=secret_file, memory_budget=memory_budget, rdma=rdma)
    found = _preview(model, flags)
    if as_json:
        print(json.dumps([asdict(each) for each in found], indent=2))
        return
    if workable := [each for each in found if not each.problem]:
        heading = ("FLAGS", "SPLIT", "BACK END", "CONTEXT", "WEIGHTS", "HELD / CEILING")
        print(table([heading, *map(_cells, workable)], right={3}))
    for each in found:
        if each.problem:
            print(printable(f"{each.flags or 'The default'} would not work: {each.problem}."))


def _preview(name: str, flags: Flags) -> list["Placement"]:
    import trio  # Imported here to keep --help quick.

    from lungfish.cluster.nodes import survey, this_node
    from lungfish.cluster.placement import Candidate, Configured, placements, runner_counts
    from lungfish.cluster.secret import secret_for
    from lungfish.cluster.split_choice import probe_splits

    resolver = flags.resolver()
    model = resolver.find(name).override(flags.model_overrides)
    secret = secret_for(flags.workers, flags.secret_file, flags.home)
    nodes = trio.run(survey, this_node(flags.memory_budget, flags.rdma, flags.home), flags.workers, secret)
    counts = runner_counts(nodes)

    @cache
    def candidate(weights: Weights) -> Candidate:
        metadata = resolver.metadata(weights, quick=False)
        verdicts = trio.run(probe_splits, metadata.config, counts[1:], bool(model.table.adapter))
        return Candidate(str(weights), metadata, verdicts)

    def candidate_for(replicas: int, shards: int) -> Candidate:
        machine = flags.updated(replicas=replicas, shards=shards).machine()
        best = candidate(resolver.best(model, machine).weights)
        return replace(best, drafter=resolver.drafter_beside(model, best.metadata, machine))

    return list(placements(nodes, candidate_for, model.table, Configured(flags.replicas, flags.shards, flags.split)))


def _cells(each: "Placement") -> tuple[str, ...]:
    loads = (f"{load.device} {format_size(load.weights)} / {format_size(load.ceiling)}" for load in each.loads)
    context = "?" if each.context is None else f"{each.context:,}"
    return each.flags or "(none)", each.split or "-", each.transport or "-", context, each.weights, ", ".join(loads)
