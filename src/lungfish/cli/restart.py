"""`lungfish restart`."""

import contextlib
import socket
from pathlib import Path
from urllib.parse import urlsplit

from lungfish.cli.flags import DEFAULT_HOME, ApiKey, Home
from lungfish.cli.running import ServerClient, Url, published
from lungfish.errors import StartupError
from lungfish.supervision.handover import SERVING, command_socket


def restart(url: Url = None, api_key: ApiKey = None, home: Home = DEFAULT_HOME) -> None:
    """Have the running server take up the installed code and its settings.

    Live replies finish, and requests that arrive meanwhile wait. If the new code or settings fail a check, the server
    goes on as it was. SIGHUP does the same.

    Example: lungfish restart
    """
    server = ServerClient.find(home, url, api_key)
    with _connect(server, home) as connection, connection.makefile(errors="replace") as lines:
        print(f"Restarting {server.url}, after a check and once its live replies have finished.", flush=True)
        answer = ""
        with contextlib.suppress(OSError):
            answer = lines.readline().strip()
    if answer != SERVING:
        raise StartupError(answer or "The server ended before it served again. See its log.")
    print("It is serving again.")


def _connect(server: ServerClient, home: Path) -> socket.socket:
    """No signal is sent: a recorded process id may be another program's, and SIGHUP would end an older server."""
    record = published(home)
    ours = bool(record) and _address(record["url"]) == _address(server.url)
    if ours:
        with contextlib.suppress(OSError):
            return command_socket(home, record["pid"])
    server.get("/status")  # Raises if there is no server at all.
    if ours:
        raise StartupError(
            f"The server at {server.url} cannot be restarted in place: it is of an older version, or its log says "
            "why. Stop it and start it again."
        )
    raise StartupError(
        f"The server at {server.url} is not running from {home}, or is still starting. "
        "Run this on its machine or in its container, with its --home."
    )


def _address(url: str) -> tuple[str | None, int | None]:
    parts = urlsplit(url)
    return "127.0.0.1" if parts.hostname == "localhost" else parts.hostname, parts.port
