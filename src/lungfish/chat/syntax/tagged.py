"""Calls whose arguments each stand between tags, where only the schema tells a string from anything else."""

import functools

from lungfish.chat.grammar import CallGrammar, head_rule, literal
from lungfish.chat.parsing.json_values import parse_value
from lungfish.chat.parsing.marks import Ending, Head, Named
from lungfish.chat.parsing.parser import MalformedError, Parser
from lungfish.chat.parsing.raw_value import RawValue, Tags
from lungfish.chat.parsing.scanner import Sink, Waiting
from lungfish.chat.parsing.strings import escaping
from lungfish.chat.schema import ALL_TYPES, Schema, to_json, typed
from lungfish.chat.syntax.headed import Headed


class Tagged(Headed):
    argument: Head
    argument_close: str  # In which {} stands for the key.
    pad = ""  # What the template writes on either side of a value.
    gap = ""  # And between two tags.
    string_attribute = ""  # What `argument`'s attribute says of a string.

    def arguments_ahead(self, parser: Parser) -> Waiting[bool]:
        scanner = parser.scanner
        if (yield from scanner.accept(*self.call_close, self.close, *self.argument.open[:1])):
            return True
        return (yield from self.argument.read(scanner, parser.all_keys)) is not None

    def read_arguments(self, parser: Parser, ending: Ending) -> Waiting[None]:
        scanner = parser.scanner
        if (yield from scanner.look(scanner.accept("{"))):
            parser.mend("notation")
            yield from super().read_arguments(parser, ending)
            return
        others = tuple(dict.fromkeys([self.open, *self.head.open[:1], *self._inner_tags]))
        tags = Tags(self.argument, self.argument_close, self.pad, self.gap, ending, others, self._call_start)
        while named := (yield from self.argument.read(scanner, parser.call.keys)):
            if scanner.text(scanner.position - len(self.open)) == self.open:
                raise MalformedError  # Where a key is its tag's name, this too looks like one.
            yield from parser.argument(named.name, functools.partial(self._read_value, parser, tags, named))

    @property
    def _inner_tags(self) -> list[str]:
        return [it for it in self.argument.close if len(it) > 1]

    def _call_start(self, parser: Parser) -> Waiting[Named | None]:
        """Reads the start of a call as the template writes it, if that comes next."""
        scanner, start = parser.scanner, parser.scanner.position
        if (yield from scanner.accept(self.open)) or self.head.open:
            named = yield from self.head.read(scanner, parser.format.tools)
            if named and not named.slipped and (yield from scanner.look(self.arguments_ahead(parser))):
                return named
        scanner.seek(start)
        return None

    def _read_value(self, parser: Parser, tags: Tags, named: Named, sink: Sink) -> Waiting[None]:
        scanner, call, key = parser.scanner, parser.call, named.name
        mended = not call.enforced and (yield from self._read_up_to_value(parser, named))
        if self.pad and not call.enforced and (yield from scanner.ahead("\r" + self.pad)):
            raise MalformedError  # Nothing says which of its carriage returns are the value's.
        if self.pad:
            yield from scanner.take(self.pad, *(() if call.enforced else (" " + self.pad,)))
        schema, pieces = self._schema(parser, named), list[str]()
        is_json = (call.enforced and not schema.plain_string) or self._is_declared_json(parser, named)
        if is_json or schema.types - {"null"} != {"string"}:
            value = RawValue(parser, tags, key, pieces.append, mended)
            try:
                yield from value.read()
            except MalformedError:
                sink(to_json("".join(pieces)))
                raise
            text = "".join(pieces)
            if named.ends_unsure and typed(text, schema.types) == to_json(text):
                raise MalformedError  # The rest of its head may be in it.
            sink(self.decode(parser, text, schema, is_json, value.mentions_tags))
            return
        closer = self.argument_close.replace("{}", key)
        nulls = [word + pad + closer for word in ("null", "None") for pad in (self.pad, "") if "null" in schema.types]
        if not (named.attribute and not call.enforced) and (yield from scanner.ahead(*nulls)):
            yield from RawValue(parser, tags, key, pieces.append, mended).read()
            text = "".join(pieces)
            sink("null" if text in ("null", "None") else to_json(text))
            return
        sink('"')
        yield from RawValue(parser, tags, key, escaping(sink), mended).read()
        sink('"')

    def _read_up_to_value(self, parser: Parser, named: Named) -> Waiting[bool]:
        """Reads a tag that has been doubled. Says whether there was one."""
        scanner, start, last = parser.scanner, parser.scanner.position, self.argument.close[-1]
        closers = {self.argument_close.replace("{}", key) for key in parser.call.values}
        earlier = closers - {self.argument_close.replace("{}", named.name)}
        if parser.has_mended and (yield from scanner.ahead("".join(self.head.close) or self.open, *earlier)):
            raise MalformedError  # What was missing has turned up.
        if named.slipped:
            parser.mend("tag")
        if named.ends_unsure:
            yield from scanner.take(*filter(None, [self.gap * (not self.pad and len(last) > 1)]))
            following = yield from scanner.peek()
            if following != self.pad if self.pad else following in tuple("<>\"'= \n"):
                raise MalformedError
            return False
        if self.argument.attribute and (yield from scanner.ahead("".join(self.argument.attribute), '"' + last)):
            raise MalformedError
        again = yield from self.argument.read(scanner, parser.call.keys)
        may_nest = "{}" in self.argument_close and self._schema(parser, named).types & {"object", "array"}
        if not again or again.slipped or again.name != named.name or may_nest:
            scanner.seek(start)
            if not ((len(last) > 1 or self.pad) and (yield from scanner.ahead(last + self.pad))):
                return False
            yield from scanner.take(last)
        parser.mend("tag")
        return True

    def _schema(self, parser: Parser, named: Named) -> Schema:
        """An attribute settles what the tool's schema leaves open."""
        call = parser.call
        schema = call.schema.member(named.name)
        if call.enforced or not named.attribute:
            return schema
        if named.attribute == self.string_attribute:
            return schema.part({"type": "string"}) if "string" in schema.types else schema
        return schema if named.name in call.keys else schema.part({})

    def _is_declared_json(self, parser: Parser, named: Named) -> bool:
        return not parser.call.enforced and named.attribute not in ("", self.string_attribute)

    def decode(self, parser: Parser, text: str, schema: Schema, is_json: bool, mentions_tags: bool) -> str:
        """A value that may not be a string, as JSON. `is_json`: even a string stands in quotes."""
        if is_json and (
            exact := typed(text, ALL_TYPES if parser.call.enforced else schema.types | {"null"})
        ) != to_json(text):
            return exact
        value = parse_value(text, schema, parser.mend)
        if mentions_tags and value.startswith('"') and "string" not in schema.types:
            raise MalformedError
        return value

    def arguments_rule(self, call: CallGrammar) -> str:
        arguments = call.tagged(self.argument_rule, self.argument_close, self.pad, self.gap)
        closers = () if self.grouped else self.call_close
        return " ".join([self.gap and literal(self.gap), arguments, *map(literal, closers)])

    def argument_rule(self, key: str) -> str:
        """Up to the value."""
        return f"{head_rule(self.argument, key)} {self.pad and literal(self.pad)}"
