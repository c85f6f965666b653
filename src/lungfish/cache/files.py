"""Where the disk tier's files are, and the locks that let several servers share them.

Locks are taken on the folders themselves: they end with their process, and there is no lock file to lose.
"""

import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_SUFFIX = ".safetensors"
DRAFT = "draft.tmp"  # Only the holder of the lock writes, so one name is enough.
LABEL = "model.txt"

_NAME = re.compile(r"[0-9a-f]{32}")
_LOCK_POLL = 0.002


def cache_root(home: Path) -> Path:
    return home / "cache"


def setup_folders(root: Path) -> list[Path]:
    """Anything else in the root is someone else's, and is never touched."""
    try:
        with os.scandir(root) as items:
            return sorted(Path(it) for it in items if _NAME.fullmatch(it.name) and it.is_dir(follow_symlinks=False))
    except OSError:
        return []


def newest_setups(root: Path) -> tuple[str, ...]:
    """The last written first."""
    written = {}
    for folder in setup_folders(root):
        with suppress(OSError):
            written[folder.name] = folder.stat().st_mtime_ns
    return tuple(sorted(written, key=written.__getitem__, reverse=True))


def keys_in(folder: Path) -> set[str]:
    try:
        names = os.listdir(folder)  # noqa: PTH208 - a Path for each of many thousand files is slow.
    except OSError:
        return set()
    return {key for name in names if name.endswith(_SUFFIX) and _NAME.fullmatch(key := name.removesuffix(_SUFFIX))}


def path_of(folder: Path, key: str) -> Path:
    return folder / (key + _SUFFIX)


def open_to_read(path: Path) -> BinaryIO:
    """Follows no link, and does not hang on a pipe."""
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK))


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (mode := stat.S_IMODE(folder.stat().st_mode)) & 0o077:
        folder.chmod(mode & 0o700)


def publish(path: Path, *parts: bytes) -> None:
    """Readers see all of the file or none. It is not synced: after a power cut, the checksum finds a torn one."""
    draft = path.with_name(DRAFT)
    draft.unlink(missing_ok=True)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(parts)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise


def label_of(folder: Path) -> str | None:
    try:
        with open_to_read(folder / LABEL) as file:
            return file.read(4096).decode(errors="replace").strip() or None
    except OSError:
        return None


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        if {path.name for path in folder.iterdir()} <= {LABEL, DRAFT} and not is_held(folder):
            for name in (LABEL, DRAFT):
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()


@contextmanager
def locked(root: Path, timeout: float) -> Iterator[None]:
    """Whoever changes anything under the root holds this lock."""
    deadline = time.monotonic() + timeout
    while (descriptor := _lock(root, fcntl.LOCK_EX)) is None:
        if time.monotonic() >= deadline:
            raise TimeoutError(errno.ETIMEDOUT, "Another process has the folder locked")
        time.sleep(_LOCK_POLL)
    try:
        yield
    finally:
        os.close(descriptor)


def hold(folder: Path) -> int | None:
    """Marks a setup as in use until the descriptor is closed."""
    return _lock(folder, fcntl.LOCK_SH)


def is_held(folder: Path) -> bool:
    with suppress(OSError):
        if (descriptor := _lock(folder, fcntl.LOCK_EX)) is None:
            return True
        os.close(descriptor)
    return False


def _lock(folder: Path, mode: int) -> int | None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        pass  # Some network file systems have no such locks. One server alone needs none.
    return descriptor
