"""Any other syntax that one of mlx-lm's parsers reads, which is the variant. Its calls arrive whole.

No grammar is known for these, so under a grammar the model writes JSON between its own markers.
"""

import pkgutil
from contextlib import suppress
from typing import Self

from lungfish.chat.formats.hermes import Hermes
from lungfish.chat.mlx_lm_modules import mlx_lm_module
from lungfish.chat.parser import Parser, Waiting
from lungfish.chat.style import PROBE_TOOLS


class MlxLmParser(Hermes):
    rank = 99  # A syntax that streams is better.

    def __init__(self, variant: str) -> None:
        super().__init__(variant)
        module = mlx_lm_module("tool_parsers", variant)
        self.open, self.close, self._parse = module.tool_call_start, module.tool_call_end, module.parse_tool_call

    @classmethod
    def recognise(cls, sample: str) -> Self | None:
        """The first parser that reads the call back."""
        before, value, after = sample.partition("Q1")[2].partition("V0")
        for module in pkgutil.iter_modules(mlx_lm_module("tool_parsers").__path__) if value else ():
            with suppress(Exception):  # Each fails in its own way on the others' syntax.
                syntax = cls(module.name)
                body = before.rsplit(syntax.open, 1)[1] + value + after
                parsed = syntax._parse(body.partition(syntax.close or "</s>")[0], PROBE_TOOLS)
                call = parsed[0] if isinstance(parsed, list) else parsed
                if (call["name"], call["arguments"]) == ("probe", {"key": "V0"}):
                    return syntax
        return None

    def read_call(self, parser: Parser) -> Waiting[None]:
        if parser.format.constrained:
            return super().read_call(parser)
        tools = [
            {"type": "function", "function": {"name": name, "parameters": signature.parameters}}
            for name, signature in parser.format.tools.items()
        ]
        return parser.whole_calls(self.close, lambda text: self._parse(text, tools))
