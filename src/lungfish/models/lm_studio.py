"""Where LM Studio keeps what it has downloaded. Nothing there is ever changed."""

import json
import os
from contextlib import suppress
from pathlib import Path


def folders() -> dict[str, Path]:
    """By `publisher/model`, which is the Hub id. They may hold GGUF files, or a download that is under way."""
    found: dict[str, Path] = {}
    for publisher in _entries(_models_folder()):
        found |= {f"{publisher.name}/{model.name}": model for model in _entries(publisher)}
    return found


def _models_folder() -> Path:
    home = _home()
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (chosen := Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])).is_absolute():
            return chosen
    return home / "models"


def _home() -> Path:
    user = Path(os.path.expanduser("~"))  # noqa: PTH111  (pathlib raises for a user without a home)
    with suppress(OSError, ValueError):
        if (pointed := Path((user / ".lmstudio-home-pointer").read_text("utf-8").strip())).is_absolute():
            return pointed
    return user / (".lmstudio" if _entries(user / ".lmstudio") else ".cache/lm-studio")


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError, ValueError):
        return sorted(folder.iterdir())
    return []
