"""How to recognise, read and constrain one family's replies."""

import re
from abc import ABC, abstractmethod
from typing import NamedTuple, Self

from lungfish.chat.grammar import ANY, GAP, CallGrammar, Lark, ReplyGrammar, literal
from lungfish.chat.parsing.marks import Ending, forms
from lungfish.chat.parsing.parser import Parser
from lungfish.chat.parsing.prose import Outline
from lungfish.chat.parsing.scanner import Waiting
from lungfish.chat.style import ChatMessage, Style
from lungfish.message import Json
from lungfish.messages.conversation import Tool
from lungfish.messages.reply_format import ReplyFormat, ThoughtMarkers


class Sample(NamedTuple):
    loop: str  # A tool loop as the template renders it, with the call probe(key="V0") and the result R0.
    source: str  # The template.

    @property
    def shows_calls(self) -> bool:
        """Whether the template renders all of a tool loop."""
        return "D1" in self.loop and "R0" in self.loop.partition("V0")[2]


class Syntax(ABC):
    """A subclass sets `pattern` and its marks, and writes the abstract methods. A rule is in llguidance's Lark."""

    pattern: str  # A regular expression for the call in a `Sample`.
    open: str  # The mark before a call, or before a section of them. With none, override `outline` and `reply_rule`.
    close: str  # The mark after it, or empty.
    inner_markers: tuple[str, ...] = ()  # All between those two. A grammar forbids special tokens not listed here.
    frames: tuple[str, ...] = ()  # Marks between the parts of a reply, which are never text.
    stop_tokens: tuple[str, ...] = ()  # Tokens that end a turn of calls.
    reserved: tuple[str, ...] = ()  # Marks that users' text must not spell, though they may not look like tokens.
    thought: ThoughtMarkers | None = None  # Markers to look for in every template, besides the common ones.
    named_ids_mark = ""  # A template that has this mark takes a tool's name from the id of its call.
    after_name = ""  # If `head_rule` ends on the name: a character class for what may follow it.
    repeats = True  # A reply may open a call again after one has closed.
    native = True  # The template is given the tools.
    trained = True  # The model has learnt it.
    rank = 0  # Lower ranks are tried first, and equal ones in the order of their names.

    def __init__(self, variant: str = "") -> None:
        self.variant = variant  # All that the front is told of what `recognise` found.

    @classmethod
    def name(cls) -> str:
        return f"{cls.__module__}.{cls.__name__}"

    @classmethod
    def recognise(cls, sample: Sample) -> Self | None:
        return cls() if sample.shows_calls and re.search(cls.pattern, sample.loop) else None

    @property
    def call_tokens(self) -> tuple[str, ...]:
        """To bar these is to forbid calls. With none, a grammar does that."""
        return (self.open,)

    def outline(self, reply: ReplyFormat) -> Outline:
        """Under a grammar nothing is mended, since what has slipped past it has not been checked."""
        openers = (self.open,) if reply.constrained else (it for it in forms(self.open) if it[0] == self.open[0])
        calls = dict.fromkeys(openers, self.read_section)
        return Outline(calls, closers=(self.close or "}",), frames=self.frames)

    def ending(self, parser: Parser) -> Ending:
        thought = (markers.open, markers.close) if (markers := parser.format.thought) else ()
        boundaries = tuple(filter(None, (self.open, *self.frames, *thought)))
        return Ending(section=(self.close,) if self.close else (), boundaries=boundaries)

    def read_section(self, parser: Parser) -> Waiting[None]:
        opener = yield from parser.scanner.take(*forms(self.open))
        if opener != self.open or (yield from parser.scanner.accept(self.open)):
            parser.mend("tag")
        yield from self.read_calls(parser)

    @abstractmethod
    def read_calls(self, parser: Parser) -> Waiting[None]:
        """From just after `open`: for each call, `start_call`, its arguments and `end_call`."""

    @abstractmethod
    def head_rule(self, name: str) -> str:
        """The grammar from just after `open` to the arguments of the tool with this name."""

    @abstractmethod
    def arguments_rule(self, call: CallGrammar) -> str:
        """The grammar from there up to `last_mark`, which holds the arguments to `call.schema`."""

    @property
    def last_mark(self) -> str:
        """Of one call's grammar."""
        return self.close

    def call_rule(self, lark: Lark, tool: Tool, enforced: bool) -> str:
        head, last = lark.terminal(self.head_rule(tool.name)), self.last_mark and literal(self.last_mark)
        if enforced:
            closing = last and lark.terminal(f"{GAP} {last}")
            return lark.rule(f"{head} {self.arguments_rule(CallGrammar(lark, tool))} {closing}")
        return lark.rule(f"{head} {self.free_arguments_rule(lark)}")

    def free_arguments_rule(self, lark: Lark) -> str:
        """Through `last_mark`. They must not be able to lengthen the name into that of a strict tool."""
        ends_name = f" & /{self.after_name}(?s:.*)/" if self.after_name else ""
        return lark.shortest(f"({ANY} {literal(self.last_mark)}){ends_name}") if self.last_mark else ANY

    def section_rule(self, lark: Lark, call: str, most: int | None) -> tuple[str, int | None]:
        """All after one `open`, and how often that may stand in a reply of at most so many calls."""
        return call, most if self.repeats else 1

    def reply_rule(self, reply: ReplyGrammar) -> str:
        return f"{reply.thought()} {reply.answer(self.open)}"

    def adjust(self, style: Style) -> Style:
        """Corrects what probing the template found."""
        return style

    def rewrite(self, messages: list[ChatMessage], tools: list[Json]) -> list[ChatMessage]:
        """Changes a conversation before it is fitted to the template."""
        return messages
