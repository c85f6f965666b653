"""What a service runs, whichever manager runs it."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lungfish.errors import StartupError

KEY_FILE = "api-key"  # In the home folder.
LOG_FILE = "logs/lungfish.log"  # There too.
STOP_SECONDS = 120  # Well past the standard --drain-timeout.

# These say where weights and GPUs are. HF_TOKEN is a secret and stays out: `install` downloads the model itself.
_INHERITED = (
    "CUDA_HOME",
    "CUDA_VISIBLE_DEVICES",
    "HF_ENDPOINT",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "LD_LIBRARY_PATH",
    "XDG_CACHE_HOME",
)
# Paths that the server makes, so they need not exist yet.
_OUTPUT_FLAGS = ("--home", "--log-file")
_OUTPUT_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "LUNGFISH_LOG_FILE", "XDG_CACHE_HOME")


@dataclass(frozen=True)
class Service:
    command: tuple[str, ...]
    home: Path
    environment: Mapping[str, str] = field(default_factory=dict)
    directory: Path | None = None  # Set only where something is named relative to it.
    key: str | None = field(default=None, repr=False)  # For the key file alone.

    @property
    def restart_command(self) -> tuple[str, ...]:
        return (*self.command[: self.command.index("serve")], "restart")


def define(arguments: Sequence[str], variables: Mapping[str, str]) -> Service:
    """The service that does what `lungfish serve ARGUMENTS` would do here and now."""
    environment = {
        name: value for name, value in sorted(variables.items()) if name.startswith("LUNGFISH_") or name in _INHERITED
    }
    key, arguments = _take("--api-key", arguments)
    key = key or environment.get("LUNGFISH_API_KEY") or None
    environment.pop("LUNGFISH_API_KEY", None)
    named_home = _take("--home", arguments)[0] or environment.get("LUNGFISH_HOME") or "~/.lungfish"
    home = Path(os.path.expanduser(named_home)).absolute()  # noqa: PTH111  (pathlib raises for an unknown ~user)
    environment["LUNGFISH_HOME"] = str(home)
    if key:
        environment["LUNGFISH_API_KEY_FILE"] = str(home / KEY_FILE)
    texts = [*arguments, *environment.values()]
    if re.search("[\ud800-\udfff]", "".join(texts)):  # Python decodes invalid bytes to surrogates.
        raise StartupError("An argument or variable is not UTF-8, so a service file cannot hold it. Rename the path.")
    relative = any(_is_relative_path(text.partition("=")[2] if text.startswith("--") else text) for text in texts)
    outputs = [*(_take(flag, arguments)[0] for flag in _OUTPUT_FLAGS), *map(environment.get, _OUTPUT_VARIABLES)]
    relative |= any(path and not path.startswith(("/", "~")) for path in outputs)
    # -P keeps the working directory's files from being imported.
    command = (sys.executable, "-P", "-m", "lungfish", "serve", *arguments)
    return Service(command, home, environment, Path.cwd() if relative else None, key)


def save_key(service: Service) -> None:
    path = service.home / KEY_FILE
    if service.key:
        path.unlink(missing_ok=True)
        path.touch(0o600, exist_ok=False)
        path.write_text(service.key + "\n")


def _take(flag: str, arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """A flag's last value, and the other arguments. With no value it stays among them, for the server to refuse."""
    value, others = None, []
    words = iter(arguments)
    for word in words:
        name, equals, given = word.partition("=")
        if name != flag:
            others.append(word)
        elif (given := given if equals else next(words, "")).strip():
            value = given
        else:
            others.append(f"{flag}=")
    return value, others


def _is_relative_path(text: str) -> bool:
    return not text.startswith("/") and (text.startswith(("./", "../")) or os.path.lexists(text))
