"""A call that is one JSON object, with its name and its arguments as members."""

from dataclasses import replace

from lungfish.chat.parsing.json_values import JsonReader, parse_value
from lungfish.chat.parsing.marks import Ending
from lungfish.chat.parsing.parser import MalformedError, Parser
from lungfish.chat.parsing.scanner import Scanner, Waiting, discard, result
from lungfish.chat.schema import Schema

_ARGUMENTS = ("arguments", "parameters", "args")
_WRAPPERS = {"[": "]", "```json": "```", "```": "```"}
_IGNORED = ("id", "type")
_AN_OBJECT = Schema.of({"type": "object"})


class Envelope:
    """`unmarked`: no opener says that this is a call, so it is one only if nothing else can be meant."""

    def __init__(self, parser: Parser, ending: Ending, unmarked: bool = False) -> None:
        self._parser = parser
        self._scanner = parser.scanner
        self._ending = ending
        self._unmarked = unmarked
        self._json = JsonReader(parser.scanner, parser.mend, ending=ending)
        self._name: str | None = None
        self._early: str | None = None  # Arguments that came before the name, as JSON.
        self._started = False

    def read(self) -> Waiting[bool]:
        """Whether another call of the same section follows."""
        keys = ("name", *_ARGUMENTS, *_IGNORED)
        yield from self._json.members(self._member, keys, opener_optional=not self._unmarked)
        yield from self._json.finish()
        if not self._started:
            self._start(self._name)
            if self._early is not None:
                self._replay(self._early)
        return (yield from self._parser.end_call(self._ending))

    def _member(self, key: str) -> Waiting[None]:
        if key == "name" and self._name is None:
            self._name = yield from self._json.string()
            if self._unmarked and self._name not in self._parser.format.tools:
                raise MalformedError
        elif key in _ARGUMENTS and not self._started and self._early is None:
            yield from self._arguments()
        elif key in _IGNORED:
            yield from self._json.value(discard)
        else:
            if not self._started and not self._unmarked:
                self._start(self._name)
            raise MalformedError

    def _arguments(self) -> Waiting[None]:
        scanner, pieces = self._scanner, list[str]()
        if self._name is None:  # Nothing can be streamed before the name.
            yield from self._json.argument(_AN_OBJECT, pieces.append)
            self._early = "".join(pieces)
            return
        self._parser.start_call(self._name)
        self._started = True
        yield from scanner.space()
        if (yield from scanner.take("null")):
            return
        if (yield from scanner.ahead('"{')):
            self._replay(parse_value((yield from self._json.string()), _AN_OBJECT, self._parser.mend))
        else:
            yield from self._json.arguments(self._parser, outer_braces=1)

    def _start(self, name: str | None) -> None:
        tools = self._parser.format.tools
        lacks_arguments = self._early is None and name in tools and Schema.of(tools[name].parameters).keys
        if not name or (lacks_arguments and (self._unmarked or self._parser.has_mended)):
            raise MalformedError
        self._parser.start_call(name)
        self._started = True

    def _replay(self, arguments: str) -> None:
        if not arguments.startswith("{"):
            raise MalformedError
        result(JsonReader(Scanner.of(arguments), self._parser.mend).arguments(self._parser))


def read_envelopes(parser: Parser, ending: Ending) -> Waiting[None]:
    """One or more, with commas between them. Models also put them in a list, a fence or a second pair of braces."""
    scanner = parser.scanner
    if wrapper := (yield from scanner.accept(*_WRAPPERS)):
        parser.mend("notation")
        ending = replace(ending, section=(_WRAPPERS[wrapper], *ending.section), next_call=next_envelope)
    elif (yield from scanner.look(scanner.accept("{{"))):
        parser.mend("bracket")
        yield from scanner.accept("{")
    while (yield from Envelope(parser, ending).read()):
        yield from parser.scanner.accept(",", ";")


def next_envelope(scanner: Scanner) -> Waiting[bool]:
    yield from scanner.accept(",", ";")
    return bool((yield from scanner.accept("{")) and (yield from scanner.accept('"name"', '"type"', '"arguments"')))
