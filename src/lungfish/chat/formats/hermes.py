"""Qwen2.5 and Qwen3: `<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`."""

from dataclasses import replace

from lungfish.chat.grammar import GAP, CallGrammar, literal
from lungfish.chat.parsing.envelope import next_envelope, read_envelopes
from lungfish.chat.parsing.marks import Ending
from lungfish.chat.parsing.parser import Parser
from lungfish.chat.parsing.prose import Outline
from lungfish.chat.parsing.scanner import Waiting
from lungfish.chat.syntax import Syntax
from lungfish.messages.reply_format import ReplyFormat


class Hermes(Syntax):
    pattern = r'<tool_call>\s*\{"name": ?"probe"'
    open, close = "<tool_call>", "</tool_call>"
    reserved: tuple[str, ...] = (open, close)

    def outline(self, reply: ReplyFormat) -> Outline:
        outline = super().outline(reply)
        return (
            outline if reply.constrained or not self.close else replace(outline, unmarked={'{"name"': self._unmarked})
        )

    def ending(self, parser: Parser) -> Ending:
        ending = super().ending(parser)
        return ending if parser.format.constrained else replace(ending, next_call=next_envelope)

    def read_calls(self, parser: Parser) -> Waiting[None]:
        return read_envelopes(parser, self.ending(parser))

    def _unmarked(self, parser: Parser) -> Waiting[None]:
        """Without its closing mark either, it is an answer in JSON."""
        return parser.if_closed(self.close, self.read_calls)

    def head_rule(self, name: str) -> str:
        key, arguments = literal('{"name":'), literal('"arguments":')
        return f'{GAP} {key} " "? {literal(literal(name))} "," " "? {arguments} " "?'

    def arguments_rule(self, call: CallGrammar) -> str:
        return f'{call.json(call.schema)} "}}"'
