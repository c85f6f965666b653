"""`lungfish restart`."""

import contextlib
import socket
from pathlib import Path

from lungfish.cli.flags import DEFAULT_HOME, ApiKey, Home
from lungfish.cli.running import ServerClient, Url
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
    if record := server.record(home):
        with contextlib.suppress(OSError):
            return command_socket(home, record["pid"])
    server.get("/status")  # Raises if there is no server at all.
    if record:
        raise StartupError(
            f"The server at {server.url} cannot be restarted in place: it is of an older version, or its log says "
            "why. Stop it and start it again."
        )
    raise server.elsewhere(home)
