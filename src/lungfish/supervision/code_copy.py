"""A supervisor's private copy of the package, from which its children run.

So a child that dies after an upgrade is replaced by one of the same build, and live replies can finish.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import structlog

from lungfish import build
from lungfish.cache.files import hold, is_held
from lungfish.errors import TooEarlyError
from lungfish.supervision.handover import folder_of

log = structlog.get_logger()


@contextmanager
def running_from_copy(home: Path) -> Iterator[None]:
    """Meanwhile, every Python that this process starts imports the copy."""
    build.versions()
    folder, lock = folder_of(home, os.getpid()), None
    _remove_abandoned(folder.parent)
    try:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = hold(folder)
            _copy_package(folder / "lungfish")
        except OSError as error:  # A full disk is no reason not to serve.
            shutil.rmtree(folder / "lungfish", ignore_errors=True)
            cause = error.strerror or "it could not be written"
            log.warning("no copy of the code, so a crash after an upgrade may end live replies", cause=cause)
        else:
            sys.path.insert(0, str(folder))
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if lock is not None:
            os.close(lock)


def _copy_package(copy: Path) -> None:
    if os.statvfs(copy.parent).f_flag & getattr(os, "ST_NOEXEC", 0):
        raise OSError(0, "the home folder is mounted noexec, so the kernels would not load from it")
    shutil.rmtree(copy, ignore_errors=True)  # That of the build before a restart.
    shutil.copytree(build.PACKAGE, copy, ignore=shutil.ignore_patterns(".*", "*.pyc.*"))
    for each, _, _ in os.walk(copy):
        Path(each).chmod(0o700)  # The copy of a read-only install could not be removed.
    if build.hash_sources(copy) != build.build_id():
        raise TooEarlyError("Lungfish's files changed while it was starting. Start it again once they are installed.")


def _remove_abandoned(root: Path) -> None:
    """A restarting server holds no lock for a moment, and one in another container has no process id here."""
    with suppress(OSError):
        for folder in root.iterdir():
            if folder.name.isdecimal() and not psutil.pid_exists(int(folder.name)) and not is_held(folder):
                shutil.rmtree(folder, ignore_errors=True)
