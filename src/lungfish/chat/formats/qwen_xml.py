"""Qwen3.5, Qwen3-Coder, Nemotron 3: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function>...`."""

from lungfish.chat.formats import Syntax
from lungfish.chat.grammar import GAP, CallGrammar, literal
from lungfish.chat.parser import KEY, NAME, MalformedError, Parser, Waiting

_FUNCTION = "<function="
_NEXT_TAGS = ("<parameter=", "</function>")


class QwenXml(Syntax):
    pattern = r"<tool_call>\s*<function=probe>"
    open, close = "<tool_call>", "</tool_call>"
    inner_markers = (_FUNCTION, *_NEXT_TAGS, "</parameter>")

    def read_reply(self, parser: Parser) -> Waiting[None]:
        readers = {self.open: self.read_call}
        if not any(tool.enforced for tool in parser.format.tools.values()):
            readers[_FUNCTION] = self._read_function  # Qwen3-Coder is known to leave out the outer tag.
        yield from parser.thought(self.open, self.close)
        yield from parser.answer(readers)

    def read_call(self, parser: Parser) -> Waiting[None]:
        yield from parser.scanner.expect(_FUNCTION)
        yield from self._read_function(parser, any_name=True)

    def _read_function(self, parser: Parser, any_name: bool = False) -> Waiting[None]:
        scanner = parser.scanner
        name = yield from scanner.collect(NAME)
        if not any_name and name not in parser.format.tools:
            raise MalformedError  # Without the outer tag, only a tool's name tells a call from a mention of one.
        yield from scanner.expect(">")
        parser.start_call(name)
        parser.write_arguments("{")
        while (yield from scanner.expect(*_NEXT_TAGS)) == "<parameter=":
            key = yield from scanner.collect(KEY)
            yield from scanner.expect(">")
            yield from scanner.take("\n")
            yield from parser.tagged_argument(key, ("\n</parameter>", "</parameter>"), _NEXT_TAGS)
        yield from parser.end_call(self.close)

    def head_rule(self, name: str) -> str:
        return rf'{GAP} {literal(f"{_FUNCTION}{name}>")} "\n"'

    def arguments_rule(self, call: CallGrammar) -> str:
        return call.tagged(lambda key: literal(f"<parameter={key}>\n"), "</parameter>", "\n") + ' "</function>"'
