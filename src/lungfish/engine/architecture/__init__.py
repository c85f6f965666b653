"""Describes a model once, as a list of layers that any back end can compute with its own ops.

A reader turns mlx-lm's loaded model into that list. It shares the weights. Every module here that has
`FAMILIES` is one: its `read` takes the models that those modules of mlx-lm define.
"""

import pkgutil
from collections.abc import Callable
from importlib import import_module

from mlx import nn

from lungfish.engine import patches
from lungfish.engine.architecture.layers import Decoder
from lungfish.engine.errors import UnsupportedError

# Imported now, since an upgrade may change the files while a spare runner stands by.
_MODULES = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
READERS: dict[str, Callable[[nn.Module], Decoder]] = {
    family: module.read for module in _MODULES for family in getattr(module, "FAMILIES", ())
}


def describe(model: nn.Module) -> Decoder:
    """Raises UnsupportedError, with the reason."""
    family = patches.class_of(model).__module__.removeprefix("mlx_lm.models.")
    if family not in READERS:
        raise UnsupportedError(f"the {family} architecture has no reader")
    return READERS[family](model)
