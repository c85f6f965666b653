"""A supervisor's private copy of the package, from which its children run.

So a child that dies after an upgrade is replaced by one of the same build, and live replies can finish.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
    folder = folder_of(home, os.getpid())
    _remove_abandoned(folder)
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(_holding(folder))
            # Servers in two containers may share a home and a process id, and must not share a copy.
            site = Path(tempfile.mkdtemp(dir=folder))
            with ExitStack() as unless_copied:
                unless_copied.enter_context(_holding(site))
                _copy_package(site / "lungfish")
                stack.push(unless_copied.pop_all())
        except OSError as error:  # A full disk is no reason not to serve.
            cause = error.strerror or "it could not be written"
            log.warning("no copy of the code, so a crash after an upgrade may end live replies", cause=cause)
        else:
            sys.path.insert(0, str(site))
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        yield


def _copy_package(copy: Path) -> None:
    if os.statvfs(copy.parent).f_flag & getattr(os, "ST_NOEXEC", 0):
        raise OSError(0, "the home folder is mounted noexec, so the kernels would not load from it")
    try:
        shutil.copytree(build.PACKAGE, copy, ignore=shutil.ignore_patterns(".*", "*.pyc.*"))
    finally:
        for each, _, _ in os.walk(copy):
            Path(each).chmod(0o700)  # The copy of a read-only install could not be removed.
    if build.hash_sources(copy) != build.build_id():
        raise TooEarlyError("Lungfish's files changed while it was starting. Start it again once they are installed.")


@contextmanager
def _holding(folder: Path) -> Iterator[None]:
    lock = hold(folder)
    try:
        yield
    finally:
        if lock is not None:
            os.close(lock)
        _remove_unless_held(folder)


def _remove_abandoned(own: Path) -> None:
    """A restarting server holds no lock for a moment, and one in another container has no process id here."""
    with suppress(OSError):
        for folder in own.parent.iterdir():
            if folder.name.isdecimal() and not psutil.pid_exists(int(folder.name)):
                _remove_unless_held(folder)
        for site in filter(Path.is_dir, own.iterdir()):  # Such as that of the build before a restart.
            _remove_unless_held(site)


def _remove_unless_held(folder: Path) -> None:
    if not is_held(folder):
        shutil.rmtree(folder, ignore_errors=True)
