"""mlx-lm's tool parsers and Python chat templates, without the seconds and the memory that importing mlx-lm costs."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Literal


def mlx_lm_module(folder: Literal["tool_parsers", "chat_templates"], name: str | None = None) -> ModuleType:
    package = f"lungfish_{folder}"
    if package not in sys.modules:
        installed = importlib.util.find_spec("mlx_lm")
        if installed is None or installed.origin is None:
            raise ModuleNotFoundError("mlx-lm is not installed")
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(Path(installed.origin).parent / folder)]
        sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"{package}.{name}" if name else package)
