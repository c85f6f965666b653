"""The models that a running server offers. A request can only ever pick from these."""

import functools
from pathlib import Path

from lungfish.errors import StartupError
from lungfish.models.catalogue import Catalogue, ModelEntry
from lungfish.models.config import FILE_NAME
from lungfish.models.machine import Machine, choose
from lungfish.models.weights import read_metadata
from lungfish.settings import ModelSpec, Settings


def lookup(name: str | None, settings: Settings) -> ModelSpec:
    """The configured, downloaded model with that name or alias, or else the default one."""
    if not name or _answers_to(settings.model, name):
        return settings.model
    model = _watcher(settings.home).catalogue().get(name)
    return (model and _other(model, settings)) or settings.model


def served(settings: Settings) -> list[ModelSpec]:
    """The default model, then every other that `lookup` can give."""
    others = (_other(model, settings) for model in _watcher(settings.home).catalogue().models)
    return [settings.model, *filter(None, others)]


def _answers_to(spec: ModelSpec, name: str) -> bool:
    return name.casefold() in (known.casefold() for known in (spec.name, *spec.aliases))


def _other(model: ModelEntry, settings: Settings) -> ModelSpec | None:
    """None if it is not downloaded, or is the default model by another name."""
    here = model.downloaded()
    if not here or _answers_to(settings.model, model.name):
        return None
    if model.built_in and settings.model.path in here.values():
        return None
    best = next(iter(here))
    if len(here) > 1:
        machine = _machine(settings.memory_budget, settings.shards, len(settings.workers), settings.replicas)
        try:
            best = choose(machine.fit(weights, read_metadata(here[weights]), model.table) for weights in here).weights
        except StartupError:
            return None
    return model.spec(model.name, here[best], settings.home)


class _Watcher:
    """Follows edits of `models.toml`, and keeps the last good catalogue while the file is broken."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._catalogue = Catalogue([])
        self._stamp: tuple[int, ...] | None = None

    def catalogue(self) -> Catalogue:
        try:
            status = (self._home / FILE_NAME).stat()
            stamp: tuple[int, ...] = (status.st_ino, status.st_size, status.st_ctime_ns)
        except OSError:
            stamp = ()
        if stamp != self._stamp:
            self._stamp = stamp
            try:
                self._catalogue = Catalogue.read(self._home)
            except StartupError as error:
                import structlog  # Slow to import.

                structlog.get_logger().warning("keeping the models as they were", cause=str(error))
        return self._catalogue


_watcher = functools.cache(_Watcher)
_machine = functools.cache(Machine)
