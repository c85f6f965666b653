"""Finds a worker's own copy of the weights that a server asks for. It never downloads."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lungfish.errors import StartupError
from lungfish.messages.worker import Spawn
from lungfish.model_files import fingerprint
from lungfish.models.catalogue import Catalogue
from lungfish.models.weights import Repo, weights_from
from lungfish.settings import ModelSpec

_COPY = "Copy the server's folder there, and name it with `lungfish worker --model DIR`."


def own_copy(request: Spawn, home: Path, offered: Iterable[Path], trust_remote_code: bool) -> ModelSpec:
    """Looks in the folders that the worker was given, under the model's name and Hub id, and at the server's path."""
    spec = request.model
    known = Catalogue.read(home).get(spec.name)
    named = [weights.local() for weights in (known.weights if known else [weights_from(spec.name, home)])]
    step = _COPY
    if repo := Repo.holding(spec.path):
        named += [repo.storage / "snapshots" / spec.path.name, repo.local()]
        step = f"Run `lungfish pull --force {repo}` on both machines."
    path = _matching(f"weights of {spec.name}", request.weights, [*offered, *named, spec.path], step)
    adapter = None
    if request.adapter:
        configured = known.adapter(home) if known else None
        adapter = _matching(f"adapter of {spec.name}", request.adapter, [*offered, configured, spec.adapter], _COPY)
    trusted = spec.trust_remote_code and trust_remote_code
    return spec.model_copy(update={"path": path, "adapter": adapter, "trust_remote_code": trusted})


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
