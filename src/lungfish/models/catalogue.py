"""The known models: the user's, the built-in ones that these do not override, and those that have only a Hub id."""

import functools
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lungfish.errors import StartupError
from lungfish.models import lm_studio
from lungfish.models.config import FILE_NAME, ModelTable, dotted, parse_config, read_config
from lungfish.models.heads import HEAD_TYPE
from lungfish.models.servable import config_problem
from lungfish.models.tasks import config_of, task_of
from lungfish.models.weights import Folder, Repo, Weights, expand, is_repo_id, weights_from, weights_of_id
from lungfish.settings import ModelSpec, SamplingWishes, Task, ThinkingSettings

TAG = ":latest"  # Ollama's clients add it to a name, in any dialect.

# What is served when no model is named, best first. A first download is kept to a few gigabytes.
CPU_DEFAULTS = ("SmolLM2-135M-Instruct",)
GPU_DEFAULTS = ("Qwen3.5-9B", "Qwen3.5-4B", "Qwen3-0.6B")
PASSABLE_CONTEXT = 32768  # A default that gets this much is preferred to the smallest one.

# The `model_type` of each built-in model, for when the Hub cannot be asked for its config.
BUILT_IN_TYPES = {
    "SmolLM2-135M-Instruct": "llama",
    "SmolLM2-360M-Instruct": "llama",
    "SmolLM2-1.7B-Instruct": "llama",
    "SmolVLM-256M-Instruct": "idefics3",
    "Qwen3-0.6B": "qwen3",
    "Qwen3-Coder-30B-A3B": "qwen3_moe",
    "Qwen3.5-4B": "qwen3_5",
    "Qwen3.5-9B": "qwen3_5",
    "Qwen3.6-35B-A3B": "qwen3_5_moe",
    "Qwen3.8-27B": "qwen3_5",
    "gemma-4-e4b": "gemma4",
    "gemma-4-26b-a4b": "gemma4",
    "gpt-oss-20b": "gpt_oss",
    "Nemotron-3-Nano-30B-A3B": "nemotron_h",
    "GLM-4.7-Flash": "glm4_moe_lite",
    "all-MiniLM-L6-v2": "bert",
    "paraphrase-multilingual-MiniLM-L12-v2": "bert",
    "Qwen3-Embedding-0.6B": "qwen3",
    "ms-marco-MiniLM-L6-v2": "bert",
    "Qwen3-Reranker-0.6B": "qwen3",
}


@dataclass(frozen=True)
class ModelEntry:
    name: str
    weights: tuple[Weights, ...]  # Best first.
    table: ModelTable
    built_in: bool = False
    configured: bool = False  # In the user's models.toml.
    draft_by_flag: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.table.aliases)

    @property
    def pull_advice(self) -> str:
        return f"Run `lungfish pull {shlex.quote(self.name)}`."

    @property
    def task(self) -> Task | None:
        """None where only a download would tell."""
        if found := self.table.task or next(map(task_of, self.downloaded().values()), None):
            return found
        return (built_in.table.task or "chat") if (built_in := self._as_built_in) else None

    @property
    def built_in_type(self) -> str | None:
        return BUILT_IN_TYPES[built_in.name] if (built_in := self._as_built_in) else None

    @property
    def _as_built_in(self) -> "ModelEntry | None":
        """The built-in model of its name, if it keeps that one's weights."""
        built_in = _built_in().get(self.name.casefold())
        return built_in if built_in and built_in.weights == self.weights else None

    def downloaded(self) -> dict[Weights, Path]:
        return {weights: path for weights in self.weights if (path := weights.local())}

    def adapter(self, home: Path) -> Path | None:
        return expand(self.table.adapter, home) if self.table.adapter else None

    def chat_template(self, home: Path) -> Path | None:
        return expand(self.table.chat_template, home) if self.table.chat_template else None

    def override(self, values: dict[str, Any]) -> "ModelEntry":
        values = {key: str(value) if isinstance(value, Path) else value for key, value in values.items()}
        return replace(
            self, table=self.table.model_copy(update=values), draft_by_flag=self.draft_by_flag or "draft" in values
        )

    def spec(self, name: str, path: Path, home: Path) -> ModelSpec:
        """This model, served as `name` from the weights at `path`, as yet without a drafter."""
        table = self.table
        return ModelSpec(
            name=name,
            path=path,
            task=table.task or task_of(path),
            adapter=self.adapter(home),
            chat_template=self.chat_template(home),
            kv_bits=table.kv_bits,
            context=table.context,
            sampling=SamplingWishes(**table.sampling.model_dump()),
            thinking=ThinkingSettings(**table.thinking.model_dump(exclude_none=True)),
            aliases=tuple(other for other in self.names if other != name),
            trust_remote_code=table.trust_remote_code,
        )


class Catalogue:
    """Names and aliases match whatever their case."""

    def __init__(self, own: list[ModelEntry], home: Path) -> None:
        self._home = home
        self._by_name = {name.casefold(): model for model in own for name in model.names}
        built_in = [model for key, model in _built_in().items() if key not in self._by_name]
        self._by_name |= {model.name.casefold(): model for model in built_in}
        self.models = own + built_in

    @staticmethod
    def read(home: Path) -> "Catalogue":
        own: list[ModelEntry] = []
        owners: dict[str, str] = {}
        for name, table in read_config(home).models.items():
            where = f"{home / FILE_NAME}: {dotted(['models', name])}"
            own.append(ModelEntry(name, _weights(name, table, home, where), table, configured=True))
            for taken in own[-1].names:
                if (owner := owners.setdefault(taken.casefold(), name)) != name:
                    raise StartupError(f"{where} and {owner} both answer to {taken}. Change a name or the aliases.")
        return Catalogue(own, home)

    def get(self, name: str) -> ModelEntry | None:
        return self._by_name.get(name.casefold())

    def known(self, name: str) -> ModelEntry | None:
        """By a name, an alias or a Hub id. It may not be downloaded. The name is only compared, and is never a path."""
        if (named := self.get(name)) or not is_repo_id(name):
            return named
        if unnamed := self.unnamed(name):
            return unnamed[0]
        for model in self.models:
            for weights in model.weights:
                if isinstance(weights, Repo) and weights.id.casefold() == name.casefold() and not weights.local():
                    return model if len(model.weights) == 1 else ModelEntry(weights.id, (weights,), ModelTable())
        return None

    def unnamed(self, only: str | None = None) -> list[ModelEntry]:
        """Each downloaded model that is known, under its Hub id, even if a named model has the same weights.

        The disk is read each time, so a model is here as soon as its pull has ended.
        """
        named = [weights for model in self.models for weights in model.weights if isinstance(weights, Repo)]
        places: list[tuple[str, Weights]] = [(repo.id, repo) for repo in (*named, *Repo.recorded(self._home))]
        places += [(id, Folder(folder)) for id, folder in lm_studio.folders().items() if is_repo_id(id)]
        found: dict[str, ModelEntry] = {}
        for id, weights in places:
            wanted = only is None or only.casefold() == id.casefold()
            if wanted and not self.get(id) and _is_model(weights):
                found.setdefault(id.casefold(), ModelEntry(id, (weights,), ModelTable()))
        return list(found.values())

    def holders(self, weights: Weights) -> list[ModelEntry]:
        """The named models that may serve those weights as they are, with no adapter."""
        return [model for model in self.models if weights in model.weights and not model.table.adapter]


def _is_model(weights: Weights) -> bool:
    """Whether they are downloaded and more than a head. What LM Studio has, nobody asked for, so it must also load."""
    if not (path := weights.local()) or (config := config_of(path)).get("model_type") == HEAD_TYPE:
        return False
    return isinstance(weights, Repo) or not config_problem(config, path, task_of(path))


def _weights(name: str, table: ModelTable, home: Path, where: str) -> tuple[Weights, ...]:
    if table.path and table.weights:
        raise StartupError(f"{where} has both path and weights. Keep one: weights can list folders too.")
    if table.path:
        return (Folder(expand(table.path, home)),)
    if table.weights:
        return tuple(weights_from(text, home) for text in table.weights)
    if built_in := _built_in().get(name.casefold()):
        return built_in.weights
    if is_repo_id(name):
        return (weights_of_id(name),)
    raise StartupError(f'{where} has no weights. Add path = "a/folder" or weights = ["org/name"].')


def built_in_head(snapshot: Path) -> Repo | None:
    """The MTP head that is shipped apart for the weights in that folder."""
    held = str(Repo.holding(snapshot)).casefold()
    tables = (table for table in _built_in_tables().values() if held in map(str.casefold, table.weights or ()))
    return next((Repo(table.draft) for table in tables if table.draft), None)


@functools.cache
def _built_in() -> dict[str, ModelEntry]:
    """An entry's `draft` is only ever the user's."""
    return {
        name.casefold(): ModelEntry(
            name, tuple(map(Repo, table.weights or ())), table.model_copy(update={"draft": None}), built_in=True
        )
        for name, table in _built_in_tables().items()
    }


@functools.cache
def _built_in_tables() -> dict[str, ModelTable]:
    return parse_config(Path(__file__).with_suffix(".toml").read_bytes()).models
