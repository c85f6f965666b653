"""Which of a model's files are loaded, their size, and two hashes of them that do not read hundreds of gigabytes.

A `fingerprint` is the same for every copy, and tells whether a worker has the server's weights. A `stamp` notices
every change, but differs between large copies, and names what the prompt cache depends on.
"""

import functools
import json
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from lungfish.errors import StartupError, TooEarlyError
from lungfish.settings import ModelSpec

WEIGHT_FILES = "model*.safetensors"  # What mlx-lm loads.
_ADAPTER_WEIGHTS = "adapters.safetensors"
ADAPTER_FILES = ("adapter_config.json", _ADAPTER_WEIGHTS)

_SUFFIXES = {".safetensors", ".py"}
_CONFIGS = {"config.json", "adapter_config.json"}
_LOADED = (WEIGHT_FILES, _ADAPTER_WEIGHTS, "*.py", *_CONFIGS)
_READ_IN_FULL = 1 << 30  # A folder of this size takes a fraction of a second, having just been loaded.
_PIECE = 1 << 20
_SAMPLE_SIZE = 1 << 14
_ENCODER = re.compile("bert|mpnet|electra")

Found = TypeVar("Found")


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model with other modalities keeps its language model's settings one level down."""
    inner = config.get("text_config")
    return {**config, **(inner if isinstance(inner, dict) else {})}


def is_encoder(config: Mapping[str, Any]) -> bool:
    """Whether it is of the BERT family, whose tokens all see each other, so that it cannot write text."""
    return bool(_ENCODER.search(str(config.get("model_type"))))


def once_per_version(read: Callable[..., Found]) -> Callable[..., Found]:
    """Remembers what was read from a file until the file changes. Callers share the result, and leave it alone."""

    @functools.lru_cache(maxsize=1024)
    def read_version(file: Path, _version: tuple[int, ...], *more: Hashable) -> Found:
        return read(file, *more)

    def read_current(file: Path, *more: Hashable) -> Found:
        status = file.stat()
        return read_version(file, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns), *more)

    return read_current


def weights_size(folder: Path, adapter: Path | None = None) -> int:
    """Leaves out a second copy under another name, and the checkpoints that training puts beside an adapter."""
    files = [*folder.glob(WEIGHT_FILES), *(adapter.glob(_ADAPTER_WEIGHTS) if adapter else ())]
    return sum(file.stat().st_size for file in files if file.is_file())


def fingerprint(folder: Path) -> str:
    """Samples are enough, since another training run or conversion changes nearly every tensor."""
    # Another copy may lack what is never loaded, such as a training run's checkpoints.
    sizes = {path: size for path, size in _sizes(folder).items() if any(map(path.match, _LOADED))}
    digests = {
        path.name: _digest(path, size, samples=None if size <= 64 << 20 else 256) for path, size in sizes.items()
    }
    return xxhash.xxh3_64_hexdigest(json.dumps(digests).encode())


def stamp(spec: ModelSpec) -> str:
    folders = [dict(_stamps(folder)) for folder in (spec.path, spec.adapter) if folder]
    return xxhash.xxh3_128_hexdigest(json.dumps(folders).encode())


def last_writes(spec: ModelSpec) -> dict[Path, tuple[int, int]]:
    """Each file's size and time, with none read. Raises `StartupError` if a folder is gone."""
    try:
        found = {path: path.stat() for folder in (spec.path, spec.adapter) if folder for path in _sizes(folder)}
    except OSError as error:
        raise StartupError(
            f"Cannot read {error.filename}: {error.strerror}. Put the model's files back, or serve another model."
        ) from None
    return {path: (status.st_size, status.st_mtime_ns) for path, status in found.items()}


@contextmanager
def stamped(spec: ModelSpec) -> Iterator[ModelSpec]:
    """Surrounds the loading of a model, so that its stamp is that of the files which were read."""
    before = last_writes(spec)
    yield spec.model_copy(update={"stamp": spec.stamp or stamp(spec)})
    if last_writes(spec) != before:
        raise TooEarlyError(f"The files of {spec.name} changed while they were loaded. Try again once they are whole.")


def _stamps(folder: Path) -> Iterator[tuple[str, str]]:
    """Every write moves a file's change time, and no tool can set it back. Samples cover disks that lack one."""
    sizes = _sizes(folder)
    small = sum(sizes.values()) <= _READ_IN_FULL
    for path, size in sizes.items():
        if small or size <= _PIECE:
            yield path.name, _digest(path, size, samples=None)
        else:
            status = path.stat()
            yield path.name, f"{status.st_mtime_ns} {status.st_ctime_ns} {_digest(path, size, samples=16)}"


def _sizes(folder: Path) -> dict[Path, int]:
    files = sorted(path for path in folder.iterdir() if path.suffix in _SUFFIXES or path.name in _CONFIGS)
    # On exFAT and network shares, macOS keeps a file's attributes beside it in ._NAME.
    return {path: path.stat().st_size for path in files if path.is_file() and not path.name.startswith("._")}


def _digest(path: Path, size: int, samples: int | None) -> str:
    digest = xxhash.xxh3_128(str(size).encode())
    with path.open("rb") as file:
        if samples is None:
            while piece := file.read(_PIECE):
                digest.update(piece)
        else:
            for sample in range(samples):
                file.seek(sample * (size - _SAMPLE_SIZE) // (samples - 1))
                digest.update(file.read(_SAMPLE_SIZE))
    return digest.hexdigest()
