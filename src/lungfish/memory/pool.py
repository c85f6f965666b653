"""The memory that a runner shares with other programs: the machine's, its container's, or a GPU's."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from lungfish.macos import MacMemory

_COMPRESSIBLE = 0.5  # What macOS gains by compressing other programs' memory.


class Pool(NamedTuple):
    name: str
    total: int
    available: int


class _Version(NamedTuple):
    """Where cgroup v1 or v2 keeps its figures."""

    mount: str
    limits: tuple[str, ...]
    usage: str
    file_pages: tuple[str, ...]  # The kernel drops these before it kills, and loading weights makes many.


_V1 = _Version(
    "sys/fs/cgroup/memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _Version("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


def host_pools() -> list[Pool]:
    memory = psutil.virtual_memory()
    return [Pool("this machine's memory", memory.total, memory.available), *container_pools(Path("/"), memory.total)]


def mac_pool(memory: MacMemory, ours: int = 0) -> Pool:
    """psutil counts free and inactive pages, but macOS keeps about half of all pages inactive whatever they hold."""
    available = memory.free + memory.purgeable
    if memory.pressure != "critical":
        available += memory.file_backed
    if memory.pressure == "normal":
        # Our buffers are wired while the GPU uses them, and otherwise anonymous.
        others = memory.anonymous - memory.purgeable - max(0, ours - memory.wired)
        available += int(_COMPRESSIBLE * max(0, others))
    return Pool("this machine's memory", memory.total, available)


def gpu_pool(total: int, free: int) -> Pool:
    return Pool("the GPU's memory", total, free)


def container_pools(root: Path, machine_total: int) -> list[Pool]:
    """One pool for each cgroup, ours or above it, whose limit is below the machine's memory."""
    pools = []
    for version, folder in _groups(root):
        limits = [number for name in version.limits if (number := _number(folder / name)) is not None]
        if limits and (limit := min(limits)) < machine_total:
            pools.append(Pool("the container's memory limit", limit, limit - _held(version, folder)))
    return pools


def _groups(root: Path) -> Iterator[tuple[_Version, Path]]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            version = _V1 if controllers else _V2
            group = PurePosixPath(path.lstrip("/"))
            # A container often has its own group mounted as the root, which the last of the parents covers.
            for level in (group, *group.parents):
                yield version, root / version.mount / level


def _held(version: _Version, folder: Path) -> int:
    counts = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    return max(0, (_number(folder / version.usage) or 0) - sum(int(counts.get(key, 0)) for key in version.file_pages))


def _number(file: Path) -> int | None:
    text = _read(file).strip()
    return int(text) if text.isdecimal() else None


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
