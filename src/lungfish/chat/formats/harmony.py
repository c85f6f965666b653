"""gpt-oss: a reply is a series of messages, each with a header that says whether it is a thought, text or a call."""

import re
from dataclasses import replace

from lungfish.chat.formats import Syntax
from lungfish.chat.grammar import ANY, CallGrammar, ReplyGrammar, either, literal
from lungfish.chat.parser import Parser, Waiting
from lungfish.chat.style import ChatMessage, Style
from lungfish.message import Json
from lungfish.messages.reply_format import ThoughtMarkers

_ANALYSIS, _END, _NEXT = "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class Harmony(Syntax):
    pattern = r"to=functions\.probe.*<\|call\|>"
    open = close = ""
    inner_markers = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", _END)
    stop_tokens = ("<|call|>", "<|return|>")
    reserved = (_ANALYSIS, _END)

    def adjust(self, style: Style) -> Style:
        return replace(
            style,
            thought=ThoughtMarkers(open=_ANALYSIS, close=_END),  # Only here: other families end a turn with `_END`.
            thinks=True,
            newline_after_thought=True,  # The template keeps whatever a thought ends on.
            efforts=frozenset({"low", "medium", "high"} if style.efforts else ()),
            after_thought=_NEXT,
            empty_thought=_ANALYSIS + _END + _NEXT,
            answer_header="<|channel|>final<|message|>",
        )

    def rewrite(self, messages: list[ChatMessage], tools: list[Json]) -> list[ChatMessage]:
        """The template renders the text before a call as a thought, and refuses to be given both."""
        return [
            replace(it, texts=[], thinking="\n\n".join(filter(None, (it.thinking, it.text)))) if it.calls else it
            for it in messages
        ]

    def read_reply(self, parser: Parser) -> Waiting[None]:
        scanner = parser.scanner
        header = "" if parser.format.stage == "answering" else (yield from _read_header(parser))
        while True:
            if parser.format.tools and (recipient := _RECIPIENT.search(header)):
                if not (yield from parser.try_call(self.read_call(parser, recipient[1]), header, parser.write_text)):
                    yield from scanner.until((_END,), parser.write_text)
                if not parser.format.parallel_calls:
                    return
            elif "<|channel|>analysis" in header:
                yield from scanner.until((_END,), parser.write_thought)
            else:
                yield from scanner.until(() if parser.format.structured else (_END,), parser.write_text)
            if not (yield from scanner.peek()):
                return
            header = yield from _read_header(parser)

    def read_call(self, parser: Parser, name: str = "") -> Waiting[None]:
        """The name stood in the message's header."""
        parser.start_call(name)
        yield from parser.json_arguments()
        yield from parser.end_call(_END)

    def head_rule(self, name: str) -> str:
        recipient, channel = literal(f" to=functions.{name}"), literal("<|channel|>commentary")
        return f'({recipient} {channel} | {channel} {recipient}) (" json" | " "? "<|constrain|>json")? "<|message|>"'

    def arguments_rule(self, call: CallGrammar) -> str:
        return call.json(call.schema)

    def reply_rule(self, reply: ReplyGrammar) -> str:
        if reply.stage == "answering":
            return ANY
        lark, endings = reply.lark, [reply.call] if reply.call else []
        if not reply.forced:
            final = lark.terminal('"<|channel|>final" " <|constrain|>json"? "<|message|>"')
            answer = reply.output or lark.terminal(f'{ANY} & ~({ANY} "{_END}" {ANY})')
            endings.append(f"{final} {answer}")
        if reply.mixed:
            remark = lark.shortest(f'"<|channel|>commentary<|message|>" {ANY} "{_END}"')
            endings.append(f'{remark} "{_NEXT}" {reply.call}')
        thought = lark.shortest(f'"{_ANALYSIS}" {ANY} "{_END}"')
        return (f'({thought} "{_NEXT}")? ' if reply.stage == "optional" else "") + either(endings)


def _read_header(parser: Parser) -> Waiting[str]:
    """What has no header, or only part of one, is passed on as text."""
    scanner = parser.scanner
    pieces = [(yield from scanner.space())]
    if (yield from scanner.ahead("<|start|>", "<|channel|>", "to=")):
        if (yield from scanner.until(("<|message|>",), pieces.append)):
            return "".join(pieces)
        if scanner.cut_off and not _RECIPIENT.search("".join(pieces)):
            return ""
    parser.write_text("".join(pieces))
    return ""
