"""A launchd agent, which runs while its user is logged in."""

import os
import plistlib
import re
import time
from pathlib import Path

from lungfish.errors import StartupError
from lungfish.service.definition import LOG_FILE, STOP_SECONDS, Service
from lungfish.service.manager import run, run_checked

LABEL = "local.lungfish"
_PRIVATE = ("Desktop", "Documents", "Downloads", "Library/CloudStorage", "Library/Mobile Documents")


class Launchd:
    @property
    def path(self) -> Path:
        return Path.home() / "Library" / "LaunchAgents" / f"{LABEL}.plist"

    def render(self, service: Service) -> str:
        log = str(service.home / LOG_FILE)
        agent = {
            "Label": LABEL,
            "ProgramArguments": list(service.command),
            # launchd can tell only 0 from the rest, so under LUNGFISH_SERVICE a mistake in the configuration exits 0.
            # It never trims a log either, which the server does for its LUNGFISH_LOG_FILE.
            "EnvironmentVariables": {"LUNGFISH_LOG_FILE": log, **service.environment, "LUNGFISH_SERVICE": "launchd"},
            "StandardErrorPath": log,
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ThrottleInterval": 5,
            "ExitTimeOut": STOP_SECONDS,
            "ProcessType": "Interactive",  # Otherwise its CPU and disk use are throttled.
            "Umask": 0o077,
            "SoftResourceLimits": {"NumberOfFiles": 8192},  # The standard 256 is fewer than the queue holds.
        } | ({"WorkingDirectory": str(service.directory)} if service.directory else {})
        try:
            return plistlib.dumps(agent, sort_keys=False).decode()
        except ValueError:
            raise StartupError("An argument holds a control character, which a plist cannot. Leave it out.") from None

    def require(self) -> None:
        run_checked("launchctl", "print", _domain(), remedy="An agent needs its user to be logged in at the screen.")

    def access_problem(self, path: Path) -> str | None:
        for folder in (*(Path.home() / name for name in _PRIVATE), Path("/Volumes")):
            if path.resolve().is_relative_to(folder.resolve()):
                return f"macOS keeps agents out of {folder} unless Privacy & Security lets their program in"
        return None

    def install(self, service: Service) -> None:
        text = self.render(service)
        (service.home / LOG_FILE).parent.mkdir(exist_ok=True)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._unload()
        self.path.write_text(text, "utf-8")
        run_checked("launchctl", "enable", _target())
        run_checked("launchctl", "bootstrap", _domain(), str(self.path))

    def uninstall(self) -> None:
        self._unload()
        self.path.unlink()

    def state(self) -> tuple[bool, str]:
        state = re.search(r"^\s*state = (.+)$", run("launchctl", "print", _target()).stdout, re.MULTILINE)
        return (state[1] == "running", state[1]) if state else (False, "not loaded")

    def advice(self, home: Path) -> str:
        return f"Log: {home / LOG_FILE}"

    def _unload(self) -> None:
        """`bootout` returns before the server has drained, and `bootstrap` fails until it has."""
        run("launchctl", "bootout", _target())
        deadline = time.monotonic() + STOP_SECONDS + 5
        while run("launchctl", "print", _target()).returncode == 0 and time.monotonic() < deadline:
            time.sleep(0.2)


def _domain() -> str:
    return f"gui/{os.getuid()}"


def _target() -> str:
    return f"{_domain()}/{LABEL}"
