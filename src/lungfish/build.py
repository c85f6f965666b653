"""Which code this is. The version number stays the same over many changes, so it cannot tell."""

import os
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import xxhash

PACKAGE = Path(__file__).parent

_SOURCES = (".py", ".c", ".h", ".cu", ".cuh")


def hash_sources(package: Path) -> str:
    """It is the same in a checkout and in a wheel, on any machine."""
    files = [
        Path(folder, name)
        for folder, _, names in os.walk(package, followlinks=True)  # In a checkout `actors` is a link.
        for name in names
        if name.endswith(_SOURCES) and not name.startswith(".")
    ]
    digest = xxhash.xxh3_64()
    for file in sorted(files):
        digest.update(f"{file.relative_to(package)}\0".encode() + file.read_bytes())
    return digest.hexdigest()


@cache
def build_id() -> str:
    """Of the sources as they were at the first call."""
    return hash_sources(PACKAGE)


def versions() -> str:
    """All that two processes must share to compute alike and to understand each other. Fixed at the first call."""
    return _describe(build_id(), *_first_releases())


def installed_versions() -> str:
    """What `versions` would give in a new process."""
    with suppress(OSError):
        return _describe(hash_sources(PACKAGE), *_releases())
    return "an install that is being changed"


def libraries_changed() -> bool:
    return _releases()[1:] != _first_releases()[1:]


def _describe(build: str, lungfish: str, mlx: str, mlx_lm: str) -> str:
    return f"lungfish {lungfish} (build {build}), mlx {mlx}, mlx-lm {mlx_lm}"


def _releases() -> tuple[str, str, str]:
    return _release("lungfish"), _release("mlx"), _release("mlx-lm")


_first_releases = cache(_releases)


def _release(name: str) -> str:
    with suppress(PackageNotFoundError):
        return version(name)
    return "missing"  # As it is for a moment during an upgrade.


def mlx_lm_folder() -> Path:
    """Found without importing it."""
    spec = find_spec("mlx_lm")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("mlx-lm is not installed")
    return Path(spec.origin).parent
