"""What `lungfish` takes before a command."""

from typing import Annotated

import typer


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("lungfish", version("lungfish"))
        raise typer.Exit


def lungfish(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """A local LLM server on MLX that stays inside its memory and keeps streaming when a process dies.

    Example: lungfish run Qwen3.5-9B
    """
