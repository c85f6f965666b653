"""`lungfish rm`."""

import contextlib
import os
import sys
from functools import partial
from typing import Annotated

import typer

from lungfish.cli import served
from lungfish.cli.flags import DEFAULT_HOME, ApiKey, Flags, Home
from lungfish.cli.running import NoServerError, ServerClient
from lungfish.errors import StartupError
from lungfish.models.catalogue import ModelEntry
from lungfish.models.removal import Removal
from lungfish.models.resolve import Resolver
from lungfish.sizes import format_size


def rm(
    model: Annotated[str, typer.Argument(help="A name, an alias or a Hub id.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    api_key: ApiKey = None,
    home: Home = DEFAULT_HOME,
) -> None:
    """Delete a model's downloaded weights, after asking. A folder of your own is never deleted.

    Example: lungfish rm Qwen3.5-9B
    """
    resolver = Flags.of_home(home).resolver()
    found = resolver.catalogue.known(model) if not os.path.exists(model) else None  # noqa: PTH110
    removal = Removal.plan(found or resolver.find(model), resolver.catalogue, home)
    server = ServerClient.find(home, None, api_key)
    in_use = partial(_loaded_from, removal, server, resolver)
    in_use()  # A refusal comes before the question.
    for line in _account(removal, resolver.catalogue.models):
        print(line, flush=True)
    if not yes and not _agrees():
        print("Nothing was deleted.")
        raise typer.Exit(1)
    for name in in_use():
        served.unload(server, name)
    removal.carry_out()
    print(f"Deleted {format_size(sum(removal.sizes.values()))}.")


def _account(removal: Removal, models: list[ModelEntry]) -> list[str]:
    lines = ["This deletes from the Hugging Face cache, which other programs may use too:"]
    lines += [f"  {repo} ({format_size(size)}), in {repo.storage}" for repo, size in removal.sizes.items()]
    lines += [f"Your own folder {folder} stays." for folder in removal.kept]
    if others := [it.name for it in models if it.name != removal.model.name and removal.affects(it)]:
        lines.append(f"These files are also used by {', '.join(others)}.")
    return lines


def _agrees() -> bool:
    print("Delete? [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.buffer.readline(100) if sys.stdin else b""):
        print(file=sys.stderr)
        raise StartupError("No answer came, so nothing was deleted. Pass --yes to delete without being asked.")
    return answer.strip().lower() in (b"y", b"yes")


def _loaded_from(removal: Removal, server: ServerClient, resolver: Resolver) -> list[str]:
    """The loaded models that need those weights. Raises if the default one does, since every stray name goes to it."""
    if not server.record(removal.home):
        return []
    try:
        loaded, default = served.loaded(server), served.listed(server)[0]["id"]
    except NoServerError:
        return []

    def needs(name: str) -> bool:
        drafter = loaded.get(name, {}).get("drafter")
        return any(_affected(removal, resolver, each) for each in (name, drafter) if each)

    if needs(default):
        raise StartupError(
            f"The running server's default model, {default}, needs those weights. Run `lungfish stop` first."
        )
    return list(filter(needs, loaded))


def _affected(removal: Removal, resolver: Resolver, name: str) -> bool:
    with contextlib.suppress(StartupError):
        return removal.affects(resolver.find(name))
    return False
