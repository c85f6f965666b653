"""One way of logging for every process. Prompt and reply text never go into a log."""

import contextlib
import os
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import Protocol

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from lungfish.errors import StartupError

LOG_FILE_LIMIT = 10 * 2**20
_COPY_VARIABLE = "_LUNGFISH_LOG_COPY"


class LogSettings(Protocol):
    @property
    def log_level(self) -> str: ...
    @property
    def log_format(self) -> str: ...


def configure_logging(settings: LogSettings, role: str) -> None:
    def add_role(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
        return {"role": role, **event}

    def renderer(colors: bool) -> Processor:
        if settings.log_format == "json":
            return structlog.processors.JSONRenderer()
        # A plain traceback, since a rich one shows local variables and so prompts.
        return structlog.dev.ConsoleRenderer(colors=colors, exception_formatter=structlog.dev.plain_traceback)

    def copy(logger: WrappedLogger, method: str, event: EventDict) -> EventDict:
        add_to_copy(str(plain(logger, method, dict(event))))
        return event

    plain = renderer(colors=False)
    stamps: list[Processor] = [structlog.processors.add_log_level, structlog.processors.TimeStamper("iso")]
    structlog.configure(
        processors=[add_role, *stamps, structlog.processors.format_exc_info, copy, renderer(sys.stderr.isatty())],
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )


def open_log(path: Path) -> int:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError as error:
        raise StartupError(f"Cannot write to --log-file {path}: {error.strerror}.") from None


def send_output_to(path: Path) -> None:
    """Appends all output of this process and its children to `path`, native libraries' too, and keeps it bounded."""
    file = open_log(path)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
        os.dup2(file, stream.fileno())
    _keep_bounded(file, older_log(path))


def copy_log_to(path: Path) -> None:
    """Appends what this process and its children log to `path` as well, and keeps it bounded."""
    with contextlib.suppress(StartupError):  # A full disk is no reason not to serve.
        _keep_bounded(open_log(path), older_log(path))
        os.environ[_COPY_VARIABLE] = str(path)


def add_to_copy(line: str) -> None:
    if path := os.environ.get(_COPY_VARIABLE):
        with contextlib.suppress(OSError), open(path, "ab", opener=partial(os.open, mode=0o600)) as file:
            file.write(f"{line}\n".encode(errors="backslashreplace"))


def older_log(path: Path) -> Path:
    return path.with_name(path.name + ".1")


def _keep_bounded(file: int, older: Path) -> None:
    _rotate(file, older)

    def watch() -> None:
        while True:
            time.sleep(1)
            _rotate(file, older)

    threading.Thread(target=watch, name="log rotation", daemon=True).start()


def _rotate(file: int, older: Path) -> None:
    """Copies and truncates, since every process holds the file open. A line written in between may be lost."""
    if (size := os.fstat(file).st_size) <= LOG_FILE_LIMIT:
        return
    with contextlib.suppress(OSError):
        tail = os.pread(file, 2 * LOG_FILE_LIMIT, max(0, size - 2 * LOG_FILE_LIMIT))
        os.ftruncate(file, 0)
        older.touch(0o600)
        older.write_bytes(tail)
