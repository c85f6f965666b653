"""The reply syntaxes: how each family of models writes its tool calls. `infill.py` has their marks for code.

To add one, put a subclass of `Syntax` with a `pattern` in a new module of this package. Nothing else names it. Most
only list their marks: `kimi_k2.py` has JSON arguments, and `minimax_m2.py` tagged ones. The front imports these
modules, so they must not import jinja2, transformers, llguidance or MLX.
"""

import importlib
import pkgutil

from lungfish.chat.syntax import Syntax


def find_syntaxes() -> dict[str, type[Syntax]]:
    """By name, in the order in which they are tried."""
    modules = [importlib.import_module(f"{__name__}.{it.name}") for it in pkgutil.iter_modules(__path__)]
    classes = [it for module in modules for it in vars(module).values() if isinstance(it, type)]
    syntaxes = [it for it in classes if issubclass(it, Syntax) and hasattr(it, "pattern")]
    return {it.name(): it for it in sorted(syntaxes, key=lambda it: (it.rank, it.name()))}


SYNTAXES = find_syntaxes()
