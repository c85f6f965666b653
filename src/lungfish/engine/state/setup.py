"""Names everything that cached state depends on, so that another setup is a miss."""

import json
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import xxhash

from lungfish.cache.format import FORMAT_VERSION
from lungfish.engine.state.layout import Layout

_SUFFIXES = {".safetensors", ".py"}
_CONFIGS = {"config.json", "adapter_config.json"}
_READ_IN_FULL = 1 << 30  # A folder of this size takes a fraction of a second, having just been loaded.
_PIECE = 1 << 20
_SAMPLES = 16
_SAMPLE_SIZE = 1 << 14


def setup_of(
    model: Path, adapter: Path | None, layout: Layout, compute_path: str, shard: tuple[int, int] = (0, 1)
) -> str:
    """`compute_path` names the back end and its dtype. `shard` is a rank and the number of ranks."""
    facts = {
        "format": FORMAT_VERSION,
        "weights": _folder(model),
        "adapter": _folder(adapter) if adapter else None,
        "layout": layout.describe(),
        "compute_path": compute_path,
        "shard": shard,
        "mlx": mx.__version__,  # type: ignore[attr-defined]
        "mlx-lm": version("mlx-lm"),
    }
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


def _folder(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.iterdir() if path.suffix in _SUFFIXES or path.name in _CONFIGS)
    sizes = {path: path.stat().st_size for path in files if path.is_file()}
    small = sum(sizes.values()) <= _READ_IN_FULL
    return {path.name: _content(path) if small or size <= _PIECE else _stamp(path) for path, size in sizes.items()}


def _content(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while piece := file.read(_PIECE):
            digest.update(piece)
    return digest.hexdigest()


def _stamp(path: Path) -> str:
    """Every write moves a file's change time, and no tool can set it back. Samples cover disks that lack one."""
    status = path.stat()
    digest = xxhash.xxh3_128(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
    with path.open("rb") as file:
        for sample in range(_SAMPLES):
            file.seek(sample * (status.st_size - _SAMPLE_SIZE) // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_SIZE))
    return digest.hexdigest()
