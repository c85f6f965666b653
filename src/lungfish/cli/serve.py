"""`lungfish serve`."""

import inspect
import json
import shlex
import tempfile
from pathlib import Path
from typing import Any

import typer

from lungfish.cli import running
from lungfish.cli.flags import Flags
from lungfish.cli.progress import Bar
from lungfish.errors import StartupError
from lungfish.settings import Settings


def serve(**values: Any) -> None:
    """Serve a model to the Anthropic and OpenAI APIs.

    A flag wins over its variable, which wins over models.toml. Sizes are written 600MiB, 20GB or 1.5GiB, and times
    30, 0.5s or 15m.

    Example: lungfish serve --model Qwen3.5-9B --memory-budget 12GiB
    """
    from lungfish.logs import send_output_to  # Imported here, like the supervisor, to keep --help quick.

    flags = Flags(**values)
    make_home(flags.home)
    if flags.log_file:
        send_output_to(flags.log_file)
    settings = prepare(flags)

    from lungfish.actors import supervisor

    with running.publishing(settings.home, flags.api_key_file) as publish:

        def on_ready(url: str) -> None:
            publish(url)
            print(_greeting(url, settings), flush=True)

        raise typer.Exit(supervisor.run(settings, on_ready))


# typer reads the flags from here.
serve.__signature__ = inspect.signature(Flags)  # type: ignore[attr-defined]


def prepare(flags: Flags) -> Settings:
    """Checks all that can be checked without loading the model, and downloads it if need be."""
    import structlog

    from lungfish.logs import configure_logging

    flags.key()
    configure_logging(flags, "supervisor")
    resolver = flags.resolver(structlog.get_logger().warning)
    with Bar() as bar:
        return flags.settings(resolver.resolve(flags.model, flags.model_overrides, bar.show))


def make_home(home: Path) -> None:
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)  # The prompt cache reveals prompts.
        tempfile.TemporaryFile(dir=home).close()
    except OSError as error:
        raise StartupError(
            f"Cannot write to the home folder {home}: {error.strerror}. Point LUNGFISH_HOME at a folder of yours."
        ) from None


def _greeting(url: str, settings: Settings) -> str:
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64})
    key = ' -H "x-api-key: $LUNGFISH_API_KEY"' if settings.api_key else ""
    step = "put the key in LUNGFISH_API_KEY and try" if settings.api_key else "try"
    route = shlex.quote(f"{url}/v1/chat/completions")  # To zsh, an IPv6 address is a pattern.
    return (
        f"Lungfish is ready at {url} with {settings.model.name}. Open it in a browser, or {step}:\n"
        f"  curl {route}{key} -H 'content-type: application/json' -d {shlex.quote(body)}"
    )
