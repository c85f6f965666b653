"""Llama 3.1: the answer is `{"name": NAME, "parameters": {...}}`, with no marks around it, or after a tag."""

from dataclasses import replace

from lungfish.chat.formats.hermes import Hermes
from lungfish.chat.grammar import ANY, ReplyGrammar, literal
from lungfish.chat.parsing.envelope import Envelope
from lungfish.chat.parsing.marks import Ending
from lungfish.chat.parsing.parser import MalformedError, Parser
from lungfish.chat.parsing.prose import Outline
from lungfish.chat.parsing.scanner import Waiting
from lungfish.messages.reply_format import ReplyFormat

_TAG = "<|python_tag|>"


class LlamaJson(Hermes):
    pattern = r'\n\{"name": "probe", "parameters": \{"key'
    open, close = '{"name"', ""
    stop_tokens = ("<|eom_id|>",)
    repeats = False
    rank = 1  # The pattern would also match between another syntax's marks.

    def outline(self, reply: ReplyFormat) -> Outline:
        calls = {} if reply.constrained else {_TAG: self._read_tagged}
        return Outline(calls, leading=self._read_untagged, closers=("}",), frames=(_TAG,))

    def ending(self, parser: Parser) -> Ending:
        return replace(super().ending(parser), boundaries=(_TAG,))

    def _read_tagged(self, parser: Parser) -> Waiting[None]:
        while (yield from parser.scanner.accept(_TAG)):
            pass
        yield from self.read_calls(parser)

    def _read_untagged(self, parser: Parser) -> Waiting[None]:
        if not (yield from parser.scanner.ahead(self.open if parser.format.constrained else "{")):
            raise MalformedError
        if (yield from Envelope(parser, self.ending(parser), unmarked=True).read()):
            yield from parser.scanner.accept(",", ";")
            yield from self.read_calls(parser)

    def head_rule(self, name: str) -> str:
        return literal(f': {literal(name)}, "parameters": ')

    def reply_rule(self, reply: ReplyGrammar) -> str:
        if not reply.mixed:
            return super().reply_rule(reply)
        opening = rf"/\s*/ {literal(self.open)}"
        prose = reply.lark.terminal(f"{ANY} & ~({opening} {ANY}){reply.not_a_thought}")
        return f"{reply.thought()} ({reply.lark.terminal(opening)} {reply.call} | {prose})"
