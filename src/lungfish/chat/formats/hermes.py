"""Qwen2.5 and Qwen3: `<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`."""

import json

from lungfish.chat.formats import Syntax
from lungfish.chat.grammar import GAP, CallGrammar, literal
from lungfish.chat.parser import MalformedError, Parser, Values, Waiting
from lungfish.chat.schema import typed


class Hermes(Syntax):
    pattern = r'<tool_call>\s*\{"name": ?"probe"'
    open, close = "<tool_call>", "</tool_call>"
    reserved: tuple[str, ...] = (open, close)

    def read_call(self, parser: Parser) -> Waiting[None]:
        yield from parser.scanner.expect("{")
        yield from parser.scanner.space()
        if (yield from parser.scanner.take('"name"')):
            yield from self._read_from_name(parser, any_name=True)
        else:  # Nothing can be streamed before the name.
            yield from parser.whole_calls(self.close, lambda text: json.loads(text, strict=False))

    def _read_from_name(self, parser: Parser, any_name: bool) -> Waiting[None]:
        scanner, values = parser.scanner, Values(parser.scanner, parser.write_arguments)
        yield from scanner.expect(":")
        name = yield from values.whole_string()
        if not any_name and name not in parser.format.tools:
            raise MalformedError
        parser.start_call(name)
        if (yield from scanner.expect(",", "}")) == "}":
            parser.write_arguments("{")
        else:
            yield from scanner.expect('"arguments"', '"parameters"')
            yield from scanner.expect(":")
            yield from scanner.space()
            if (yield from scanner.ahead('"')):  # The object is written inside a string.
                arguments = typed((yield from values.whole_string()), frozenset({"object"}))
                parser.write_arguments(arguments[:-1])
                if not arguments.startswith("{"):
                    raise MalformedError
            else:
                yield from parser.json_arguments()
            yield from scanner.expect("}")
        yield from parser.end_call(self.close)

    def head_rule(self, name: str) -> str:
        key, arguments = literal('{"name":'), literal('"arguments":')
        return f'{GAP} {key} " "? {literal(literal(name))} "," " "? {arguments} " "?'

    def arguments_rule(self, call: CallGrammar) -> str:
        return f'{call.json(call.schema)} "}}"'
