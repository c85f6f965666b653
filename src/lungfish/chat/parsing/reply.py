"""A whole reply: perhaps a thought, then text and calls."""

import re
from collections.abc import Callable

from lungfish.chat.events import CallEnded, Event, Text, Thought
from lungfish.chat.parsing.calls import XML_FUNCTION, Call
from lungfish.chat.parsing.scanner import MalformedError, Scanner, Sink, Waiting
from lungfish.messages.reply_format import CallMarkers, ReplyFormat, ThoughtMarkers

_NEWLINES = re.compile(r"[\r\n]*")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_HEADER_STARTS = ("<|start|>", "<|channel|>", "to=")


class _Spaced:
    """Holds space back until text follows it. Space next to a marker is the template's, which will write it again."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if solid := text.rstrip():
            self._held.append(solid)
            self.flush()
        self._held.append(text[len(solid) :])

    def flush(self) -> None:
        if held := self.withdraw():
            self._sink(held)

    def withdraw(self) -> str:
        held, self._held = "".join(self._held), []
        return held


class Reply:
    def __init__(self, scanner: Scanner, reply_format: ReplyFormat, emit: Callable[[Event], None]) -> None:
        self._scanner = scanner
        self._format = reply_format
        self._emit = emit

    def read(self) -> Waiting[None]:
        """Returns at the end of the text, or after the one call that the client allows."""
        calls = self._format.calls
        if calls and calls.syntax == "harmony":
            return (yield from self._channels(calls))
        if self._format.drops_first_space:
            yield from self._scanner.take(" ")
        if self._format.thought and self._format.begins_in != "answer":
            yield from self._thought(self._format.thought)
        if calls and self._format.tools:
            yield from self._text_and_calls(calls)
        else:
            yield from self._scanner.until((), self._text)
        return None

    def _text(self, text: str) -> None:
        self._emit(Text(text))

    def _think(self, text: str) -> None:
        self._emit(Thought(text))

    def _thought(self, markers: ThoughtMarkers) -> Waiting[None]:
        space = yield from self._scanner.space()
        if not (yield from self._scanner.take(markers.open)) and self._format.begins_in != "thought":
            self._scanner.unread = space + self._scanner.unread
            return
        yield from self._scanner.space()
        thought, calls = _Spaced(self._think), self._format.calls
        openers = (calls.open,) if calls and calls.close and self._format.tools else ()
        while (found := (yield from self._scanner.until((markers.close, *openers), thought.write))) in openers:
            assert calls
            written = yield from self._calls_in_thought(calls, markers.close)
            ends_turn = not (yield from self._scanner.peek()) and not self._scanner.cut_off
            if ends_turn and written.rstrip().endswith(calls.close):
                self._scanner.unread = written  # The model has only forgotten to close its thought.
                return
            thought.write(written)
        if not found:
            thought.flush()
        yield from self._scanner.collect(_NEWLINES)

    def _calls_in_thought(self, calls: CallMarkers, thought_close: str) -> Waiting[str]:
        """Their text, from the opener that has just been read. Only what follows tells whether they are meant."""
        scanner, pieces = self._scanner, [calls.open]
        while (closer := (yield from scanner.until((calls.close, thought_close), pieces.append))) == calls.close:
            pieces += [calls.close, (yield from scanner.space())]
            if not (yield from scanner.ahead(calls.open)):
                return "".join(pieces)
        scanner.unread = (closer or "") + scanner.unread
        return "".join(pieces)

    def _text_and_calls(self, markers: CallMarkers) -> Waiting[None]:
        scanner, text = self._scanner, _Spaced(self._text)
        openers: tuple[str, ...] = (markers.open,)
        if markers.syntax == "xml" and not any(tool.enforced for tool in self._format.tools.values()):
            openers += (XML_FUNCTION,)  # Qwen3-Coder is known to leave out the outer tag.
        if self._format.structured or markers.syntax == "bare_json":
            text.write((yield from scanner.space()))
            openers = openers if (yield from scanner.ahead(*openers)) else ()
        while opener := (yield from scanner.until(openers, text.write)):
            scanner.record = [opener]
            call, space = Call(scanner, markers, self._format.tools, self._emit), text.withdraw()
            try:
                yield from call.read(opener)
            except MalformedError:
                if call.started:
                    self._emit(CallEnded(complete=False))
                else:
                    text.write(space + "".join(scanner.record))
                scanner.record = None
                continue
            scanner.record = None
            if not self._format.parallel_calls:
                return
            yield from scanner.space()
        text.flush()

    def _channels(self, markers: CallMarkers) -> Waiting[None]:
        """gpt-oss writes a series of messages, each with a header that says what it is."""
        scanner = self._scanner
        header = "" if self._format.begins_in == "answer" else (yield from self._header())
        while True:
            recipient = _RECIPIENT.search(header)
            if recipient and self._format.tools:
                call = Call(scanner, markers, self._format.tools, self._emit)
                try:
                    yield from call.read_arguments(recipient[1])
                except MalformedError:
                    self._emit(CallEnded(complete=False) if call.started else Text(header))
                    yield from scanner.until((markers.close,), self._text)
                if not self._format.parallel_calls:
                    return
            elif "<|channel|>analysis" in header:
                yield from scanner.until(("<|end|>",), self._think)
            else:
                yield from scanner.until(() if self._format.structured else ("<|end|>",), self._text)
            if not (yield from scanner.peek()):
                return
            header = yield from self._header()

    def _header(self) -> Waiting[str]:
        """What has no header, or only part of one, is passed on as text."""
        pieces = [(yield from self._scanner.space())]
        if (yield from self._scanner.ahead(*_HEADER_STARTS)):
            if (yield from self._scanner.until(("<|message|>",), pieces.append)):
                return "".join(pieces)
            if self._scanner.cut_off and not _RECIPIENT.search("".join(pieces)):
                return ""
        self._text("".join(pieces))
        return ""
