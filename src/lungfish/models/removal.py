"""Deleting a model's downloads. Only folders that the Hugging Face cache itself made are ever deleted."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from lungfish.errors import StartupError
from lungfish.models.catalogue import Catalogue, ModelEntry, built_in_head
from lungfish.models.weights import Folder, Repo, Weights, weights_from


@dataclass(frozen=True)
class Removal:
    model: ModelEntry
    sizes: dict[Repo, int]  # What goes, with any download that was cut off.
    kept: list[Path]  # The model's folders that are the user's.
    catalogue: Catalogue
    home: Path

    @staticmethod
    def plan(model: ModelEntry, catalogue: Catalogue, home: Path) -> "Removal":
        """Raises if nothing of that model is Lungfish's to delete."""
        kept = [folder for weights in model.weights if (folder := _own_folder(weights))]
        repos = [it for it in model.weights if isinstance(it, Repo) and _is_cached(it)]
        if not repos and kept:
            raise StartupError(
                f"{kept[0]} is not a download of Lungfish's, so `rm` leaves it alone. "
                "Delete it yourself, or in the program that made it."
            )
        if not repos:
            raise StartupError(f"{model.name} is not downloaded. `lungfish models` shows what is.")
        named = {weights for it in catalogue.models for weights in _weights_used(it, catalogue, home)}
        repos += [head for head in _unused_heads(repos, catalogue) - named if _is_cached(head)]
        return Removal(model, {repo: _size(repo) for repo in repos}, kept, catalogue, home)

    def affects(self, model: ModelEntry) -> bool:
        """Whether its weights would go, or the drafter, adapter or template that it names."""
        used = _weights_used(model, self.catalogue, self.home)
        template = model.chat_template(self.home)  # In the cache it is a link, which may lead out of its repository.
        paths = [it.path if isinstance(it, Folder) else it.storage for it in used]
        paths += filter(None, (model.adapter(self.home), template, template and template.parent))
        return any(path.resolve().is_relative_to(repo.storage.resolve()) for path in paths for repo in self.sizes)

    def carry_out(self) -> None:
        """By the Hub's own library, which knows the blobs that repositories share. It follows no link."""
        from huggingface_hub import DeleteCacheStrategy

        for repo, size in self.sizes.items():
            none: frozenset[Path] = frozenset()
            folders = frozenset([repo.storage])
            DeleteCacheStrategy(size, none, none, folders, none, cache_dir=repo.storage.parent).execute()
            if repo.storage.exists():
                raise StartupError(f"Some of {repo.storage} could not be deleted. Check who owns it.")
            with contextlib.suppress(OSError):
                repo.record(self.home).unlink()


def _weights_used(model: ModelEntry, catalogue: Catalogue, home: Path) -> tuple[Weights, ...]:
    """Its own, and those of the drafter that it names."""
    if not (draft := model.table.draft):
        return model.weights
    return model.weights + (known.weights if (known := catalogue.get(draft)) else (weights_from(draft, home),))


def _own_folder(weights: Weights) -> Path | None:
    if isinstance(weights, Folder):
        return weights.path
    return weights.storage.resolve() if weights.storage.is_symlink() else None


def _is_cached(repo: Repo) -> bool:
    return repo.storage.is_dir() and not repo.storage.is_symlink()


def _unused_heads(going: list[Repo], catalogue: Catalogue) -> set[Repo]:
    """The built-in heads of those weights, but for any that other downloaded weights have."""
    staying = [path for it in catalogue.unnamed() for weights, path in it.downloaded().items() if weights not in going]
    heads = {built_in_head(repo.snapshot("main")) for repo in going} - set(map(built_in_head, staying))
    return set(filter(None, heads))


def _size(repo: Repo) -> int:
    """Of the files that it holds or has in the cache's shared store, each once."""
    cache = repo.storage.parent.resolve()
    files = {path.resolve() for path in repo.storage.rglob("*") if path.is_file()}
    return sum(file.stat().st_size for file in files if file.is_relative_to(cache))
