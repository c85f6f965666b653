"""Imports mlx-lm without transformers, which takes half of a runner's imports and which text alone never uses.

This is a patch, but `patches.py` cannot hold it: that file needs mlx-lm first.
"""

import sys
from importlib import import_module
from types import ModuleType

_LEFT_OUT = ("transformers", "transformers.tokenization_utils_base")


class _Tokenizer:
    """Stands for each of transformers' classes. On import, mlx-lm only names, subclasses and registers them."""

    @staticmethod
    def register(*_: object, **__: object) -> None: ...


def import_mlx_lm() -> None:
    """mlx-lm can then load no tokenizer in this process. Whatever imports transformers later gets the real one."""
    if "transformers" in sys.modules:
        return
    stand_in = ModuleType("transformers")
    names = "AutoTokenizer", "PreTrainedTokenizer", "PreTrainedTokenizerBase", "PreTrainedTokenizerFast"
    vars(stand_in).update(dict.fromkeys(names, _Tokenizer))
    sys.modules.update(dict.fromkeys(_LEFT_OUT, stand_in))
    try:
        import_module("mlx_lm")
    finally:
        for name in _LEFT_OUT:
            del sys.modules[name]
