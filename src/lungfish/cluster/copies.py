"""Finds a worker's own copy of the weights that a server asks for. It never downloads."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import structlog

from lungfish.errors import StartupError
from lungfish.messages.worker import Spawn
from lungfish.model_files import fingerprint
from lungfish.models.catalogue import Catalogue, ModelEntry
from lungfish.models.weights import Repo, weights_from
from lungfish.settings import DraftSpec, ModelSpec

log = structlog.get_logger()

_COPY = "Copy the server's folder there, and name it with `lungfish worker --model DIR`."


def own_copy(request: Spawn, home: Path, offered: Iterable[Path], trust_remote_code: bool) -> ModelSpec:
    """Looks in the folders that the worker was given, under the model's name and Hub id, and at the server's path."""
    spec, catalogue = request.model, Catalogue.read(home)
    known = catalogue.get(spec.name)
    folders, step = _places(spec.name, spec.path, known, home)
    path = _matching(f"weights of {spec.name}", request.weights, [*offered, *folders], step)
    adapter = None
    if request.adapter:
        configured = known.adapter(home) if known else None
        adapter = _matching(f"adapter of {spec.name}", request.adapter, [*offered, configured, spec.adapter], _COPY)
    trusted = spec.trust_remote_code and trust_remote_code
    draft = _own_drafter(request, path, catalogue, home, offered)
    return spec.model_copy(update={"path": path, "adapter": adapter, "draft": draft, "trust_remote_code": trusted})


def _own_drafter(
    request: Spawn, weights: Path, catalogue: Catalogue, home: Path, offered: Iterable[Path]
) -> DraftSpec | None:
    if not (draft := request.model.draft):
        return None
    if draft.path == request.model.path:
        return draft.model_copy(update={"path": weights})
    folders, step = _places(draft.name, draft.path, catalogue.get(draft.name), home)
    try:
        path = _matching(f"drafter {draft.name}", request.drafter or "missing", [*offered, *folders], step)
    except StartupError as error:
        if draft.required:
            raise
        log.warning("running without the MTP head", model=request.model.name, cause=f"This worker {error}")
        return None
    return draft.model_copy(update={"path": path})


def _places(name: str, servers: Path, known: ModelEntry | None, home: Path) -> tuple[list[Path | None], str]:
    """Where to look for what the server has at that path, and the next step if it is in none of them."""
    named = [weights.local() for weights in (known.weights if known else [weights_from(name, home)])]
    if not (repo := Repo.holding(servers)):
        return [*named, servers], _COPY
    step = f"Run `lungfish pull --force {repo}` on both machines."
    return [*named, repo.snapshot(servers.name), repo.local(), servers], step


def _matching(what: str, wanted: str, folders: list[Path | None], step: str) -> Path:
    others = []
    for folder in dict.fromkeys(filter(None, folders)):
        with suppress(OSError):
            if (found := fingerprint(folder)) == wanted:
                return folder
            others.append(f"{folder} is {found}")
    if others:
        raise StartupError(f"has different {what}: {', '.join(others)}, and the server's is {wanted}. {step}")
    raise StartupError(f"lacks the {what}. {step}")
