"""What a server runs before a restart, with its own flags: fails wherever this build could not take its place."""

import importlib
import inspect
import math
import pkgutil
from typing import Any

import trio

from lungfish import actors
from lungfish.actors.runner import stand_by
from lungfish.chat.admitter import Admitter
from lungfish.cli.flags import Flags
from lungfish.cli.serve import prepare
from lungfish.cluster.launch import check_launch
from lungfish.errors import StartupError
from lungfish.logs import open_log
from lungfish.models.drafts import required_drafter, required_size
from lungfish.models.recipe import read_recipe
from lungfish.models.weights import Folder, read_metadata
from lungfish.pooling.admitter import TextAdmitter
from lungfish.settings import ModelSpec
from lungfish.sizes import format_size
from lungfish.supervision.handover import CURRENT_VARIABLE, Current


def serve_check(**values: Any) -> None:
    flags = Flags(**values)
    if (current := Current.take(CURRENT_VARIABLE)) is None:
        raise StartupError("Only a server runs this command. Use `lungfish restart`.")
    if (flags.host, flags.port) != (current.host, current.port):
        raise StartupError(
            f"A restart keeps the listening socket, so it cannot move to {flags.host} port {flags.port}. "
            "Stop the server and start it again."
        )
    if flags.log_file:
        open_log(flags.log_file)
    settings = prepare(flags, download=False)
    trio.run(check_launch, settings)
    _require_fit(flags, settings.model, current)
    for actor in pkgutil.iter_modules(actors.__path__):
        importlib.import_module(f"{actors.__name__}.{actor.name}")
    model = settings.model
    (Admitter if model.task == "chat" else TextAdmitter)(model)
    stand_by(settings)
    # Only now may MLX be imported.
    from lungfish.engine.loading import open_model
    from lungfish.engine.pooling.loading import open_network

    if model.task == "chat":
        open_model(model)
    else:
        open_network(model, read_recipe(model))


# typer reads the flags from here.
serve_check.__signature__ = inspect.signature(Flags)  # type: ignore[attr-defined]


def _require_fit(flags: Flags, model: ModelSpec, current: Current) -> None:
    """A start leaves a close case to the runner, which measures. Here that would be too late, so the estimate rules."""
    same = (str(model.path), flags.replicas, flags.shards) == (current.model, current.replicas, current.shards)
    same &= required_size(model) <= current.weights
    if same and (flags.memory_budget or math.inf) >= (current.memory_budget or math.inf):
        return  # It is running in no more memory, whatever the estimate says.
    machine, table = flags.machine(), flags.resolver().find(flags.model).override(flags.model_overrides).table
    if machine.fit(Folder(model.path), read_metadata(model.path), table, required_drafter(model)).context == 0:
        raise StartupError(
            f"By an estimate, {model.name} would not fit: {machine.ceiling.source} allows "
            f"{format_size(machine.limit)}. {machine.ceiling.advice('a smaller model')}."
        )
