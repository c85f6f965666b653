"""`lungfish models`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

from lungfish.cli.flags import DEFAULT_HOME, AsJson, Flags, Home, MemoryBudget
from lungfish.cli.table import table
from lungfish.errors import StartupError
from lungfish.models.catalogue import ModelEntry
from lungfish.models.resolve import SHORT_TIMEOUT, Resolver
from lungfish.models.weights import HubUnreachableError
from lungfish.sizes import format_size


@dataclass(frozen=True)
class ListedModel:
    """The fields of `--json`."""

    name: str
    aliases: list[str]
    built_in: bool
    weights: str  # The ones that `serve` would take.
    downloaded: bool
    size: int | None = None
    context: int | None = None
    problem: str | None = None


def models(as_json: AsJson = False, memory_budget: MemoryBudget = None, home: Home = DEFAULT_HOME) -> None:
    """List the models, and the context that each would get here.

    The Hub is asked once about weights that are not downloaded, and its answers are kept.

    Example: lungfish models --memory-budget 16GiB
    """
    machine = Flags.of_home(home, memory_budget=memory_budget).machine()
    resolver = Resolver(home, machine, warn=lambda _: None, timeout=SHORT_TIMEOUT)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda model: _row(resolver, model), resolver.catalogue.models))
    if as_json:
        print(json.dumps([asdict(row) for row, _ in results], indent=2))
        return
    heading = ("NAME", "SIZE", "DOWNLOADED", "CONTEXT", "WEIGHTS")
    print(table([heading, *(_cells(row) for row, _ in results)], right={1, 3}), flush=True)
    for row, error in results:
        if error and not isinstance(error, HubUnreachableError):
            print(f"{row.name}: {error}", file=sys.stderr)
    if any(isinstance(error, HubUnreachableError) for _, error in results):
        print("?: the Hub cannot be asked just now.", file=sys.stderr)


def _row(resolver: Resolver, model: ModelEntry) -> tuple[ListedModel, StartupError | None]:
    identity = (model.name, model.table.aliases, model.built_in)
    try:
        fit = resolver.best(model)
    except StartupError as error:
        return ListedModel(*identity, str(model.weights[0]), downloaded=False, problem=str(error)), error
    context = 0 if fit.context == 0 else model.table.context or fit.context
    return ListedModel(*identity, str(fit.weights), fit.weights.local() is not None, fit.size, context), None


def _cells(row: ListedModel) -> tuple[str, ...]:
    name = f"{row.name} ({', '.join(row.aliases)})" if row.aliases else row.name
    size = "?" if row.size is None else format_size(row.size)
    context = "?" if row.context is None else f"{row.context:,}" if row.context else "too large"
    return name, size, "yes" if row.downloaded else "no", context, row.weights
