"""Calls that begin with their tool's name between marks. Unless a subclass says otherwise, JSON follows."""

from dataclasses import replace

from lungfish.chat.grammar import GAP, CallGrammar, Lark, head_rule, literal
from lungfish.chat.parsing.envelope import read_envelopes
from lungfish.chat.parsing.json_values import JSON, JsonReader
from lungfish.chat.parsing.marks import Ending, Head, Named
from lungfish.chat.parsing.parser import MalformedError, Parser
from lungfish.chat.parsing.prose import Outline
from lungfish.chat.parsing.scanner import Scanner, Waiting
from lungfish.chat.syntax.base import Syntax
from lungfish.messages.reply_format import ReplyFormat


class Headed(Syntax):
    head: Head
    call_close: tuple[str, ...] = ()  # After each call's arguments.
    grouped = False  # Parallel calls stand between one `open` and one `close`.
    separator = ""  # Between those.
    notation = JSON

    def outline(self, reply: ReplyFormat) -> Outline:
        outline = super().outline(reply)
        outline = replace(outline, closers=(*outline.closers, *(it for it in self.call_close if it.endswith(">"))))
        if reply.constrained:
            return outline
        first = "".join(self.head.open)
        unmarked = {first: self.read_unmarked} if first else {}
        return replace(outline, unmarked=unmarked, leading=None if unmarked else self.read_unmarked)

    def ending(self, parser: Parser) -> Ending:
        def next_call(scanner: Scanner) -> Waiting[bool]:
            yield from scanner.accept(*filter(None, [self.separator.strip()]))
            return (yield from self._call_ahead(parser, marked=self.grouped)) is not None

        return replace(super().ending(parser), call=self.call_close, next_call=next_call)

    def read_calls(self, parser: Parser) -> Waiting[None]:
        scanner = parser.scanner
        if (yield from scanner.look(scanner.accept("{", "[{"))):  # Many models have learnt this way too.
            parser.mend("notation")
            yield from read_envelopes(parser, super().ending(parser))
        else:
            yield from self._read_calls(parser, marked=True)

    def read_unmarked(self, parser: Parser) -> Waiting[None]:
        parser.mend("tag")
        return self._read_calls(parser, marked=False)

    def _read_calls(self, parser: Parser, marked: bool) -> Waiting[None]:
        ending = self.ending(parser)
        while named := (yield from self._call_ahead(parser, marked)):
            parser.start_call(named.name)
            if named.slipped:
                parser.mend("tag")
            yield from self.read_arguments(parser, ending)
            if not (yield from parser.end_call(ending)):
                return
            if self.separator and not (yield from parser.scanner.accept(self.separator.strip())):
                parser.mend("separator")
        raise MalformedError

    def _call_ahead(self, parser: Parser, marked: bool) -> Waiting[Named | None]:
        """Reads a head. Without an opener, only a tool's name and arguments tell a call from a mention of one."""
        scanner, tools = parser.scanner, parser.format.tools
        if not marked and not self.head.open and not (yield from scanner.look(scanner.accept(*tools))):
            return None
        start = scanner.position
        named = yield from self.head.read(scanner, tools)
        if named and named.name not in tools and self.head == Head():
            named = (yield from self._glued_name(parser, start)) or named
        if not named or (not marked and named.name not in tools):
            return None
        vouched = marked and self.head.close and not named.ends_unsure
        return named if vouched or (yield from scanner.look(self.arguments_ahead(parser))) else None

    def _glued_name(self, parser: Parser, start: int) -> Waiting[Named | None]:
        """Where no mark ends a name, one that is missing joins it to the first key."""
        scanner, end = parser.scanner, parser.scanner.position
        scanner.seek(start)
        name = yield from scanner.accept(*parser.format.tools)
        if name and (yield from scanner.look(self.arguments_ahead(parser))):
            return Named(name, "", slipped=True, ends_unsure=False)
        scanner.seek(end)
        return None

    def arguments_ahead(self, parser: Parser) -> Waiting[bool]:
        return bool((yield from parser.scanner.accept(self.notation.brackets[0])))

    def read_arguments(self, parser: Parser, ending: Ending) -> Waiting[None]:
        scanner, opener = parser.scanner, self.notation.brackets[0]
        if not parser.call.keys and not (yield from scanner.look(scanner.accept(opener, '"', "}"))):
            parser.mend("bracket")  # The tool takes none.
            return
        reader = JsonReader(scanner, parser.mend, self.notation, ending)
        yield from reader.arguments(parser)
        yield from reader.finish()

    def head_rule(self, name: str) -> str:
        return f"{GAP if self.head.open else ''} {head_rule(self.head, name)}"

    def arguments_rule(self, call: CallGrammar) -> str:
        return call.json(call.schema)

    @property
    def last_mark(self) -> str:
        return "".join(self.call_close[-1:]) if self.grouped else self.close

    def section_rule(self, lark: Lark, call: str, most: int | None) -> tuple[str, int | None]:
        if not self.grouped:
            return super().section_rule(lark, call, most)
        close = lark.terminal(f"{GAP} {literal(self.close)}")
        return lark.rule(f"{lark.repeated(call, self.separator, most)} {close}"), 1
