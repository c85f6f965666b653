"""All that passes between two builds in a restart. These formats are fixed: a field may be added, and none changed.

- `lungfish restart` connects to `command_socket`, and reads one line: `SERVING`, or why there was no restart.
- The server runs its own command line with `CHECK_COMMAND` for `serve`, and a `Current` in `CURRENT_VARIABLE`.
  That exits with 0, or gives the reason as the last line of its errors.
- The server executes its own command line, with a `Handover` in `HANDOVER_VARIABLE`.
"""

import json
import os
import signal
import socket
from contextlib import chdir, nullcontext
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Self

SERVING = "serving"
CHECK_COMMAND = "serve-check"
CURRENT_VARIABLE = "_LUNGFISH_CURRENT"
HANDOVER_VARIABLE = "_LUNGFISH_HANDOVER"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SIGNALS = (*STOP_SIGNALS, signal.SIGHUP)  # Blocked across the exec, until the new build can handle them.

_SOCKET_NAME = "restart.sock"
_LONGEST_ADDRESS = 103  # In bytes, on macOS. Linux allows 107.


@dataclass(frozen=True)
class _Record:
    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def take(cls, variable: str) -> Self | None:
        """Removes it from the environment. Fields that only another build knows are left out."""
        if (text := os.environ.pop(variable, None)) is None:
            return None
        known = {field.name for field in fields(cls)}
        return cls(**{name: value for name, value in json.loads(text).items() if name in known})


@dataclass(frozen=True)
class Current(_Record):
    """What the running server was started with."""

    host: str
    port: int
    model: str  # The folder of its weights.
    memory_budget: int | None
    replicas: int
    shards: int
    weights: int = 0  # Their size.


@dataclass(frozen=True)
class Handover(_Record):
    """The numbers are open descriptors."""

    listener: int
    connections: list[int]  # Kept alive by clients, and between two requests.
    command_listener: int | None
    commands: list[int]  # Each waits for its line.
    terminal: bool  # The server has one.
    nohup: bool

    @property
    def descriptors(self) -> list[int]:
        listed = [self.listener, *self.connections, self.command_listener, *self.commands]
        return [each for each in listed if each is not None]


def adopt(descriptor: int) -> socket.socket:
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)


def folder_of(home: Path, pid: int) -> Path:
    """What a server or a worker keeps while it runs."""
    return home / "running" / str(pid)


def command_socket(home: Path, pid: int, *, listen: bool = False) -> socket.socket:
    """Connects to that server's, or listens as that server."""
    end, path = socket.socket(socket.AF_UNIX), folder_of(home, pid) / _SOCKET_NAME
    fits = len(bytes(path)) <= _LONGEST_ADDRESS
    address = str(path) if fits else _SOCKET_NAME
    try:
        # Only if need be, since there may be no way back: `sudo -u` often starts in a folder that is not the user's.
        with nullcontext() if fits else chdir(path.parent):
            if listen:
                path.unlink(missing_ok=True)
                end.bind(address)
                end.listen()
            else:
                end.connect(address)
    except OSError:
        end.close()
        raise
    return end
