"""`lungfish serve`."""

import inspect
import json
import os
import shlex
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from lungfish.cli import running
from lungfish.cli.flags import Flags
from lungfish.cli.progress import Bar
from lungfish.errors import StartupError
from lungfish.models.weights import DrafterUnreachableError, HubUnreachableError
from lungfish.service.definition import LOG_FILE
from lungfish.settings import Settings, Task
from lungfish.supervision.handover import HANDOVER_VARIABLE, Handover
from lungfish.supervision.terminal import Terminal

_EXAMPLES: dict[Task, tuple[str, dict[str, Any]]] = {
    "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}),
    "embedding": ("/v1/embeddings", {"input": "Hello"}),
    "reranking": ("/v1/rerank", {"query": "Which fish has lungs?", "documents": ["A trout", "A lungfish"]}),
}


def serve(**values: Any) -> None:
    """Serve a model to the Anthropic and OpenAI APIs.

    A flag wins over its variable, which wins over models.toml. Sizes are written 600MiB, 20GB or 1.5GiB, and times
    30, 0.5s or 15m.

    Example: lungfish serve --model Qwen3.5-9B --memory-budget 12GiB
    """
    inherited = Handover.take(HANDOVER_VARIABLE)
    environment, terminal = dict(os.environ), Terminal(inherited)
    signal.signal(signal.SIGHUP, lambda *_: terminal.hang_up())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])

    from lungfish.build import versions  # Imported here, like the rest, to keep --help quick.

    versions()  # Before the imports, so that an upgrade in the middle of them is noticed.

    from lungfish.actors import supervisor
    from lungfish.logs import configure_logging, copy_log_to, send_output_to
    from lungfish.supervision.code_copy import running_from_copy

    flags = Flags(**values)
    make_home(flags.home)
    if flags.log_file:
        send_output_to(flags.log_file)
    else:
        copy_log_to(flags.home / LOG_FILE)
    configure_logging(flags, "supervisor")
    publishing = running.publishing(flags.home, flags.api_key_file, flags.log_file)
    with _mistakes_logged(), running_from_copy(flags.home), publishing as publish:
        settings = prepare(flags, download=not inherited)

        def on_ready(url: str, restarted: bool) -> None:
            publish(url)
            if not restarted:
                print(_greeting(url, settings), flush=True)

        raise typer.Exit(supervisor.run(settings, environment, inherited, terminal, on_ready))


# typer reads the flags from here.
serve.__signature__ = inspect.signature(Flags)  # type: ignore[attr-defined]


@contextmanager
def _mistakes_logged() -> Iterator[None]:
    """So that `lungfish logs` tells why a service did not start."""
    from lungfish.logs import add_to_copy

    try:
        yield
    except StartupError as error:
        add_to_copy(f"lungfish: {error}")
        raise


def prepare(flags: Flags, download: bool = True) -> Settings:
    """Checks all that can be checked without loading the model, and downloads it if need be."""
    import structlog

    from lungfish.logs import configure_logging

    if not download:
        os.environ["HF_HUB_OFFLINE"] = "1"
    flags.check_access()
    configure_logging(flags, "supervisor")
    resolver = flags.resolver(structlog.get_logger().warning)
    try:
        with Bar() as bar:
            spec = resolver.resolve(flags.model, flags.model_overrides, bar.show)
    except HubUnreachableError as error:
        if download:
            raise
        raise not_downloaded(flags, error, "a restart") from None
    if spec.task != "chat":
        from lungfish.models.recipe import read_recipe

        read_recipe(spec)
    return flags.settings(spec)


def not_downloaded(flags: Flags, error: HubUnreachableError, who: str) -> StartupError:
    name = error.drafter if isinstance(error, DrafterUnreachableError) else flags.model
    pull = f"lungfish pull {name or ''}".strip()
    return StartupError(
        f"{name or 'The default model'} is not downloaded, and {who} downloads nothing. Run `{pull}` first."
    )


def make_home(home: Path) -> None:
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)  # The prompt cache reveals prompts.
        tempfile.TemporaryFile(dir=home).close()
    except OSError as error:
        raise StartupError(
            f"Cannot write to the home folder {home}: {error.strerror}. Point LUNGFISH_HOME at a folder of yours."
        ) from None


def _greeting(url: str, settings: Settings) -> str:
    path, example = _EXAMPLES[settings.model.task]
    body = json.dumps(example)
    key = ' -H "x-api-key: $LUNGFISH_API_KEY"' if settings.api_key else ""
    step = "put the key in LUNGFISH_API_KEY and try" if settings.api_key else "try"
    route = shlex.quote(f"{url}{path}")  # To zsh, an IPv6 address is a pattern.
    return (
        f"Lungfish is ready at {url} with {settings.model.name}. Open it in a browser, or {step}:\n"
        f"  curl {route}{key} -H 'content-type: application/json' -d {shlex.quote(body)}"
    )
