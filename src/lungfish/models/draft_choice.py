"""Which drafter a model gets: the one that the user named, its built-in head, or the head in its own checkpoint.

Nothing here uses the network.
"""

from dataclasses import dataclass
from pathlib import Path

from lungfish.errors import StartupError
from lungfish.models.catalogue import Catalogue, ModelEntry, built_in_head
from lungfish.models.heads import HEAD_FAMILIES, head_tensors
from lungfish.models.machine import Machine
from lungfish.models.tasks import model_type_of
from lungfish.models.weights import Folder, Repo, Weights, weights_from
from lungfish.settings import DraftSpec, ModelSpec, Task

NO_DRAFTER = "none"


@dataclass(frozen=True)
class NamedDrafter:
    name: str
    weights: Weights

    def spec(self) -> DraftSpec:
        """One that is not downloaded gets a place where it is not, so that its runner fails with that cause."""
        weights = self.weights
        path = weights.path if isinstance(weights, Folder) else weights.local() or weights.snapshot("main")
        return DraftSpec(name=self.name, path=path)


@dataclass(frozen=True)
class DraftChoice:
    catalogue: Catalogue
    machine: Machine
    home: Path

    def named(self, model: ModelEntry) -> NamedDrafter | None:
        """The user's drafter, if the model can take one: a configured name, a folder or a Hub id, in that order."""
        if not (name := _wish(model)) or self._obstacle(model.task):
            return None
        if not (known := self.catalogue.get(name)):
            return NamedDrafter(name, weights_from(name, Path.cwd() if model.draft_by_flag else self.home))
        # Lists run from the largest weights to the smallest, and a drafter is the better for being quick.
        return NamedDrafter(name, (tuple(known.downloaded()) or known.weights)[-1])

    def unused(self, model: ModelEntry) -> str | None:
        """A warning if the model cannot take the drafter that `models.toml` names. Raises if a flag names it."""
        if not (name := _wish(model)) or not (obstacle := self._obstacle(model.task)):
            return None
        if model.draft_by_flag:
            raise StartupError(f"--draft {name} cannot be used, since {obstacle}. Leave --draft out.")
        return f"The drafter {name} of {model.name} is not used, since {obstacle}."

    def head(self, model: ModelEntry, spec: ModelSpec) -> Repo | None:
        """The built-in head of those weights, if it is wanted, under whichever name they are served."""
        return built_in_head(spec.path) if self._open(model, spec) else None

    def attach(self, model: ModelEntry, spec: ModelSpec) -> ModelSpec:
        """`spec` with its drafter."""
        return spec.model_copy(update={"draft": self._draft(model, spec)})

    def _draft(self, model: ModelEntry, spec: ModelSpec) -> DraftSpec | None:
        if named := self.named(model):
            return named.spec()
        if (head := self.head(model, spec)) and (path := head.local()):
            return DraftSpec(name=head.id, path=path, required=False)
        if self._open(model, spec) and model_type_of(spec.path) in HEAD_FAMILIES and head_tensors(spec.path):
            return DraftSpec(name=f"{spec.name} (MTP)", path=spec.path, required=False)
        return None

    def _open(self, model: ModelEntry, spec: ModelSpec) -> bool:
        """Whether the choice is left to Lungfish."""
        return not model.table.draft and not self._obstacle(spec.task)

    def _obstacle(self, task: Task | None) -> str | None:
        if task not in ("chat", None):
            return f"a model for {task} writes no text"
        if not self.machine.speculation:
            return "--no-speculation turns all drafts off"
        if self.machine.shards > 1:
            return "a model that is split by --shards does not speculate"
        return None


def _wish(model: ModelEntry) -> str | None:
    name = model.table.draft
    return name if name and name.casefold() != NO_DRAFTER else None
