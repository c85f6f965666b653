"""Tells the log, once for each name, that the default model answers in its place."""

from lungfish.models.catalogue import ModelEntry
from lungfish.models.weights import Folder, folder_problem

MOST_NAMES = 100
_LONGEST = 200


class UnknownNames:
    def __init__(self) -> None:
        self._seen: set[str] = set()

    def warn(self, name: str, entry: ModelEntry | None, default: str) -> None:
        """`entry` is the model of that name, if there is one that cannot be served."""
        name = name[:_LONGEST]
        if name.casefold() in self._seen or len(self._seen) > MOST_NAMES:
            return
        import structlog  # Slow to import.

        self._seen.add(name.casefold())
        log = structlog.get_logger()
        if len(self._seen) > MOST_NAMES:
            log.warning("further unknown model names are not logged", logged=MOST_NAMES)
        else:
            shown = name if name.isprintable() else ascii(name)
            log.warning(
                "the default model answers for an unknown name", name=shown, model=default, advice=_advice(entry)
            )


def _advice(entry: ModelEntry | None) -> str:
    if not entry:
        return "`lungfish models` lists the names. Pull another model, or make this name an alias in models.toml."
    if entry.downloaded():
        return "Its weights cannot be served. Run `lungfish doctor`."
    weights = entry.weights[0]
    return (
        isinstance(weights, Folder) and folder_problem(weights.path)
    ) or f"It is not downloaded. {entry.pull_advice}"
