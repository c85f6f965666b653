"""The reply syntaxes: how each family of models writes its tool calls.

To add one, put a subclass of `Syntax` in a new module of this package. Nothing else names it. `hermes.py` has JSON
arguments, and `glm.py` tagged ones. The front imports these modules, so they must not import jinja2, transformers,
llguidance or MLX.
"""

import importlib
import pkgutil
import re
from abc import ABC, abstractmethod
from typing import Self

from lungfish.chat.grammar import ANY, GAP, CallGrammar, Lark, ReplyGrammar, literal
from lungfish.chat.parser import Parser, Waiting
from lungfish.chat.style import ChatMessage, Style
from lungfish.message import Json
from lungfish.messages.conversation import Tool
from lungfish.messages.reply_format import ThoughtMarkers


class Syntax(ABC):
    """A subclass sets `pattern` and its markers, and writes the abstract methods. A rule is in llguidance's Lark."""

    pattern: str  # A regular expression for how its templates render the call probe(key="V0").
    open: str  # The marker before a call. With none, override `read_reply` and `reply_rule`.
    close: str  # The marker after it, or empty.
    inner_markers: tuple[str, ...] = ()  # All between those two. A grammar forbids special tokens not listed here.
    stop_tokens: tuple[str, ...] = ()  # Tokens that end a turn of calls.
    reserved: tuple[str, ...] = ()  # Markers that templates look for in a message, and so are hidden in users' text.
    thought: ThoughtMarkers | None = None  # Markers to look for in every template, besides the common ones.
    after_name = ""  # If `head_rule` ends on the name: a character class for what may follow it.
    native = True  # The template is given the tools.
    rank = 0  # Lower ranks are tried first, and equal ones in the order of their names.

    def __init__(self, variant: str = "") -> None:
        self.variant = variant  # All that the front is told of what `recognise` found.

    @classmethod
    def name(cls) -> str:
        return f"{cls.__module__}.{cls.__name__}"

    @classmethod
    def recognise(cls, sample: str) -> Self | None:
        """`sample` is a tool loop as the template renders it, if that shows a tool's description and result."""
        return cls() if re.search(cls.pattern, sample) else None

    @abstractmethod
    def read_call(self, parser: Parser) -> Waiting[None]:
        """From just after `open`: `start_call`, the arguments but for their closing brace, and `end_call`."""

    @abstractmethod
    def head_rule(self, name: str) -> str:
        """The grammar from just after `open` to the arguments of the tool with this name."""

    @abstractmethod
    def arguments_rule(self, call: CallGrammar) -> str:
        """The grammar from there up to `close`, which holds the arguments to `call.schema`."""

    def call_rule(self, lark: Lark, tool: Tool, enforced: bool) -> str:
        head, close = lark.terminal(self.head_rule(tool.name)), self.close and literal(self.close)
        if enforced:
            return lark.rule(f"{head} {self.arguments_rule(CallGrammar(lark, tool))} {close and f'{GAP} {close}'}")
        # Free arguments must not be able to lengthen the name into that of a strict tool.
        ends_name = f" & /{self.after_name}(?s:.*)/" if self.after_name else ""
        return lark.rule(f"{head} {lark.shortest(f'({ANY} {close}){ends_name}') if close else ANY}")

    def read_reply(self, parser: Parser) -> Waiting[None]:
        """Override this and `reply_rule` if a reply is not a thought followed by text and calls."""
        yield from parser.thought(self.open, self.close)
        yield from parser.answer({self.open: self.read_call})

    def reply_rule(self, reply: ReplyGrammar) -> str:
        return f"{reply.thought()} {reply.answer(self.open)}"

    def adjust(self, style: Style) -> Style:
        """Corrects what probing the template found."""
        return style

    def rewrite(self, messages: list[ChatMessage], tools: list[Json]) -> list[ChatMessage]:
        """Changes a conversation before it is fitted to the template."""
        return messages


def find_syntaxes() -> dict[str, type[Syntax]]:
    """By name, in the order in which they are tried."""
    modules = [importlib.import_module(f"{__name__}.{it.name}") for it in pkgutil.iter_modules(__path__)]
    classes = [it for module in modules for it in vars(module).values() if isinstance(it, type)]
    syntaxes = [it for it in classes if issubclass(it, Syntax) and it is not Syntax]
    return {it.name(): it for it in sorted(syntaxes, key=lambda it: (it.rank, it.name()))}


SYNTAXES = find_syntaxes()
