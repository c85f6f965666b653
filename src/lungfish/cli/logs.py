"""`lungfish logs`."""

import contextlib
import os
import sys
import time
from collections import deque
from pathlib import Path
from typing import Annotated, BinaryIO, NoReturn

import typer

from lungfish.cli.flags import DEFAULT_HOME, Flags, Home
from lungfish.cli.running import published
from lungfish.errors import StartupError, unreadable
from lungfish.service.definition import LOG_FILE


def logs(
    lines: Annotated[int, typer.Option("--lines", "-n", metavar="N", min=0, max=10**9, help="How many.")] = 100,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing new lines, until Ctrl-C.")] = False,
    home: Home = DEFAULT_HOME,
) -> None:
    """Print the last lines of the server's log, also after it has stopped.

    Example: lungfish logs -f
    """
    from lungfish.logs import older_log  # Slow to import.

    path = _log_file(home)
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise StartupError(f"There is no log at {path}. Start a server with `lungfish run` or `serve`.") from None
    except OSError as error:
        raise unreadable(path, error) from None
    with file:
        last: deque[bytes] = deque(maxlen=lines)
        with contextlib.suppress(OSError), older_log(path).open("rb") as older:
            last.extend(older)
        last.extend(file)
        _show(b"".join(last))
        if follow:
            _follow(file)


def _log_file(home: Path) -> Path:
    """The running server's, or else the one that the next would write."""
    if record := published(home):
        return Path(record.get("log_file") or home / LOG_FILE)
    with contextlib.suppress(StartupError):  # The log is wanted most when models.toml has a mistake.
        return Flags.of_home(home).log_file or home / LOG_FILE
    return home / LOG_FILE


def _follow(file: BinaryIO) -> NoReturn:
    while True:
        if os.fstat(file.fileno()).st_size < file.tell():  # It was rotated.
            file.seek(0)
        _show(file.read())
        time.sleep(0.2)


def _show(content: bytes) -> None:
    sys.stdout.buffer.write(content)
    sys.stdout.buffer.flush()
