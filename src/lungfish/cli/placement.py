"""`lungfish placement`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from lungfish.cli.flags import DEFAULT_HOME, NONE_LISTED, Flags, Home, MemoryBudget, Rdma, SecretFile, Workers
from lungfish.cli.table import printable, table
from lungfish.models.resolve import Resolver
from lungfish.sizes import format_size

if TYPE_CHECKING:
    from lungfish.cluster.placement import Placement


def placement(
    model: Annotated[str, typer.Argument(help="A configured name, a folder or a Hub id.")],
    workers: Workers = NONE_LISTED,
    secret_file: SecretFile = None,
    memory_budget: MemoryBudget = None,
    rdma: Rdma = NONE_LISTED,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    home: Home = DEFAULT_HOME,
) -> None:
    """Show the ways to spread a model over this machine and its workers, without loading or downloading it.

    Example: lungfish placement Qwen3.8-27B --workers 10.0.0.2
    """
    import trio  # Imported here to keep --help quick.

    from lungfish.cluster.nodes import survey
    from lungfish.cluster.placement import placements, runner_counts
    from lungfish.cluster.secret import secret_for
    from lungfish.cluster.splits import examine

    configured = Flags.of_home(home)
    budget, others = memory_budget or configured.memory_budget, workers or configured.workers
    secret = secret_for(others, secret_file or configured.secret_file, home)
    nodes = trio.run(survey, budget, rdma or configured.rdma, others, secret)
    resolver = Resolver(home, budget, warn=lambda _: None, shards=len(nodes))
    entry = resolver.find(model)
    metadata = resolver.metadata(resolver.best(entry).weights, brief=False)
    verdicts = trio.run(examine, metadata.config, runner_counts(nodes)[1:])
    found = list(placements(nodes, metadata, entry.table.kv_bits, verdicts))
    if as_json:
        print(json.dumps([asdict(each) for each in found], indent=2))
        return
    if workable := [each for each in found if not each.problem]:
        print(
            table([("FLAGS", "SPLIT", "BACK END", "CONTEXT", "WEIGHTS / CEILING"), *map(_cells, workable)], right={3})
        )
    for each in found:
        if each.problem:
            print(printable(f"Not {each.flags or 'one runner'}: {each.problem}."))


def _cells(placement: "Placement") -> tuple[str, ...]:
    loads = (f"{load.device} {format_size(load.weights)} / {format_size(load.ceiling)}" for load in placement.loads)
    context = "?" if placement.context is None else f"{placement.context:,}"
    return placement.flags or "(none)", placement.split or "-", placement.transport or "-", context, ", ".join(loads)
