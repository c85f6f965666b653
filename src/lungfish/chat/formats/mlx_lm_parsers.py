"""Any other syntax that one of mlx-lm's parsers reads. Its calls arrive whole, and are checked against their text.

No grammar is known for these, so under a grammar the model writes JSON between its own marks.
"""

import pkgutil
from contextlib import suppress
from typing import Any, Self

from lungfish.chat.formats.hermes import Hermes
from lungfish.chat.mlx_lm_modules import mlx_lm_module
from lungfish.chat.parsing.cross_check import CrossCheck
from lungfish.chat.parsing.json_values import JsonReader
from lungfish.chat.parsing.marks import Ending
from lungfish.chat.parsing.parser import MalformedError, Parser
from lungfish.chat.parsing.prose import Outline
from lungfish.chat.parsing.scanner import Scanner, Waiting, result
from lungfish.chat.schema import Schema
from lungfish.chat.style import PROBE_TOOLS
from lungfish.chat.syntax import Sample
from lungfish.message import Json
from lungfish.messages.reply_format import ReplyFormat

_MOST_BRACKETS = 2000  # In one call. These parsers search from each, so their time grows with the square of this.


class MlxLmParser(Hermes):
    """The variant is the parser's name, a space, and the sample's call between its marks."""

    rank = 99  # A syntax that streams is better.

    def __init__(self, variant: str) -> None:
        super().__init__(variant)
        name, _, self._example = variant.partition(" ")
        module = mlx_lm_module("tool_parsers", name)
        self.open, self.close, self._parse = module.tool_call_start, module.tool_call_end, module.parse_tool_call

    @classmethod
    def recognise(cls, sample: Sample) -> Self | None:
        """The first parser that reads the call back."""
        before, value, after = sample.loop.partition("Q1")[2].partition("V0")
        for module in pkgutil.iter_modules(mlx_lm_module("tool_parsers").__path__) if sample.shows_calls else ():
            with suppress(Exception):  # Each fails in its own way on the others' syntax.
                syntax = cls(module.name)
                body = (before.rsplit(syntax.open, 1)[1] + value + after).partition(syntax.close or "</s>")[0]
                if syntax._calls(body, PROBE_TOOLS) == [("probe", {"key": "V0"})]:
                    return cls(f"{module.name} {body}")
        return None

    def outline(self, reply: ReplyFormat) -> Outline:
        return Outline({self.open: self.read_section}, closers=(self.close,) if self.close else ())

    def read_calls(self, parser: Parser) -> Waiting[None]:
        if parser.format.constrained:
            yield from super().read_calls(parser)
            return
        scanner, start, signatures = parser.scanner, parser.scanner.position, parser.format.tools
        found = yield from scanner.until(tuple(filter(None, (self.close, self.open, *parser.limit))))
        scanner.seek(scanner.position - len(found or ""))
        text = scanner.text(start)
        if scanner.at_cut or (self.close and found == self.open) or sum(map(text.count, "<[")) > _MOST_BRACKETS:
            raise MalformedError
        tools = [{"function": {"name": name, "parameters": it.parameters}} for name, it in signatures.items()]
        bare = [(text.strip(), Json())] if text.strip() in signatures else []  # Some parsers insist on an argument.
        calls = bare or self._calls(text, [it | {"type": "function"} for it in tools])
        check, ending = CrossCheck(text, self._example, parser.mend), self.ending(parser)
        checked = [
            (name, check.call(name, arguments, Schema.of(signatures[name].parameters if name in signatures else {})))
            for name, arguments in calls
        ]
        check.finish()
        yield from scanner.look(self._check_end(parser, ending))
        for place, (name, arguments) in enumerate(checked, 1):
            parser.start_call(name)
            result(JsonReader(Scanner.of(arguments), parser.mend).arguments(parser))
            yield from parser.end_call(ending if place == len(checked) else None)

    def _check_end(self, parser: Parser, ending: Ending) -> Waiting[None]:
        """A closing mark that another follows, with text between them, was a part of a value."""
        yield from ending.read(parser.scanner)
        if self.close and (yield from parser.scanner.until((self.close, self.open, *parser.limit))) == self.close:
            raise MalformedError

    def _calls(self, text: str, tools: list[Json]) -> list[tuple[str, Json]]:
        try:
            parsed: Any = self._parse(text, tools)
            calls = [(it["name"], it["arguments"]) for it in (parsed if isinstance(parsed, list) else [parsed])]
        except Exception:  # A parser from a library fails in whatever way the text leads it to.
            raise MalformedError from None
        if not calls or not all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls):
            raise MalformedError
        return calls
