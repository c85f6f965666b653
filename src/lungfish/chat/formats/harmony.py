"""gpt-oss: a reply is a series of messages, each with a header that says whether it is a thought, text or a call."""

import re
from dataclasses import replace
from typing import NamedTuple

from lungfish.chat.grammar import ANY, CallGrammar, ReplyGrammar, either, literal
from lungfish.chat.parsing.json_values import JsonReader
from lungfish.chat.parsing.marks import LONGEST_NAME
from lungfish.chat.parsing.parser import Parser
from lungfish.chat.parsing.prose import Outline
from lungfish.chat.parsing.scanner import Scanner, Waiting
from lungfish.chat.style import ChatMessage, Style
from lungfish.chat.syntax import Syntax
from lungfish.message import Json
from lungfish.messages.reply_format import ReplyFormat, ThoughtMarkers

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_ANALYSIS, _NEXT = f"{_CHANNEL}analysis{_MESSAGE}", f"{_START}assistant"
_STOPS = ("<|call|>", "<|return|>")
_FRAMES = (_START, _CHANNEL, _CONSTRAIN, _END, *_STOPS)
_CHANNELS = ("analysis", "commentary", "final")
_GLUED = re.compile(r"(.+?)(?:commentary|analysis|json|[?!.,:])+")  # A name, where the mark after it is missing.
_RECIPIENT = re.compile(r"(?:to=(?!functions\.)|functions\.)([^\s<]+)")
_MOST_NOISE = 96  # Characters.
_WORD = re.compile(r"[^\s<{\"]*")


class Harmony(Syntax):
    pattern = r"to=functions\.probe.*<\|call\|>"
    open = close = ""
    frames = (*_FRAMES, _MESSAGE)
    stop_tokens = _STOPS
    reserved = (_ANALYSIS, _END)
    repeats = False

    @property
    def call_tokens(self) -> tuple[str, ...]:
        return ()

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

    def outline(self, reply: ReplyFormat) -> Outline:
        return Outline(closers=("}",), frames=self.frames, read_header=self._read_header)

    def _read_header(self, parser: Parser) -> Waiting[bool]:
        """And the call, if it is one's. A recipient on prose is a slip, and the channel says what that is."""
        scanner, start, tools = parser.scanner, parser.scanner.position, parser.format.tools
        header = yield from _header(scanner)
        name = header.recipient
        if name not in tools and (found := _GLUED.fullmatch(name)) and found[1] in tools:
            header, name = header._replace(exact=False), found[1]
        if name and tools:
            first = yield from scanner.look(self._first_of_body(parser))
            if first in ('"', "{", "}") or (not first and header.channel != "analysis"):
                if not (yield from parser.attempt(self._read_call(parser, name, header.exact))):
                    parser.write_text(scanner.text(start))
                    parser.lose_call()
                return False
            if header.channel != "analysis":
                parser.lose_call()
        return header.channel == "analysis"

    def _first_of_body(self, parser: Parser) -> Waiting[str]:
        yield from parser.scanner.space()
        return "" if (yield from parser.scanner.ahead(*self.frames)) else (yield from parser.scanner.peek())

    def read_calls(self, parser: Parser) -> Waiting[None]:
        """A call is a message."""
        yield from self._read_header(parser)

    def _read_call(self, parser: Parser, name: str, exact: bool) -> Waiting[None]:
        parser.start_call(name)
        ending = self.ending(parser)
        if not exact:
            parser.mend("tag")
        if parser.call.keys or parser.scanner.at_cut or (yield from parser.scanner.look(self._first_of_body(parser))):
            reader = JsonReader(parser.scanner, parser.mend, ending=ending)
            yield from reader.arguments(parser)
            yield from reader.finish()
        yield from parser.end_call(ending)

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


class _Header(NamedTuple):
    channel: str
    recipient: str
    exact: bool


def _header(scanner: Scanner) -> Waiting[_Header]:
    """Without its last mark, a header ends at the first word that cannot be a part of it."""
    channel = recipient = ""
    start = scanner.position
    while part := (yield from scanner.accept(*_FRAMES, "to=", "assistant", *_CHANNELS, "json")):
        if part == "to=":
            recipient = (yield from scanner.collect(_WORD, LONGEST_NAME)).removeprefix("functions.")
        channel = channel or (part if part in _CHANNELS else "")
        if channel == "final" and not (yield from scanner.look(scanner.accept(_CONSTRAIN, "json", "to="))):
            break
    end = scanner.position
    if not recipient and "<" not in scanner.text(start) and not (yield from scanner.ahead(_MESSAGE)):
        scanner.seek(start)  # There is none.
        return _Header("", "", exact=False)
    while scanner.position - end < _MOST_NOISE:  # Such as the name of a format, or of a channel that does not exist.
        if not (yield from scanner.take(" ", _CONSTRAIN, _CHANNEL)) and not (
            yield from scanner.collect(_WORD, _MOST_NOISE)
        ):
            break
    noise = scanner.text(end)
    marks = 0
    while (yield from scanner.accept(_MESSAGE)):
        marks += 1
    if not marks:
        scanner.seek(end)
    elif not recipient and (found := _RECIPIENT.search(noise)):
        return _Header(channel, found[1], exact=False)
    return _Header(channel, recipient, exact=marks == 1)
