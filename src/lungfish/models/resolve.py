"""From what a person names to weights on this machine."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lungfish.errors import StartupError
from lungfish.models.catalogue import CPU_DEFAULTS, GPU_DEFAULTS, PASSABLE_CONTEXT, Catalogue, ModelEntry
from lungfish.models.config import ModelTable, suggestion
from lungfish.models.machine import Fit, Machine, choose
from lungfish.models.weights import (
    Folder,
    HubUnreachableError,
    Metadata,
    Progress,
    Repo,
    Weights,
    check_adapter,
    folder_problem,
    read_metadata,
    weights_from,
)
from lungfish.settings import ModelSpec
from lungfish.sizes import format_size

if TYPE_CHECKING:
    from lungfish.models.hub import Listing

SHORT_TIMEOUT = 2.0  # Seconds to wait for the Hub when there is a way to go on without it.


class Resolver:
    def __init__(self, home: Path, machine: Machine, warn: Callable[[str], object], timeout: float = 15) -> None:
        self.catalogue = Catalogue.read(home)
        self._machine = machine
        self._home = home
        self._warn = warn
        self._timeout = timeout
        self._unreachable: HubUnreachableError | None = None  # One wait for a silent Hub is enough.

    def resolve(self, name: str | None, overrides: dict[str, Any], progress: Progress) -> ModelSpec:
        """The model to serve, downloaded if need be."""
        model = self.find(name).override(overrides)
        if adapter := model.adapter(self._home):
            check_adapter(adapter)
        here = tuple(model.downloaded())
        weights = self.pick(model).weights
        try:
            path = self._fetch(weights, progress, quick=bool(here))
        except StartupError as error:
            if not here:
                raise
            weights = self.pick(replace(model, weights=here)).weights
            self._warn(f"{error} Serving {weights} meanwhile.")
            path = self._fetch(weights, progress, quick=True)
        return model.spec(name or model.name, path, self._home)

    def find(self, name: str | None) -> ModelEntry:
        """A configured name, a folder or a Hub id, in that order."""
        if name is None:
            return self._default()
        if model := self.catalogue.get(name):
            return model
        weights = weights_from(name, Path.cwd())
        if isinstance(weights, Folder) and "/" not in name and not os.path.exists(weights.path):  # noqa: PTH110
            known = [known for model in self.catalogue.models for known in model.names]
            raise StartupError(
                f"{name} is not a configured model, a folder or a Hub id like org/name. {suggestion(name, known)}"
            )
        return ModelEntry(name, (weights,), ModelTable())

    def pick(self, model: ModelEntry) -> Fit:
        """The weights to take. Warns if they leave too little context, and raises if none fit."""
        fit, machine = self.best(model), self._machine
        if len(model.weights) == 1 and fit.weights.local() and fit.size < machine.limit:
            return fit  # There is nothing to choose or download, and the runner will measure what this only estimates.
        if fit.context == 0:
            smallest = "smallest " if len(model.weights) > 1 else ""
            each = f" for each of {machine.copies} replicas" if machine.copies > 1 else ""
            raise StartupError(
                f"{model.name} does not fit: its {smallest}weights need "
                f"{format_size(fit.size)}{each} beside the runner and a request, and {machine.ceiling.source} allows "
                f"{format_size(machine.limit)}. {machine.ceiling.advice('a smaller model')}: see `lungfish models`."
            )
        if not fit.sufficient:
            self._warn(
                f"{fit.weights} leaves a context of about {fit.context} tokens in {format_size(machine.limit)}, "
                f"short of the {fit.wanted} wanted. --kv-bits 8 or a smaller model would leave more."
            )
        return fit

    def best(self, model: ModelEntry, machine: Machine | None = None) -> Fit:
        return choose(self._fits(model, machine or self._machine))

    def update(self, repo: Repo, progress: Progress, quick: bool = False) -> Path:
        """Downloads what is missing of the repository's newest commit."""
        listing = self._list(repo, quick)
        from lungfish.models.download import download

        return download(listing, progress)

    def _fetch(self, weights: Weights, progress: Progress, quick: bool) -> Path:
        if isinstance(weights, Folder):
            return weights.path
        return weights.local() or self.update(weights, progress, quick)

    def _default(self) -> ModelEntry:
        """One that is downloaded and fits, or else the best that leaves enough context."""
        names = CPU_DEFAULTS if self._machine.device == "cpu" else GPU_DEFAULTS
        models = [model for name in names if (model := self.catalogue.get(name))]
        for model in models:
            here = tuple(model.downloaded())
            if here and self.best(replace(model, weights=here)).context != 0:
                return replace(model, weights=here)
        for overrides in ({}, {"min_context": PASSABLE_CONTEXT}):
            for model in models[:-1]:
                if self.best(model.override(overrides)).sufficient:
                    return model
        return models[-1]

    def _fits(self, model: ModelEntry, machine: Machine) -> Iterator[Fit]:
        """Skips weights that are unavailable, and raises if all of them are."""
        failures: list[StartupError] = []
        quick = bool(model.downloaded())
        for weights in model.weights:
            try:
                metadata = self.metadata(weights, quick)
            except StartupError as error:
                failures.append(error)
                continue
            while failures:
                self._warn(f"Passing over other weights of {model.name}: {failures.pop()}")
            yield machine.fit(weights, metadata, model.table)
        if len(failures) == len(model.weights):
            raise failures[0]

    def metadata(self, weights: Weights, quick: bool) -> Metadata:
        if path := weights.local():
            return read_metadata(path)
        if isinstance(weights, Folder):
            raise StartupError(folder_problem(weights.path))
        try:
            return Metadata(**json.loads(weights.record(self._home).read_bytes()))
        except (OSError, ValueError, TypeError):
            return self._list(weights, quick).metadata

    def _list(self, repo: Repo, quick: bool) -> "Listing":
        """Saves the metadata, so that the next start need not ask the Hub about weights that were not chosen."""
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            raise HubUnreachableError(f"{repo} is not downloaded, and HF_HUB_OFFLINE is set. Unset it to download.")
        if self._unreachable:
            raise self._unreachable
        from lungfish.models.hub import list_repo  # Slow to import.

        try:
            listing = list_repo(repo, SHORT_TIMEOUT if quick else self._timeout)
        except HubUnreachableError as error:
            self._unreachable = error
            raise
        with contextlib.suppress(OSError):
            self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
            repo.record(self._home).parent.mkdir(exist_ok=True)
            repo.record(self._home).write_text(json.dumps(asdict(listing.metadata)))
        return listing
