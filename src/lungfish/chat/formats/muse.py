"""Muse: a series of messages, each with a header that names who it is for. One for a tool holds its call as XML."""

import re
from dataclasses import replace

from lungfish.chat.grammar import ANY, ReplyGrammar, either, literal
from lungfish.chat.parsing.marks import LONGEST_NAME, Head
from lungfish.chat.parsing.parser import Parser
from lungfish.chat.parsing.prose import Outline
from lungfish.chat.parsing.scanner import Waiting
from lungfish.chat.style import Style
from lungfish.chat.syntax import Tagged
from lungfish.messages.reply_format import ReplyFormat, ThoughtMarkers

_START, _MESSAGE, _END = "<|start|>", "<|message|>", "<|eom|>"
_NEXT, _THOUGHT, _ANSWER = f"{_START}assistant", f"to=self{_MESSAGE}", f" to=user{_MESSAGE}"
_RECIPIENT = re.compile(r"[^\s<]*")


class Muse(Tagged):
    pattern = r'<atem:function_calls>\s*<atem:invoke name="probe">'
    open, close = "<atem:function_calls>", "</atem:function_calls>"
    head, call_close = Head(("<atem:invoke", " name", "=", '"'), ('"', ">")), ("</atem:invoke>",)
    argument, argument_close = Head(("<atem:parameter", " name", "=", '"'), ('"', ">")), "</atem:parameter>"
    grouped, gap = True, "\n"
    frames = (_START, _MESSAGE, _END)
    stop_tokens = ("<|eot|>",)

    @property
    def call_tokens(self) -> tuple[str, ...]:
        return ()

    def adjust(self, style: Style) -> Style:
        return replace(
            style,
            thought=ThoughtMarkers(open=_THOUGHT, close=_END),
            thinks=True,
            after_thought=_NEXT,
            empty_thought=f" {_THOUGHT}{_END}{_NEXT}",
            answer_header=_ANSWER,
        )

    def outline(self, reply: ReplyFormat) -> Outline:
        return replace(super().outline(reply), read_header=_read_header)

    def reply_rule(self, reply: ReplyGrammar) -> str:
        if reply.stage == "answering":
            return ANY
        lark, endings = reply.lark, []
        if reply.call:
            call = f"{lark.terminal(f'/ to=[^ <]+/ {literal(_MESSAGE + self.open)}')} {reply.call}"
            endings.append(lark.repeated(lark.rule(call), _END + _NEXT, None if reply.mixed else 1))
        if reply.mixed:
            remark = lark.shortest(f'" to=commentary{_MESSAGE}" {ANY} "{_END}"')
            endings.append(f'{remark} "{_NEXT}" {endings[0]}')
        if not reply.forced:
            prose = f"{ANY} & ~({ANY} {either(map(literal, (_START, _END, self.open)))} {ANY})"
            endings.append(f"{literal(_ANSWER)} {reply.output or lark.terminal(prose)}")
        thought = lark.shortest(f'" {_THOUGHT}" {ANY} "{_END}"')
        return (f'({thought} "{_NEXT}")? ' if reply.stage == "optional" else "") + either(endings)


def _read_header(parser: Parser) -> Waiting[bool]:
    scanner, recipient = parser.scanner, ""
    while (yield from scanner.accept(_END, _START)):
        yield from scanner.take("assistant")
    if (yield from scanner.accept("to=", "assistant to=")):
        known = yield from scanner.take("self", "user", "commentary", *parser.format.tools)
        recipient = known or (yield from scanner.collect(_RECIPIENT, LONGEST_NAME))
        start = scanner.position
        rest = yield from scanner.collect(_RECIPIENT, LONGEST_NAME)
        if (yield from scanner.ahead(_MESSAGE)):
            recipient += rest
        else:
            scanner.seek(start)
    while (yield from scanner.take(_MESSAGE)):
        pass
    return recipient == "self"
