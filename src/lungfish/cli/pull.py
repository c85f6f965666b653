"""`lungfish pull`."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from lungfish.cli.flags import DEFAULT_HOME, Flags, Home, MemoryBudget
from lungfish.cli.progress import Bar
from lungfish.errors import StartupError
from lungfish.models.drafts import check_draft
from lungfish.models.servable import config_problem, own_code_problem
from lungfish.models.tasks import config_of
from lungfish.models.weights import Folder, HubUnreachableError, Progress, check_adapter
from lungfish.settings import ModelSpec


def pull(
    model: Annotated[
        str | None, typer.Argument(help="A configured name or a Hub id. Default: what serve uses.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Report in JSON lines, for a program.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Download it even if it does not fit in memory.")] = False,
    memory_budget: MemoryBudget = None,
    home: Home = DEFAULT_HOME,
) -> None:
    """Download or update the weights that suit this machine, and their drafter.

    Its architecture, memory and disk are checked first. A download that was cut off goes on from where it stopped.

    Example: lungfish pull Qwen3.5-9B
    """

    def run(warn: Callable[[str], None], progress: Progress) -> tuple[dict[str, str], bool]:
        """Also whether it can be served as it is configured."""
        flags = Flags.of_home(home, memory_budget=memory_budget)
        resolver = flags.resolver(warn)
        found = resolver.find(model or flags.model).override(flags.model_overrides)
        weights = (resolver.best(found) if force else resolver.pick(found)).weights
        path: Path | None
        try:
            path = (
                weights.path
                if isinstance(weights, Folder)
                else resolver.update(weights, progress, task=found.table.task)
            )
        except HubUnreachableError:
            if not (path := weights.local()):
                raise
            warn(f"The Hub cannot be asked just now whether {weights} has changed.")
            resolver.make_known(weights, path)
        spec = found.spec(found.name, path, home)
        if problem := config_problem(config_of(path), weights, spec.task):
            raise StartupError(problem)
        spec = resolver.update_drafter(found, spec, progress)
        pulled = {"model": found.name, "weights": str(weights), "path": str(path)}
        try:
            _check(spec, home)
        except StartupError as error:
            warn(str(error))
            return pulled, False
        return pulled, True

    if not as_json:
        with Bar() as bar:
            pulled, ready = run(lambda message: print(message, file=sys.stderr), bar.show)
        print(f"{pulled['model']} is {'ready' if ready else 'downloaded'}, in {pulled['path']}")
        return
    try:
        _say("done", **run(lambda message: _say("warning", message=message), _json_progress())[0])
    except StartupError as error:
        _say("error", message=str(error))
        raise


def _check(spec: ModelSpec, home: Path) -> None:
    """Raises what would keep it from being served as it is configured."""
    if spec.adapter:
        check_adapter(spec.adapter)
    if spec.chat_template:
        from lungfish.chat.template import load_template  # Slow to import.

        load_template(spec.path, spec.chat_template)
    if spec.task != "chat":
        from lungfish.models.recipe import read_recipe  # Slow to import.

        read_recipe(spec)
    elif problem := own_code_problem(config_of(spec.path), spec.name, spec.trust_remote_code):
        raise StartupError(problem)
    elif spec.draft and spec.draft.required:
        check_draft(spec, home)


def _say(status: str, **fields: object) -> None:
    print(json.dumps({"status": status, **fields}), flush=True)


def _json_progress() -> Progress:
    due = 0.0

    def show(weights: str, done: int, total: int) -> None:
        nonlocal due
        if done == total or time.monotonic() >= due:
            due = time.monotonic() + 0.2
            _say("downloading", weights=weights, completed=done, total=total)

    return show
