"""From what a person names to weights on this machine."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lungfish.errors import StartupError
from lungfish.models.catalogue import CPU_DEFAULTS, GPU_DEFAULTS, PASSABLE_CONTEXT, Catalogue, Model
from lungfish.models.choice import Fit, choose
from lungfish.models.config import ModelTable, suggestion
from lungfish.models.machine import Machine
from lungfish.models.weights import (
    Folder,
    Metadata,
    Progress,
    Repo,
    Unreachable,
    Weights,
    check_adapter,
    expand,
    lack,
    read_metadata,
    weights_from,
)
from lungfish.settings import ModelSpec
from lungfish.sizes import format_size

if TYPE_CHECKING:
    from lungfish.models.hub import Listing

BRIEF = 2.0  # Seconds to wait for the Hub when there is a way to go on without it.


class Resolver:
    def __init__(self, home: Path, machine: Machine, warn: Callable[[str], object], patience: float = 15) -> None:
        self.catalogue = Catalogue.read(home)
        self.machine = machine
        self._home = home
        self._warn = warn
        self._patience = patience
        self._unreachable: Unreachable | None = None  # One wait for a silent Hub is enough.

    def resolve(self, name: str | None, overrides: dict[str, Any], progress: Progress) -> ModelSpec:
        """The model to serve, downloaded if need be."""
        model = self.find(name).override(overrides)
        if model.table.adapter:
            check_adapter(expand(model.table.adapter, self._home))
        here = tuple(weights for weights in model.weights if weights.local())
        weights = self.pick(model).weights
        try:
            path = self._fetch(weights, progress, brief=bool(here))
        except StartupError as error:
            if not here:
                raise
            weights = self.pick(replace(model, weights=here)).weights
            self._warn(f"{error} Serving {weights} meanwhile.")
            path = self._fetch(weights, progress, brief=True)
        return model.spec(name or model.name, path, self._home)

    def find(self, name: str | None) -> Model:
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
        return Model(name, (weights,), ModelTable())

    def pick(self, model: Model) -> Fit:
        """The weights to take. Warns if they are cramped, and raises if none fit."""
        fit = self.best(model)
        ceiling = self.machine.ceiling
        if len(model.weights) == 1 and fit.weights.local() and fit.size < self.machine.limit:
            return fit  # With nothing to choose or download, the runner's measurements say it better.
        if fit.context == 0:
            each = f" for each of {self.machine.copies} replicas" * (self.machine.copies > 1)
            raise StartupError(
                f"{model.name} does not fit: its {'smallest ' * (len(model.weights) > 1)}weights need "
                f"{format_size(fit.size)}{each} beside the runner and a request, and {ceiling.source} allows "
                f"{format_size(self.machine.limit)}. {ceiling.advice('a smaller model')}: see `lungfish models`."
            )
        if not fit.roomy:
            self._warn(
                f"{fit.weights} leaves a context of about {fit.context} tokens in {format_size(self.machine.limit)}, "
                f"short of the {fit.wanted} wanted. --kv-bits 8 or a smaller model would leave more."
            )
        return fit

    def best(self, model: Model) -> Fit:
        return choose(self._fits(model))

    def update(self, repo: Repo, progress: Progress, brief: bool = False) -> Path:
        """Downloads what is missing of the repository's newest commit."""
        listing = self._list(repo, brief)
        from lungfish.models.download import download

        return download(listing, progress)

    def _fetch(self, weights: Weights, progress: Progress, brief: bool) -> Path:
        match weights:
            case Folder(path):
                return path
            case Repo():
                return weights.local() or self.update(weights, progress, brief)

    def _default(self) -> Model:
        names = CPU_DEFAULTS if self.machine.device == "cpu" else GPU_DEFAULTS
        models = [model for name in names if (model := self.catalogue.get(name))]
        for model in models:
            here = tuple(weights for weights in model.weights if weights.local())
            if here and self.best(replace(model, weights=here)).context != 0:
                return replace(model, weights=here)
        for wishes in ({}, {"min_context": PASSABLE_CONTEXT}):
            for model in models[:-1]:
                if self.best(model.override(wishes)).roomy:
                    return model
        return models[-1]

    def _fits(self, model: Model) -> Iterator[Fit]:
        """Passes over weights that cannot be had, unless that is all of them."""
        failures: list[StartupError] = []
        brief = any(weights.local() for weights in model.weights)
        for weights in model.weights:
            try:
                metadata = self.metadata(weights, brief)
            except StartupError as error:
                failures.append(error)
                continue
            while failures:
                self._warn(f"Passing over other weights of {model.name}: {failures.pop()}")
            yield self.machine.fit(weights, metadata, model.table)
        if len(failures) == len(model.weights):
            raise failures[0]

    def metadata(self, weights: Weights, brief: bool) -> Metadata:
        if path := weights.local():
            return read_metadata(path)
        if isinstance(weights, Folder):
            raise StartupError(lack(weights.path))
        try:
            return Metadata(**json.loads(self._memo(weights).read_bytes()))
        except (OSError, ValueError, TypeError):
            return self._list(weights, brief).metadata

    def _list(self, repo: Repo, brief: bool) -> "Listing":
        """Keeps the metadata, so that weights which were passed over cost no question at the next start."""
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            raise Unreachable(f"{repo} is not downloaded, and HF_HUB_OFFLINE is set. Unset it to download.")
        if self._unreachable:
            raise self._unreachable
        from lungfish.models.hub import list_repo  # Slow to import.

        try:
            listing = list_repo(repo, BRIEF if brief else self._patience)
        except Unreachable as error:
            self._unreachable = error
            raise
        with contextlib.suppress(OSError):
            self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._memo(repo).parent.mkdir(exist_ok=True)
            self._memo(repo).write_text(json.dumps(asdict(listing.metadata)))
        return listing

    def _memo(self, repo: Repo) -> Path:
        return self._home / "hub-v1" / f"{repo.id.replace('/', '--')}.json"
