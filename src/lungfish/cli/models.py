"""`lungfish models`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace

from lungfish.cli.flags import DEFAULT_HOME, AsJson, Flags, Home, MemoryBudget
from lungfish.cli.table import table
from lungfish.errors import StartupError
from lungfish.messages.status import Steps
from lungfish.models.catalogue import ModelEntry
from lungfish.models.resolve import SHORT_TIMEOUT, Resolver
from lungfish.models.steps import StepPaths
from lungfish.models.weights import HubUnreachableError
from lungfish.settings import ModelSpec, Task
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
    task: Task | None = None  # None until it is downloaded.
    steps: Steps | None = None
    steps_checked: bool = False  # Whether a runner found them. Otherwise they are what to expect.


def models(as_json: AsJson = False, memory_budget: MemoryBudget = None, home: Home = DEFAULT_HOME) -> None:
    """List the models, and the context and the path that each would get here.

    The Hub is asked once about weights that are not downloaded, and its answers are kept.

    Example: lungfish models --memory-budget 16GiB
    """
    from lungfish.engine.backends import fast_path_shortfall  # Slow to import.

    flags = Flags.of_home(home, memory_budget=memory_budget)
    paths = StepPaths(home, flags.kernels, bool(fast_path_shortfall()), flags.shards)
    resolver = Resolver(home, flags.machine(), warn=lambda _: None, timeout=SHORT_TIMEOUT)
    listed = [*resolver.catalogue.models, *resolver.catalogue.pulled(home)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda model: _row(resolver, paths, model), listed))
    if as_json:
        print(json.dumps([asdict(row) for row, _ in results], indent=2))
        return
    heading = ("NAME", "SIZE", "DOWNLOADED", "CONTEXT", "WEIGHTS", "STEPS")
    print(table([heading, *(_cells(row) for row, _ in results)], right={1, 3}), flush=True)
    for row, error in results:
        if error and not isinstance(error, HubUnreachableError):
            print(f"{row.name}: {error}", file=sys.stderr)
    if any(row.steps and not row.steps_checked for row, _ in results):
        print("*: expected, until the model has been served here.", file=sys.stderr)
    if any(isinstance(error, HubUnreachableError) for _, error in results):
        print("?: the Hub cannot be asked just now.", file=sys.stderr)


def _row(resolver: Resolver, paths: StepPaths, model: ModelEntry) -> tuple[ListedModel, StartupError | None]:
    identity = (model.name, model.table.aliases, model.built_in)
    try:
        fit = resolver.best(model)
    except StartupError as error:
        row = ListedModel(*identity, str(model.weights[0]), downloaded=False, problem=str(error), task=model.task)
        return replace(row, steps=paths.expected(model, {})), error
    context = 0 if fit.context == 0 else model.table.context or fit.context
    spec = model.spec(model.name, path, paths.home) if (path := fit.weights.local()) else None
    row = ListedModel(*identity, str(fit.weights), path is not None, fit.size, context, task=model.task)
    found = paths.recorded(spec) if spec else None
    row = replace(row, steps=found or paths.expected(model, fit.config), steps_checked=found is not None)
    return _as_pooled(row, spec) if spec and model.task != "chat" else (row, None)


def _as_pooled(row: ListedModel, spec: ModelSpec) -> tuple[ListedModel, StartupError | None]:
    """A pooling model's own files limit its context, and may ask for what is not served."""
    from lungfish.models.recipe import read_recipe  # Slow to import.

    try:
        recipe = read_recipe(spec)
    except StartupError as error:
        return replace(row, problem=str(error)), error
    longest = recipe.positions if spec.context else recipe.length
    return replace(row, context=row.context and min(row.context, longest)), None


def _cells(row: ListedModel) -> tuple[str, ...]:
    name = f"{row.name} ({', '.join(row.aliases)})" if row.aliases else row.name
    size = "?" if row.size is None else format_size(row.size)
    context = "?" if row.context is None else f"{row.context:,}" if row.context else "too large"
    weights = row.weights if row.task in ("chat", None) else f"{row.weights} ({row.task})"
    steps = "?" if row.steps is None else row.steps if row.steps_checked else f"{row.steps}*"
    return name, size, "yes" if row.downloaded else "no", context, weights, steps
