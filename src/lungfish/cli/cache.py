"""`lungfish cache`: the prompt cache on disk. It works on the files, so it needs no server."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from lungfish.cache import files
from lungfish.cli.flags import DEFAULT_HOME, Home
from lungfish.cli.table import table
from lungfish.errors import StartupError
from lungfish.models.catalogue import Catalogue
from lungfish.sizes import format_size

app = typer.Typer(help="Show or empty the prompt cache on disk.\n\nExample: lungfish cache list")

_LOCK_TIMEOUT = 10.0
_SHORT = 12  # Characters of a setup's name that are shown.


@dataclass(frozen=True)
class _Setup:
    folder: Path
    model: str
    sizes: dict[str, int]  # By key.
    used: float

    @staticmethod
    def read(folder: Path) -> "_Setup":
        sizes, used = {}, 0.0
        for key in files.keys_in(folder):
            with suppress(FileNotFoundError):
                status = files.path_of(folder, key).lstat()
                sizes[key], used = status.st_size, max(used, status.st_mtime)
        return _Setup(folder, files.label_of(folder) or "unknown", sizes, used)

    def is_named(self, names: set[str]) -> bool:
        return not names.isdisjoint((self.model.casefold(), self.folder.name, self.folder.name[:_SHORT]))

    def row(self) -> tuple[str, ...]:
        return (
            self.model,
            self.folder.name[:_SHORT],
            str(len(self.sizes)),
            format_size(sum(self.sizes.values())),
            datetime.fromtimestamp(self.used).strftime("%Y-%m-%d %H:%M"),
            "yes" if files.is_held(self.folder) else "no",
        )


@app.command("list")
def show(home: Home = DEFAULT_HOME) -> None:
    """List each setup (a model with its adapter and precision) that has entries, the latest first.

    Example: lungfish cache list
    """
    root = files.cache_root(home)
    setups = sorted((setup for setup in _setups(root) if setup.sizes), key=lambda setup: -setup.used)
    if not setups:
        print(f"The prompt cache in {root} is empty.")
        return
    print(table([("MODEL", "SETUP", "ENTRIES", "SIZE", "LAST USED", "IN USE"), *(setup.row() for setup in setups)]))
    print(f"{_total(setups)} in {root}")


@app.command()
def clear(
    name: Annotated[str | None, typer.Argument(help="A model, or a setup as `list` shows it. Default: all.")] = None,
    home: Home = DEFAULT_HOME,
) -> None:
    """Delete cached prompts from disk. A running server goes on, and keeps what it has in RAM.

    \b
    Examples: lungfish cache clear
              lungfish cache clear Qwen3.5-9B
    """
    root = files.cache_root(home)
    chosen: list[_Setup] = []
    names = None if name is None else _all_names(name, home)
    try:
        with suppress(FileNotFoundError), files.locked(root, _LOCK_TIMEOUT):
            chosen = [setup for setup in _setups(root) if names is None or setup.is_named(names)]
            for setup in chosen:
                for path in (setup.folder / files.DRAFT, *(files.path_of(setup.folder, key) for key in setup.sizes)):
                    path.unlink(missing_ok=True)
                files.remove_if_empty(setup.folder)
    except OSError as error:
        raise StartupError(
            f"Cannot clear {root}: {error.strerror}. It is safe to delete that folder yourself."
        ) from None
    if name is not None and not chosen:
        raise StartupError(f"The prompt cache has nothing for {name!r}. `lungfish cache list` shows what it has.")
    print(f"Deleted {_total(chosen)} from {root}")


def _all_names(name: str, home: Path) -> set[str]:
    """A setup is labelled with the name that its model was served under, which may be any of them."""
    names = {name}
    with suppress(StartupError):  # A mistake in models.toml is no reason to keep the cache.
        if model := (catalogue := Catalogue.read(home)).known(name):
            same = [model] if catalogue.get(name) else [model, *catalogue.holders(model.weights[0])]
            names.update(*(each.names for each in same))
    return {each.casefold() for each in names}


def _setups(root: Path) -> list[_Setup]:
    return [_Setup.read(folder) for folder in files.setup_folders(root)]


def _total(setups: list[_Setup]) -> str:
    sizes = [size for setup in setups for size in setup.sizes.values()]
    return f"{len(sizes)} {'entry' if len(sizes) == 1 else 'entries'}, {format_size(sum(sizes))}"
