"""A systemd unit, for one user or for the system."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from lungfish.errors import EXIT_CONFIGURATION, StartupError
from lungfish.service.definition import STOP_SECONDS, Service
from lungfish.service.manager import run_checked

UNIT = "lungfish.service"

_TEMPLATE = """\
[Unit]
Description=Lungfish LLM server
{order}
[Service]
Type=notify
{run}
# A first start may download the model and compile GPU kernels.
TimeoutStartSec=1h
WatchdogSec=60
# Only the supervisor gets SIGTERM. It drains the requests and stops its children.
KillMode=mixed
TimeoutStopSec={stop}
Restart=on-failure
RestartSec=5
# A mistake in the configuration.
RestartPreventExitStatus={mistake}
# The supervisor replaces a runner that the kernel kills.
OOMPolicy=continue
SyslogIdentifier=lungfish

# Devices and executable memory stay open: GPUs and MLX's compiled kernels need them.
NoNewPrivileges=yes
LockPersonality=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
UMask=0077
{sandbox}
[Install]
WantedBy={target}
"""
_NETWORK = "Wants=network-online.target\nAfter=network-online.target\n"
# These need a mount namespace, which a user's manager often may not make.
_SANDBOX = "PrivateTmp=yes\nProtectControlGroups=yes\nProtectKernelTunables=yes\nProtectSystem=full\n"


@dataclass(frozen=True)
class Systemd:
    account: str | None = None  # The user that a system unit runs as. None for a user unit.

    @property
    def path(self) -> Path:
        if self.account:
            return Path("/etc/systemd/system", UNIT)
        return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd", "user", UNIT)

    def render(self, service: Service) -> str:
        lines = [f"ExecStart={_command_line(service.command)}"]
        lines += [f"ExecReload={_command_line(service.restart_command)}"]
        lines += [f"Environment={_quote(f'{name}={value}')}" for name, value in service.environment.items()]
        lines += [f"WorkingDirectory=-{_bare(service.directory)}"] if service.directory else []
        lines += [f"User={_bare(self.account)}"] if self.account else []
        return _TEMPLATE.format(
            order=_NETWORK if self.account else "",
            run="\n".join(lines),
            stop=STOP_SECONDS,
            mistake=EXIT_CONFIGURATION,
            sandbox=_SANDBOX if self.account else "",
            target="multi-user.target" if self.account else "default.target",
        )

    def require(self) -> None:
        other = "Is systemd running?" if self.account else "Log in as this user, not through su, or use --system."
        run_checked(*self._systemctl, "show", "--property=Version", remedy=other)

    def access_problem(self, path: Path) -> str | None:
        hidden = self.account and any(
            path.resolve().is_relative_to(Path(own).resolve()) for own in ("/tmp", "/var/tmp")
        )
        return "a system unit has its own /tmp and /var/tmp" if hidden else None

    def install(self, service: Service) -> None:
        if self.account:
            run_checked(*self._sudo, "install", "-m", "644", "/dev/stdin", str(self.path), stdin=self.render(service))
        else:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(self.render(service), "utf-8")
        for step in (["daemon-reload"], ["enable", UNIT], ["restart", "--no-block", UNIT]):
            run_checked(*self._sudo, *self._systemctl, *step)

    def uninstall(self) -> None:
        run_checked(*self._sudo, *self._systemctl, "disable", "--now", UNIT)
        run_checked(*self._sudo, "rm", "-f", str(self.path))
        run_checked(*self._sudo, *self._systemctl, "daemon-reload")

    def state(self) -> tuple[bool, str]:
        shown = run_checked(*self._systemctl, "show", "--property=ActiveState,SubState,ExecMainStatus,NRestarts", UNIT)
        facts = dict(line.split("=", 1) for line in shown.splitlines() if "=" in line)
        words = f"{facts.get('ActiveState')} ({facts.get('SubState')}), {facts.get('NRestarts', 0)} restarts"
        if facts.get("ExecMainStatus") == str(EXIT_CONFIGURATION):
            words += ". It stopped on a mistake in its configuration, which the log names"
        return facts.get("ActiveState") == "active", words

    def advice(self, home: Path) -> str:
        if self.account:
            return "Log: journalctl -f -u lungfish"
        return (
            "Log: journalctl --user -f -u lungfish\nTo keep it running while you are logged out: loginctl enable-linger"
        )

    @property
    def _systemctl(self) -> tuple[str, ...]:
        return ("systemctl",) if self.account else ("systemctl", "--user")

    @property
    def _sudo(self) -> tuple[str, ...]:
        return ("sudo",) if self.account and os.geteuid() else ()


def _command_line(command: tuple[str, ...]) -> str:
    # systemd allows none of these in a program's own path.
    if re.search(r"""['"\\$*?\[\x00-\x1f]""", command[0]):
        command = ("/usr/bin/env", *command)
    return " ".join(_quote(word.replace("$", "$$")) for word in command)


def _quote(word: str) -> str:
    """One word, by the rules of systemd.syntax(7). A percent sign would begin a specifier."""
    if re.fullmatch(r"[\w./:=,+-]+", word, re.ASCII):
        return word
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return '"' + re.sub(r"[\x00-\x1f\x7f]", lambda match: f"\\x{ord(match[0]):02x}", escaped) + '"'


def _bare(value: object) -> str:
    """For the settings that take no quotes."""
    if re.search(r"[\x00-\x1f]|[\\ ]$", str(value)):
        raise StartupError(f"A unit file cannot hold {str(value)!r}. Give absolute paths, or work in another folder.")
    return str(value).replace("%", "%%")
