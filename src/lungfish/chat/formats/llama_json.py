"""Llama 3.1: the answer is `{"name": NAME, "parameters": {...}}`, with no markers around it."""

from lungfish.chat.formats.hermes import Hermes
from lungfish.chat.grammar import ANY, ReplyGrammar, literal
from lungfish.chat.parser import Parser, Waiting


class LlamaJson(Hermes):
    pattern = r'\n\{"name": "probe", "parameters": \{"key'
    open, close = '{"name"', ""
    rank = 1  # The pattern would also match between another syntax's markers.

    def read_reply(self, parser: Parser) -> Waiting[None]:
        yield from parser.thought(self.open, self.close)
        yield from parser.answer({self.open: self.read_call}, at_start=True)

    def read_call(self, parser: Parser) -> Waiting[None]:
        return self._read_from_name(parser, any_name=False)  # An answer in JSON may well begin with a name.

    def head_rule(self, name: str) -> str:
        return literal(f': {literal(name)}, "parameters": ')

    def reply_rule(self, reply: ReplyGrammar) -> str:
        if not reply.mixed:
            return super().reply_rule(reply)
        opening = rf"/\s*/ {literal(self.open)}"
        prose = reply.lark.terminal(f"{ANY} & ~({opening} {ANY}){reply.not_a_thought}")
        return f"{reply.thought()} ({reply.lark.terminal(opening)} {reply.call} | {prose})"
