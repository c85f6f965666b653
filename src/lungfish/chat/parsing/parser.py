"""The calls of one reply as events, and the verdict on each: as written, mended or malformed."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from lungfish.chat.events import CallArguments, CallEnded, CallStarted, Event, Slip, Text, Thought
from lungfish.chat.parsing.marks import PLAIN_NAME, Closed, Ending
from lungfish.chat.parsing.scanner import Scanner, Sink, Waiting, discard
from lungfish.chat.schema import Schema, to_json
from lungfish.messages.reply_format import ReplyFormat, Signature


class MalformedError(Exception):
    """The text has no reading here, or more than one."""


class NoMoreCallsError(Exception):
    """The one call that the client allows is complete."""


@dataclass
class Call:
    """The call that is open."""

    schema: Schema
    enforced: bool  # By a grammar.
    keys: Collection[str]  # Those that the schema lists.
    values: dict[str, str] = field(default_factory=dict)  # By key, as JSON.
    awaited: set[str] = field(default_factory=set)

    def lacks(self, key: str) -> bool:
        """Whether the tool takes this argument, and it has not been given."""
        return key not in self.values and (key in self.keys or not self.keys)


class Parser:
    """A call is `start_call`, `argument` for each of them, and `end_call`, all inside `attempt`."""

    def __init__(self, scanner: Scanner, reply_format: ReplyFormat, emit: Callable[[Event], None]) -> None:
        self.scanner = scanner
        self.format = reply_format
        self.limit: tuple[str, ...] = ()  # Marks that end the text, for a rehearsal.
        self.completed = 0
        self.failed = False  # A call was malformed. Nobody knows where it ends, so none can start after it.
        self.last_call_end = 0
        self._emit = emit
        self._call: Call | None = None
        self._slips: dict[Slip, None] = {}
        self._lost = self._listed_only = False

    @property
    def call(self) -> Call:
        assert self._call
        return self._call

    @property
    def all_calls_complete(self) -> bool:
        return self.completed > 0 and not self.failed and not self._lost

    @property
    def has_mended(self) -> bool:
        """In the call that is being read."""
        return bool(self._slips)

    @property
    def may_wait(self) -> bool:
        """Whether a doubt may be held until the reply's end."""
        return not self.limit and self.scanner.may_reread

    @functools.cached_property
    def all_keys(self) -> frozenset[str]:
        """Of any tool's arguments."""
        return frozenset(key for tool in self.format.tools.values() for key in Schema.of(tool.parameters).keys)

    def names_tool(self, text: str) -> bool:
        return any(name in text for name in self.format.tools)

    def rehearsal(self, *limit: str) -> "Parser":
        """A parser of the same text whose events go nowhere."""
        rehearsal = Parser(self.scanner, self.format.model_copy(update={"parallel_calls": True}), discard)
        rehearsal.limit = limit
        return rehearsal

    def write_text(self, text: str) -> None:
        self._emit(Text(text))

    def write_thought(self, text: str) -> None:
        self._emit(Thought(text))

    def attempt(self, reading: Waiting[None], listed_only: bool = False) -> Waiting[bool]:
        """Whether that started a call, perhaps only of a tool in the request. If not, it has read nothing."""
        start, completed, self._listed_only = self.scanner.position, self.completed, listed_only
        try:
            yield from reading
        except MalformedError:
            if self._call:
                self._emit(CallEnded(complete=False))
                self._call, self.failed = None, True
                return True
            self._lost |= self.completed > completed
            self.scanner.seek(max(start, self.last_call_end))
        finally:
            self._slips = {}
        return self.completed > completed

    def if_closed(self, close: str, read: Callable[["Parser"], Waiting[None]]) -> Waiting[None]:
        """Reads calls that have no opener, once it is known that this mark follows them."""
        start, rehearsal = self.scanner.position, self.rehearsal(*self.limit)
        yield from rehearsal.attempt(read(rehearsal))
        if not rehearsal.all_calls_complete or not self.scanner.text(start).endswith(close):
            raise MalformedError
        self.scanner.seek(start)
        self.mend("tag")
        yield from read(self)

    def lose_call(self) -> None:
        """Some text was meant as a call, so the others are not all that the model wants done."""
        self._lost = True

    def mend(self, slip: Slip) -> None:
        self._slips[slip] = None

    def await_argument(self, key: str) -> None:
        """Unless it is given later, what was read as part of a value may have been this argument."""
        self.call.awaited.add(key)

    def start_call(self, name: str) -> None:
        may_be_unlisted = not self._listed_only and not self.scanner.at_cut and PLAIN_NAME.fullmatch(name)
        if self.failed or not (name in self.format.tools or may_be_unlisted):
            raise MalformedError
        signature = self.format.tools.get(name, Signature(parameters={}))
        schema = Schema.of(signature.parameters)
        self._call = Call(schema, signature.enforced, schema.keys)
        self._emit(CallStarted(name))
        self._write_arguments("{")

    def argument(self, key: str, read_value: Callable[[Sink], Waiting[None]]) -> Waiting[None]:
        """`read_value` writes JSON."""
        values, pieces = self.call.values, list[str]()
        if key in values:
            yield from read_value(pieces.append)
            if "".join(pieces) != values[key]:
                raise MalformedError
            self.mend("repeated argument")
            return

        def write(text: str) -> None:
            pieces.append(text)
            self._write_arguments(text)

        self._write_arguments(f"{', ' if values else ''}{to_json(key)}: ")
        values[key] = ""
        yield from read_value(write)
        values[key] = "".join(pieces)

    def end_call(self, ending: Ending | None) -> Waiting[bool]:
        """Whether another call of the same section follows. Only this writes the arguments' closing brace."""
        call, closed = self.call, (yield from ending.read(self.scanner)) if ending else Closed((), True, "call")
        if ending and not (closed.exact and (closed.marks or closed.follows != "text")):
            yield from self._check_end(ending, closed)
        if not closed.exact:
            self.mend("tag")
        if self._slips:
            call.awaited.update(call.schema.required)
        if not call.awaited <= call.values.keys():
            raise MalformedError
        self._write_arguments("}")
        self._emit(CallEnded(complete=True, mended=tuple(self._slips)))
        self._call, self._slips, self.last_call_end = None, {}, self.scanner.position
        self.completed += 1
        if not self.format.parallel_calls:
            raise NoMoreCallsError
        return closed.follows == "call"

    def _check_end(self, ending: Ending, closed: Closed) -> Waiting[None]:
        """No mark vouches for the call's end, so what follows must not be the rest of it."""
        scanner, start = self.scanner, self.scanner.position
        if closed.exact and not self._slips and (yield from scanner.look(self._sentence_follows())):
            return
        if closed.follows in ("text", "end"):
            closers = (*ending.marks, "}")
            found = yield from scanner.until((*closers, *ending.boundaries, *self.limit))
            doubtful = found in closers or (not found and scanner.at_cut and not closed.exact)
            scanner.seek(start)
            if doubtful:
                raise MalformedError

    def _sentence_follows(self) -> Waiting[bool]:
        return bool((yield from self.scanner.space())) and (yield from self.scanner.peek()).isalpha()

    def _write_arguments(self, text: str) -> None:
        self._emit(CallArguments(text))
