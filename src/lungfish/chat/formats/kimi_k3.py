"""Kimi K3: each part of a reply stands between `<|open|>NAME<|sep|>` and `<|close|>NAME<|sep|>`."""

from dataclasses import replace

from lungfish.chat.grammar import ReplyGrammar, literal
from lungfish.chat.parsing.json_values import JsonReader
from lungfish.chat.parsing.marks import Ending, Head
from lungfish.chat.parsing.parser import MalformedError, Parser
from lungfish.chat.parsing.scanner import Waiting
from lungfish.chat.style import Style
from lungfish.chat.syntax import Tagged
from lungfish.messages.reply_format import ThoughtMarkers

_OPEN, _CLOSE, _SEP = "<|open|>", "<|close|>", "<|sep|>"
_ANSWER, _ANSWERED, _DONE = f"{_OPEN}response{_SEP}", f"{_CLOSE}response{_SEP}", f"{_CLOSE}message{_SEP}"


def _head(tag: str, name: str, attribute: str, rule: str) -> Head:
    return Head((_OPEN, tag, f" {name}", "=", '"'), ('"', _SEP), ('"', f" {attribute}", "=", '"'), rule)


class KimiK3(Tagged):
    pattern = r'<\|open\|>call tool="probe"'
    open, close = f"{_OPEN}tools{_SEP}", f"{_CLOSE}tools{_SEP}"
    head, call_close = _head("call", "tool", "index", "[0-9]{1,3}"), (f"{_CLOSE}call{_SEP}",)
    argument, argument_close = _head("argument", "key", "type", "[a-z]{4,7}"), f"{_CLOSE}argument{_SEP}"
    string_attribute = "string"
    grouped = True
    frames = (_ANSWER, _ANSWERED, _DONE)
    stop_tokens = ("<|end_of_msg|>",)

    def adjust(self, style: Style) -> Style:
        thought = ThoughtMarkers(open=f"{_OPEN}think{_SEP}", close=f"{_CLOSE}think{_SEP}")
        return replace(style, thought=thought, thinks=True, newline_after_thought=True)

    def read_arguments(self, parser: Parser, ending: Ending) -> Waiting[None]:
        if not (yield from parser.scanner.accept(f'{_OPEN}json type="object"{_SEP}')):
            yield from super().read_arguments(parser, ending)
            return
        yield from JsonReader(parser.scanner, parser.mend).arguments(parser)
        if not (yield from parser.scanner.accept(f"{_CLOSE}json{_SEP}")):
            raise MalformedError

    def reply_rule(self, reply: ReplyGrammar) -> str:
        if reply.mixed:
            return super().reply_rule(reply)
        opening = literal(_ANSWER) if reply.stage == "opened" else ""
        return f"{reply.thought()} {opening} {reply.answer(_ANSWERED + self.open)}"
