"""`lungfish stop`."""

import contextlib
import time
from typing import Annotated
from urllib.parse import urlsplit

import psutil
import typer

from lungfish.cli import served
from lungfish.cli.flags import DEFAULT_HOME, ApiKey, Home
from lungfish.cli.running import NoServerError, ServerClient, Url
from lungfish.errors import StartupError
from lungfish.message import Json
from lungfish.service.definition import STOP_SECONDS


def stop(
    model: Annotated[str | None, typer.Argument(help="Unload only this model. Its next request loads it.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    home: Home = DEFAULT_HOME,
) -> None:
    """Stop the server, or unload one model. Live replies get time to finish, and the prompt cache is saved.

    \b
    Examples: lungfish stop
              lungfish stop Qwen3.5-9B
    """
    server = ServerClient.find(home, url, api_key)
    try:
        if model is not None:
            _unload(server, model)
        elif process := _supervisor(server.record(home)):
            _terminate(process)
            print(f"Stopped the server at {server.url}.")
        else:
            served.listed(server)
            raise server.elsewhere(home)
    except NoServerError:
        print(f"No server is running at {url}." if url else "No server is running.")


def _unload(server: ServerClient, name: str) -> None:
    loaded = served.loaded(server)
    if not (name and (entry := served.find(server, name))):
        raise StartupError(f"The server has no model named {name!r}. Loaded now: {', '.join(loaded) or 'none'}.")
    served.unload(server, entry["id"])
    print(f"Unloaded {entry['id']}." if entry["id"] in loaded else f"{entry['id']} is not loaded.")


def _supervisor(record: Json) -> psutil.Process | None:
    """A recorded process id may be another program's by now, so it must also hold the recorded port."""
    with contextlib.suppress(psutil.Error):
        if record:
            process, port = psutil.Process(record["pid"]), urlsplit(record["url"]).port
            if any(it.status == psutil.CONN_LISTEN and it.laddr.port == port for it in process.net_connections("tcp")):
                return process
    return None


def _terminate(process: psutil.Process) -> None:
    deadline = time.monotonic() + STOP_SECONDS
    with contextlib.suppress(psutil.NoSuchProcess):
        process.terminate()
        # An agent that `launch` started is the server's parent, and does not reap it.
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                raise StartupError(
                    f"The server has not stopped in {STOP_SECONDS} s. See `lungfish logs`, "
                    f"or end it with `kill -9 {process.pid}`."
                )
            time.sleep(0.05)
