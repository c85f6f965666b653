"""What the service managers have in common."""

import shlex
import subprocess
from pathlib import Path
from typing import Protocol

from lungfish.errors import StartupError
from lungfish.service.definition import Service


class Manager(Protocol):
    @property
    def path(self) -> Path:
        """Where the service's file is installed."""

    def render(self, service: Service) -> str: ...

    def require(self) -> None:
        """Raises unless the manager answers."""

    def access_problem(self, path: Path) -> str | None:
        """Why the service may be unable to open a path that its user can."""

    def install(self, service: Service) -> None:
        """Also starts it, or starts it again."""

    def uninstall(self) -> None: ...

    def state(self) -> tuple[bool, str]:
        """Whether it runs, and the manager's words for that."""

    def advice(self, home: Path) -> str:
        """Where the log is, and what else is worth knowing."""


def run(*command: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise StartupError(
            f"Cannot run {command[0]}: {error.strerror}. Without a service manager, run `lungfish serve` yourself."
        ) from None


def run_checked(*command: str, stdin: str = "", remedy: str = "") -> str:
    result = run(*command, stdin=stdin)
    if result.returncode:
        cause = result.stderr.strip().rstrip(".") or f"exit status {result.returncode}"
        raise StartupError(f"`{shlex.join(command)}` failed: {cause}. {remedy}".strip())
    return result.stdout
