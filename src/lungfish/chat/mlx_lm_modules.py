"""mlx-lm's tool parsers and Python chat templates, without the seconds and the memory that importing mlx-lm costs."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Literal

from lungfish.build import mlx_lm_folder


def mlx_lm_module(folder: Literal["tool_parsers", "chat_templates"], name: str | None = None) -> ModuleType:
    package = f"lungfish_{folder}"
    if package not in sys.modules:
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(mlx_lm_folder() / folder)]
        sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"{package}.{name}" if name else package)
