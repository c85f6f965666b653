"""From what a person names to weights on this machine."""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lungfish.errors import StartupError, UnknownNameError
from lungfish.models import gguf
from lungfish.models.catalogue import CPU_DEFAULTS, GPU_DEFAULTS, PASSABLE_CONTEXT, TAG, Catalogue, ModelEntry
from lungfish.models.config import ModelTable, suggestion
from lungfish.models.draft_choice import DraftChoice, NamedDrafter
from lungfish.models.drafts import check_draft, loaded_part
from lungfish.models.heads import HEAD_TYPE
from lungfish.models.machine import Fit, Machine, choose
from lungfish.models.servable import config_problem, own_code_problem
from lungfish.models.template_file import read_template_file
from lungfish.models.weights import (
    DrafterUnreachableError,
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
from lungfish.settings import ModelSpec, Task
from lungfish.sizes import format_size

if TYPE_CHECKING:
    from lungfish.models.hub import Listing

SHORT_TIMEOUT = 2.0  # Seconds to wait for the Hub when there is a way to go on without it.
_HEAD_RETRY_SECONDS = 24 * 3600  # For so long after a head could not be had, a start does not ask for it.


class Resolver:
    def __init__(self, home: Path, machine: Machine, warn: Callable[[str], object], timeout: float = 15) -> None:
        self.catalogue = Catalogue.read(home)
        self.drafters = DraftChoice(self.catalogue, machine, home)
        self._machine = machine
        self._home = home
        self._warn = warn
        self._timeout = timeout
        self._listings: dict[Repo, Listing] = {}
        self._unreachable: HubUnreachableError | None = None  # One wait for a silent Hub is enough.

    def resolve(self, name: str | None, overrides: dict[str, Any], progress: Progress) -> ModelSpec:
        """The model to serve and its drafter, downloaded if need be."""
        model = self.find(name).override(overrides)
        if adapter := model.adapter(self._home):
            check_adapter(adapter)
        if template := model.chat_template(self._home):
            read_template_file(template)
        self.drafters.unused(model)  # Mistakes are told before the long download.
        if named := self.drafters.named(model):
            self._drafter_metadata(named)
        here = tuple(model.downloaded())
        spec = model.spec(name or model.name, self._fetch_best(model, here, progress), self._home)
        if unused := self.drafters.unused(model):  # Only now is its task sure to be known.
            self._warn(unused)
        if named := self.drafters.named(model):
            with _naming(named):
                self._fetch(named.weights, progress, quick=False)
        elif (head := self.drafters.head(model, spec)) and not head.local():
            self._fetch_head(head, spec, progress, quick=bool(here))
        spec = self.drafters.attach(model, spec)
        if named:
            check_draft(spec, self._home)
        return spec

    def update_drafter(self, model: ModelEntry, spec: ModelSpec, progress: Progress) -> ModelSpec:
        """Downloads or updates the drafter of weights that are here. Raises only if the user named it."""
        named = self.drafters.named(model)
        if isinstance(repo := named.weights if named else self.drafters.head(model, spec), Repo):
            try:
                self.update(repo, progress)
            except StartupError as error:
                if repo.local():
                    self._warn(f"{repo} is kept as it is. {error}")
                elif named:
                    raise
                else:
                    self._warn(f"{spec.name} will run without its MTP head. {error}")
        return self.drafters.attach(model, spec)

    def find(self, name: str | None) -> ModelEntry:
        """A configured name, a folder or a Hub id, in that order."""
        if name is None:
            return self._default()
        if model := self.catalogue.get(name) or self.catalogue.get(name.removesuffix(TAG)):
            return model
        weights = weights_from(name, Path.cwd())
        self._require_known(name, weights)
        return ModelEntry(name, (weights,), ModelTable())

    def _require_known(self, name: str, weights: Weights) -> None:
        if isinstance(weights, Repo) or os.path.exists(weights.path):  # noqa: PTH110
            return
        if foreign := gguf.about_name(name):
            raise StartupError(foreign)
        if "/" not in name:
            known = [known for model in self.catalogue.models for known in model.names]
            raise UnknownNameError(
                f"{name} is not a configured model, a folder or a Hub id like org/name. {suggestion(name, known)}"
            )

    def pick(self, model: ModelEntry) -> Fit:
        """The weights to take. Warns if they leave too little context, and raises if none fit."""
        fit, machine = self.best(model), self._machine
        if len(model.weights) == 1 and fit.weights.local() and fit.size + fit.drafter < machine.limit:
            return fit  # There is nothing to choose or download, and the runner will measure what this only estimates.
        if fit.context == 0:
            smallest = "smallest " if len(model.weights) > 1 else ""
            each = f" for each of {machine.copies} replicas" if machine.copies > 1 else ""
            drafter = f" and its drafter's {format_size(fit.drafter)}" if fit.drafter else ""
            smaller = "a smaller model" + (" or --draft none" if fit.drafter else "")
            raise StartupError(
                f"{model.name} does not fit: its {smallest}weights need "
                f"{format_size(fit.size)}{drafter}{each} beside the runner and a request, and "
                f"{machine.ceiling.source} allows {format_size(machine.limit)}. "
                f"{machine.ceiling.advice(smaller)}: see `lungfish models`."
            )
        if not fit.sufficient:
            self._warn(
                f"{fit.weights} leaves a context of about {fit.context} tokens in {format_size(machine.limit)}, "
                f"short of the {fit.wanted} wanted. --kv-bits 8 or a smaller model would leave more."
            )
        return fit

    def best(self, model: ModelEntry, machine: Machine | None = None) -> Fit:
        return choose(self._fits(model, machine or self._machine))

    def update(self, repo: Repo, progress: Progress, quick: bool = False, task: Task | None = None) -> Path:
        """Downloads what is missing of the repository's newest commit, unless it could not be served."""
        listing = self._list(repo, quick)
        if problem := listing.problem(task):
            raise StartupError(problem)
        from lungfish.models.download import download

        path = download(listing, progress)
        self.make_known(repo, path)
        return path

    def make_known(self, weights: Weights, path: Path) -> None:
        """From now on, a request may name those downloaded weights by their Hub id."""
        if isinstance(weights, Repo):
            try:
                weights.make_known(self._home, read_metadata(path))
            except OSError as error:
                self._warn(f"Requests cannot name {weights}: cannot write to {self._home} ({error.strerror}).")

    def drafter_beside(self, model: ModelEntry, metadata: Metadata, machine: Machine) -> Metadata | None:
        """What the user's drafter would load beside those weights. None also if that cannot be found out."""
        if named := replace(self.drafters, machine=machine).named(model):
            with contextlib.suppress(StartupError):
                return loaded_part(metadata.config, self._drafter_metadata(named), named.weights.local())
        return None

    def _drafter_metadata(self, named: NamedDrafter) -> Metadata:
        with _naming(named):
            if not self.catalogue.get(named.name):
                self._require_known(named.name, named.weights)
            return self.metadata(named.weights, quick=False)

    def _fetch_best(self, model: ModelEntry, here: tuple[Weights, ...], progress: Progress) -> Path:
        weights = self.pick(model).weights
        config = self.metadata(weights, quick=bool(here)).config
        if model.task in ("chat", None) and (
            code := own_code_problem(config, model.name, model.table.trust_remote_code)
        ):
            raise StartupError(code)
        if config.get("model_type") == HEAD_TYPE:
            raise StartupError(
                f"{model.name} is an MTP head, which only drafts for another model. "
                f"Give --model the model that it was made for, and add --draft {model.name}."
            )
        try:
            return self._fetch(weights, progress, quick=bool(here), task=model.table.task)
        except StartupError as error:
            if not here:
                raise
            weights = self.pick(replace(model, weights=here)).weights
            self._warn(f"{error} Serving {weights} meanwhile.")
            return self._fetch(weights, progress, quick=True)

    def _fetch_head(self, head: Repo, spec: ModelSpec, progress: Progress, quick: bool) -> None:
        """A failure costs one warning, and is noted, so that the next starts do not wait for the Hub again."""
        from huggingface_hub import constants

        failed, cause = head.record(self._home).with_suffix(".failed"), f"{head} is not downloaded."
        if not constants.HF_HUB_OFFLINE and not (quick and _age(failed) < _HEAD_RETRY_SECONDS):
            try:
                self.update(head, progress, quick)
                return
            except StartupError as error:
                cause = str(error)
            with contextlib.suppress(OSError):
                failed.parent.mkdir(exist_ok=True)
                failed.touch()
        self._warn(f"{spec.name} runs without its MTP head until `lungfish pull {head}` fetches it. {cause}")

    def _fetch(self, weights: Weights, progress: Progress, quick: bool, task: Task | None = None) -> Path:
        if path := weights.local():
            self.make_known(weights, path)
            return path
        return weights.path if isinstance(weights, Folder) else self.update(weights, progress, quick, task)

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
        """Skips weights that cannot be had or are not worth a download, and raises if all of them are."""
        failures: list[StartupError] = []
        quick = bool(model.downloaded())
        for weights in model.weights:
            try:
                metadata = self.metadata(weights, quick)
                if not weights.local() and (problem := config_problem(metadata.config, weights)):
                    raise StartupError(problem)
            except StartupError as error:
                failures.append(error)
                continue
            while failures:
                self._warn(f"Passing over other weights of {model.name}: {failures.pop()}")
            yield machine.fit(weights, metadata, model.table, self.drafter_beside(model, metadata, machine))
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
        """Saves a named model's metadata, so that the next start need not ask about weights that were not chosen."""
        if repo in self._listings:
            return self._listings[repo]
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
        if any(repo in model.weights for model in self.catalogue.models):
            with contextlib.suppress(OSError):
                repo.make_known(self._home, listing.metadata)
        self._listings[repo] = listing
        return listing


@contextlib.contextmanager
def _naming(drafter: NamedDrafter) -> Iterator[None]:
    """Makes it plain that a failure is the drafter's, and not the model's."""
    try:
        yield
    except HubUnreachableError as error:
        raise DrafterUnreachableError(drafter.name, error) from None
    except StartupError as error:
        raise StartupError(f"The drafter {drafter.name} cannot be used. {error}") from None


def _age(file: Path) -> float:
    with contextlib.suppress(OSError):
        return abs(time.time() - file.stat().st_mtime)
    return math.inf
