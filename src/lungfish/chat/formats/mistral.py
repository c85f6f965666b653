"""Mistral and Devstral: `[TOOL_CALLS]NAME[ARGS]{...}`. Small 3.2 adds an id, and older ones write a JSON list."""

from dataclasses import replace
from typing import Self

from lungfish.chat.formats.hermes import Hermes
from lungfish.chat.grammar import CallGrammar, Lark
from lungfish.chat.parsing.envelope import next_envelope, read_envelopes
from lungfish.chat.parsing.marks import Ending, Head
from lungfish.chat.parsing.parser import Parser
from lungfish.chat.parsing.scanner import Waiting
from lungfish.chat.schema import Schema
from lungfish.chat.syntax import Headed, Sample
from lungfish.messages.conversation import Tool

_OPEN, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_AN_OBJECT = Schema.of({"type": "object"})


class MistralArgs(Headed):
    pattern = r"\[TOOL_CALLS\]probe(\[CALL_ID\]\w+)?\[ARGS\]"
    open, close = _OPEN, ""
    head = Head(close=(_ARGUMENTS,))
    inner_markers = (_ID, _ARGUMENTS)

    def __init__(self, variant: str = "") -> None:
        super().__init__(variant)
        if variant:
            self.head = replace(self.head, attribute=(_ID,), attribute_rule="[a-zA-Z0-9]{9}")

    @classmethod
    def recognise(cls, sample: Sample) -> Self | None:
        return super().recognise(sample) and cls("ids" if _ID in sample.loop else "")

    def free_arguments_rule(self, lark: Lark) -> str:
        return lark.json(_AN_OBJECT)


class MistralList(Hermes):
    pattern = r'\[TOOL_CALLS\] ?\[\{"name": "probe"'
    open, close = _OPEN, ""
    reserved = ()

    def ending(self, parser: Parser) -> Ending:
        return replace(super().ending(parser), section=("]",), next_call=next_envelope)

    def read_calls(self, parser: Parser) -> Waiting[None]:
        if not (yield from parser.scanner.accept("[")) or (yield from parser.scanner.accept("[")):
            parser.mend("bracket")
        yield from read_envelopes(parser, self.ending(parser))

    def call_rule(self, lark: Lark, tool: Tool, enforced: bool) -> str:
        arguments = CallGrammar(lark, tool)
        value = arguments.json(arguments.schema if enforced else _AN_OBJECT)
        ending = lark.terminal(r'/(, "id": "[a-zA-Z0-9]{9}")?\}/')
        return lark.rule(f"{lark.terminal(self.head_rule(tool.name))} {value} {ending}")

    def section_rule(self, lark: Lark, call: str, most: int | None) -> tuple[str, int | None]:
        return lark.rule(f'/ ?\\[/ {lark.repeated(call, ",", most)} "]"'), 1
