"""What to tell someone who names a model of llama.cpp or Ollama."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_INSTEAD = (
    "Lungfish loads safetensors, not GGUF. "
    "Use the same model from `lungfish models`, or from mlx-community on the Hugging Face Hub."
)
_BLOB = re.compile(r"sha256[-:][0-9a-f]{64}")
_OLLAMA_NAME = re.compile(r"[\w.-]+(/[\w.-]+){0,2}:[\w.-]+")  # Such as llama3.2:3b, or hf.co/org/name:Q4_K_M.


def about_path(path: Path) -> str | None:
    """For a path that is no folder."""
    if _BLOB.fullmatch(path.name):
        return f"{path} is one of Ollama's blobs, which hold GGUF weights. {_INSTEAD}"
    if path.parent.parent.parent.name == "registry.ollama.ai":
        return f"{path} is Ollama's manifest of a GGUF model. {_INSTEAD}"
    if path.suffix.lower() == ".gguf" or _has_magic(path):
        return f"{path} is a GGUF file, the format of llama.cpp and Ollama. {_INSTEAD}"
    return None


def about_files(names: Collection[str], place: object) -> str | None:
    """For a folder or a repository without safetensors."""
    if any(name.lower().endswith(".gguf") for name in names):
        return f"{place} has only GGUF weights. {_INSTEAD}"
    if {"blobs", "manifests"} <= set(names) or any(map(_BLOB.fullmatch, names)):
        return f"{place} is Ollama's store, whose blobs hold GGUF weights. {_INSTEAD}"
    return None


def about_name(name: str) -> str | None:
    """For a name that is neither a model, a path nor a Hub id."""
    if _OLLAMA_NAME.fullmatch(name):
        return f"{name} is written as Ollama names its models, which are GGUF. {_INSTEAD}"
    if re.search(r"\.gguf(\?.*)?$", name, re.IGNORECASE):
        return f"{name} names a GGUF file. {_INSTEAD}"
    return None


def _has_magic(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():  # Opening a pipe would wait for ever.
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    return False
