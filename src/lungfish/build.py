"""Which code this is. The version number stays the same over many changes, so it cannot tell."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

import xxhash

_SOURCES = ("*.py", "*.c", "*.h", "*.cu", "*.cuh")


@cache
def build_id() -> str:
    """A hash of the sources. It is the same in a checkout and in a wheel, on any machine."""
    package = Path(__file__).parent
    # In a checkout `actors` is a link, which a recursive search does not follow.
    files = {
        *(file for pattern in _SOURCES for file in package.rglob(pattern)),
        *(package / "actors").glob("*.py"),
    }
    digest = xxhash.xxh3_64()
    for file in sorted(file for file in files if not file.name.startswith(".")):
        digest.update(f"{file.relative_to(package)}\0".encode() + file.read_bytes())
    return digest.hexdigest()


def versions() -> str:
    """All that two processes must share to compute alike and to understand each other."""
    return f"lungfish {version('lungfish')} (build {build_id()}), mlx {version('mlx')}, mlx-lm {version('mlx-lm')}"
