"""LFM2 and LFM2.5: `<|tool_call_start|>[NAME(KEY="VALUE"), ...]<|tool_call_end|>`, as in Python."""

from dataclasses import replace
from typing import Self

from lungfish.chat.grammar import CallGrammar, Lark, either, literal, members
from lungfish.chat.parsing.envelope import next_envelope, read_envelopes
from lungfish.chat.parsing.marks import Ending, Head
from lungfish.chat.parsing.parser import Parser
from lungfish.chat.parsing.scanner import Waiting
from lungfish.chat.parsing.strings import Notation
from lungfish.chat.schema import Schema, to_json
from lungfish.chat.style import ChatMessage, with_calls_as_text
from lungfish.chat.syntax import Headed, Sample
from lungfish.message import Json

_SINGLE_QUOTED = r"/'([^'\\]|\\[\\'nrt])*'/"


class Lfm(Headed):
    """The variant is set for a template that lists the tools and leaves calls out."""

    pattern = r"<\|tool_call_start\|>\[probe\("
    open, close = "<|tool_call_start|>", "<|tool_call_end|>"
    head = Head()
    grouped, separator = True, ", "
    notation = Notation(python=True, space_before_value="")

    @classmethod
    def recognise(cls, sample: Sample) -> Self | None:
        lists_tools = "List of tools: " in sample.loop and "<|im_start|>tool\n" in sample.loop
        return super().recognise(sample) or (cls("as text") if lists_tools and "V0" not in sample.loop else None)

    def ending(self, parser: Parser) -> Ending:
        return replace(super().ending(parser), section=("]", self.close))

    def read_calls(self, parser: Parser) -> Waiting[None]:
        scanner = parser.scanner
        if not (yield from scanner.accept("[")) or (yield from scanner.accept("[")):
            parser.mend("bracket")
        if (yield from scanner.look(scanner.accept("{"))):  # They write JSON if the system prompt asks for it.
            yield from read_envelopes(parser, replace(self.ending(parser), next_call=next_envelope))
        else:
            yield from super().read_calls(parser)

    def read_unmarked(self, parser: Parser) -> Waiting[None]:
        """Without its closing mark either, it may be an answer in Python."""
        return parser.if_closed(self.close, self.read_calls)

    def head_rule(self, name: str) -> str:
        return literal(f"{name}(")

    def arguments_rule(self, call: CallGrammar) -> str:
        call.check_plain_object()
        pairs = [
            (f"{literal(key + '=')} {_value(call, schema)}", optional) for key, schema, optional in members(call.schema)
        ]
        return call.lark.separated(pairs, ", ", ")")

    def free_arguments_rule(self, lark: Lark) -> str:
        value = either([lark.json(Schema.of({})), _SINGLE_QUOTED, '"True"', '"False"', '"None"'])
        pair = lark.rule(rf"/[\w.-]+=/ {value}")
        return f'({lark.repeated(pair, ", ", None)})? ")"'

    def section_rule(self, lark: Lark, call: str, most: int | None) -> tuple[str, int | None]:
        return lark.rule(f'"[" {lark.repeated(call, self.separator, most)} {literal("]" + self.close)}'), 1

    def rewrite(self, messages: list[ChatMessage], tools: list[Json]) -> list[ChatMessage]:
        return with_calls_as_text(messages, self._section) if self.variant else messages

    def _section(self, calls: list[Json]) -> str:
        written = [
            f"{it['name']}({', '.join(f'{key}={_spelled(value)}' for key, value in it['arguments'].items())})"
            for it in calls
        ]
        return f"{self.open}[{self.separator.join(written)}]{self.close}"


def _spelled(value: object) -> str:
    return repr(value) if value is None or isinstance(value, bool) else to_json(value)


def _value(call: CallGrammar, schema: Schema) -> str:
    """JSON, or Python where that is as easy to hold to the schema."""
    python = {"string": _SINGLE_QUOTED, "boolean": '"True" | "False"'}
    own = python.get(str(schema.rules["type"])) if schema.rules.keys() == {"type"} else None
    return either(filter(None, [call.json(schema), own]))
