"""What a model is for, told from its files: to chat, to embed texts, or to rerank them."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from lungfish.model_files import is_encoder
from lungfish.models.servable import is_classifier
from lungfish.models.weights import Repo
from lungfish.settings import Task

MODULES_FILE = "modules.json"  # sentence-transformers' list of what follows the network.
# Their config.json is that of a chat model, and conversions often leave out the files that tell them apart.
_QWEN = re.compile(r"qwen3[-_]?(embedding|reranker)", re.IGNORECASE)


def task_of(folder: Path) -> Task:
    """Never raises. What is wrong with a file is said when the model is loaded."""
    modules = [module_name(it) for it in _read(folder / MODULES_FILE, list) if isinstance(it, dict)]
    return task_from(folder, config_of(folder), modules)


def task_from(folder: Path, config: dict[str, Any], modules: list[str]) -> Task:
    """Only the folder's name counts, so it need not exist yet."""
    if "Pooling" in modules:
        return "embedding"
    if "LogitScore" in modules or is_classifier(config):
        return "reranking"
    return qwen_task(folder, config) or ("embedding" if modules or is_encoder(config) else "chat")


def config_of(folder: Path) -> dict[str, Any]:
    """Never raises either."""
    config: dict[str, Any] = _read(folder / "config.json", dict)
    return config


def model_type_of(folder: Path) -> str:
    return str(config_of(folder).get("model_type"))


def qwen_task(folder: Path, config: dict[str, Any]) -> Task | None:
    """If its name says that it is Qwen3-Embedding or Qwen3-Reranker, whose recipes are known without their files."""
    if config.get("model_type") == "qwen3" and (named := _QWEN.search(str(Repo.holding(folder) or folder.name))):
        return "embedding" if named[1].lower() == "embedding" else "reranking"
    return None


def module_name(module: dict[str, Any]) -> str:
    """That of one of sentence-transformers' classes, wherever its version keeps it. Any other keeps its path."""
    path = str(module.get("type"))
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _read(file: Path, kind: type) -> Any:
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(content := json.loads(file.read_bytes()), kind):
            return content
    return kind()
