"""The models that a running server offers. A request can only ever pick from these."""

import functools
from pathlib import Path

from lungfish.errors import StartupError
from lungfish.models.catalogue import TAG, Catalogue, ModelEntry
from lungfish.models.config import FILE_NAME, ModelTable
from lungfish.models.draft_choice import DraftChoice
from lungfish.models.drafts import required_drafter
from lungfish.models.heads import HEAD_TYPE
from lungfish.models.machine import Machine, choose
from lungfish.models.recipe import read_recipe
from lungfish.models.tasks import model_type_of
from lungfish.models.unknown_names import UnknownNames
from lungfish.models.weights import Folder, Repo, read_metadata
from lungfish.settings import ModelSpec, Settings, Task

_KINDS: dict[Task, str] = {"chat": "a chat model", "embedding": "an embedding model", "reranking": "a reranking model"}
_ROUTES: dict[Task, str] = {"chat": "/v1/chat/completions", "embedding": "/v1/embeddings", "reranking": "/v1/rerank"}
_SUGGESTED: dict[Task, str] = {
    "chat": "SmolLM2-135M-Instruct",
    "embedding": "all-MiniLM-L6-v2",
    "reranking": "ms-marco-MiniLM-L6-v2",
}
_MOST_LISTED = 8


class WrongModelError(Exception):
    """A request names no model that can do what it asks. The text says what to name instead."""


def lookup(name: str | None, settings: Settings, task: Task = "chat") -> ModelSpec:
    """The downloaded model with that name, alias or Hub id. Raises `WrongModelError`.

    A chat goes to the default model under any unknown name. Texts never do, since two models' vectors do not mix.
    """
    if not name:
        return _unnamed(settings, task)
    found = find(name := _untagged(name, settings), settings)
    if found and found.task == task:
        return found
    entry = None if found else _catalogue(settings).known(name)
    if (known := found or entry) and (actual := known.task) and actual != task:
        cause = f"{found.name if found else name} is {_KINDS[actual]}, which answers at {_ROUTES[actual]}."
        raise _refusal(cause, settings, task)
    if task == settings.model.task == "chat":
        _unknown_names(settings.home).warn(name, entry, settings.model.name)
        return settings.model
    if entry and not isinstance(entry.weights[0], Folder):
        raise WrongModelError(f"{name} is not downloaded. {entry.pull_advice}")
    if task == "chat":
        return _unnamed(settings, task)
    raise _refusal(
        f"no model answers to {name[:100]!r}, and another's results would not match its own.", settings, task
    )


def _unnamed(settings: Settings, task: Task) -> ModelSpec:
    """The default model, or else the only pooling model that there is for the task."""
    default = settings.model
    if default.task == task:
        return default
    if task != "chat" and len(only := _able(task, settings)) == 1:
        return only[0]
    raise _refusal(f"the default model, {default.name}, is {_KINDS[default.task]}.", settings, task)


def _refusal(cause: str, settings: Settings, task: Task) -> WrongModelError:
    if names := [spec.name for spec in _able(task, settings)[:_MOST_LISTED]]:
        return WrongModelError(f"{cause} Name {_KINDS[task]}: {', '.join(names)}.")
    return WrongModelError(f"{cause} Download {_KINDS[task]} and name it: try `lungfish pull {_SUGGESTED[task]}`.")


def find(name: str | None, settings: Settings) -> ModelSpec | None:
    """The downloaded model that answers to that name, whatever its task."""
    if not name:
        return None
    if _answers_to(settings.model, name := _untagged(name, settings)):
        return settings.model
    catalogue = _catalogue(settings)
    if not (model := catalogue.known(name)):
        return None
    return _offered(model, settings) if model in catalogue.models else _by_hub_id(model, settings)


def served(settings: Settings) -> list[ModelSpec]:
    """The default model, then every other that `find` can give, each once."""
    catalogue = _catalogue(settings)
    specs = [_offered(model, settings) for model in catalogue.models]
    specs += [_by_hub_id(model, settings) for model in catalogue.unnamed()]
    return list({spec.name: spec for spec in (settings.model, *specs) if spec}.values())


def _offered(model: ModelEntry, settings: Settings) -> ModelSpec | None:
    return settings.model if _is_default(model, settings) else _spec(model, settings)


def _by_hub_id(model: ModelEntry, settings: Settings) -> ModelSpec | None:
    """A named model that is served from the same weights stands for it, so that they are not loaded twice."""
    [weights] = model.weights
    candidates = [model] if _is_default(model, settings) else [*_catalogue(settings).holders(weights), model]
    for spec in filter(None, (_offered(candidate, settings) for candidate in candidates)):
        # The default model keeps its snapshot when a pull brings a newer one.
        if not spec.adapter and (spec.path == weights.local() or Repo.holding(spec.path) == weights):
            return spec
    return None


def _able(task: Task, settings: Settings) -> list[ModelSpec]:
    return [spec for spec in served(settings) if spec.task == task]


def _untagged(name: str, settings: Settings) -> str:
    """A name that was configured with the tag keeps it."""
    return name if _answers_to(settings.model, name) or _catalogue(settings).get(name) else name.removesuffix(TAG)


def _answers_to(spec: ModelSpec, name: str) -> bool:
    return name.casefold() in (known.casefold() for known in (spec.name, *spec.aliases))


def _is_default(model: ModelEntry, settings: Settings) -> bool:
    """Whether it is the default model, perhaps by another name."""
    if _answers_to(settings.model, model.name):
        return True
    if model.configured or (settings.model.adapter and not model.built_in):
        return False
    return settings.model.path in model.downloaded().values()


def _spec(model: ModelEntry, settings: Settings) -> ModelSpec | None:
    """None if it is not downloaded, or is a head that has a name only for `draft` to use."""
    if not (here := model.downloaded()):
        return None
    machine = _machine_of(settings)
    drafters = DraftChoice(_catalogue(settings), machine, settings.home)
    specs = {it: drafters.attach(model, model.spec(model.name, path, settings.home)) for it, path in here.items()}
    best = next(iter(here))
    if len(here) > 1:
        fits = (machine.fit(it, read_metadata(here[it]), model.table, required_drafter(specs[it])) for it in here)
        try:
            best = choose(fits).weights
        except StartupError:
            return None
    return None if model_type_of(here[best]) == HEAD_TYPE else specs[best]


def expected_context(spec: ModelSpec, settings: Settings) -> int | None:
    """Of a model that has not been loaded: as configured, or else judged from its files, if they tell."""
    if spec.context:
        return spec.context
    try:
        if spec.task != "chat":
            return read_recipe(spec).length
        table = ModelTable(kv_bits=spec.kv_bits)
        fit = _machine_of(settings).fit(Folder(spec.path), read_metadata(spec.path), table, required_drafter(spec))
    except StartupError:
        return None
    return fit.context or fit.wanted


def _machine_of(settings: Settings) -> Machine:
    return _machine(
        settings.memory_budget, settings.shards, len(settings.workers), settings.replicas, None, settings.speculation
    )


def _catalogue(settings: Settings) -> Catalogue:
    return _watcher(settings.home).catalogue()


class _Watcher:
    """Follows edits of `models.toml`, and keeps the last good catalogue while the file is broken."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._catalogue = Catalogue([], home)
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
_unknown_names = functools.cache(lambda _home: UnknownNames())
_machine = functools.cache(Machine)
