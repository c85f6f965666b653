"""GLM: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`."""

from lungfish.chat.formats import Syntax
from lungfish.chat.grammar import GAP, CallGrammar, literal
from lungfish.chat.parser import KEY, NAME, Parser, Waiting


class Glm(Syntax):
    pattern = r"<tool_call>probe\s*<arg_key>"
    open, close = "<tool_call>", "</tool_call>"
    inner_markers = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    stop_tokens = ("<|observation|>", "<|user|>")
    after_name = r"[<{\n]"

    def read_call(self, parser: Parser) -> Waiting[None]:
        scanner = parser.scanner
        yield from scanner.space()
        parser.start_call((yield from scanner.collect(NAME)))
        parser.write_arguments("{")
        yield from scanner.space()
        while (yield from scanner.take("<arg_key>")):
            key = yield from scanner.collect(KEY)
            yield from scanner.expect("</arg_key>")
            yield from scanner.expect("<arg_value>")
            yield from parser.tagged_argument(key.strip(), ("</arg_value>",), ("<arg_key>", self.close))
            yield from scanner.space()
        yield from parser.end_call(self.close)

    def head_rule(self, name: str) -> str:
        return literal(name)

    def arguments_rule(self, call: CallGrammar) -> str:
        def before(key: str) -> str:
            return call.lark.terminal(f'{GAP} {literal(f"<arg_key>{key}</arg_key>")} {GAP} "<arg_value>"')

        return call.tagged(before, "</arg_value>")
