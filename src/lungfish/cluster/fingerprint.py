"""Tells whether two machines hold the same weights, without reading hundreds of gigabytes."""

from pathlib import Path

import xxhash

_CONFIGS = {"config.json", "adapter_config.json"}
_READ_IN_FULL = 64 << 20
_SAMPLES = 1024  # Of a larger file. Another training run or conversion changes nearly every tensor.
_SAMPLE_SIZE = 4096


def fingerprint(folder: Path) -> str:
    digest = xxhash.xxh3_64()
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".py") or path.name in _CONFIGS:
            size = path.stat().st_size
            digest.update(f"{path.name} {size}".encode())
            with path.open("rb") as file:
                if size <= _READ_IN_FULL:
                    digest.update(file.read())
                    continue
                for sample in range(_SAMPLES):
                    file.seek(sample * (size - _SAMPLE_SIZE) // (_SAMPLES - 1))
                    digest.update(file.read(_SAMPLE_SIZE))
    return digest.hexdigest()
