"""A reply's thoughts and text, and the places in them where calls begin."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from lungfish.chat.parsing.mentions import LOOK_BACK, Markdown, in_backticks, starts_as_word
from lungfish.chat.parsing.parser import Parser
from lungfish.chat.parsing.scanner import Sink, Waiting

Reader: TypeAlias = Callable[[Parser], Waiting[None]]

_NEWLINES = re.compile(r"[\r\n]*")
_SENTENCE_ENDS = tuple(".!?\N{IDEOGRAPHIC FULL STOP}")


@dataclass(frozen=True)
class Outline:
    """What a syntax's replies are made of. Each reader starts at its mark."""

    calls: Mapping[str, Reader] = field(default_factory=dict)  # By opener.
    unmarked: Mapping[str, Reader] = field(default_factory=dict)  # By how a call begins that has lost its opener.
    leading: Reader | None = None  # For such a call that is known only by its place: before any text, or after a call.
    closers: tuple[str, ...] = ()  # Text that begins or ends with one of these may be a damaged call.
    frames: tuple[str, ...] = ()  # Marks between the parts of a reply.
    # Where a header says what each part is, reads one. True if a thought follows, whose space is all its own.
    read_header: Callable[[Parser], Waiting[bool]] | None = None


class _Spaced:
    """Holds space back until text follows it. Space next to a mark is the template's, which will write it again."""

    def __init__(self, sink: Sink, holds: bool) -> None:
        self.begun = False
        self._sink = sink
        self._holds = holds
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if solid := text.rstrip():
            self._held.append(solid)
            self.flush()
            self.begun = True
        self._held.append(text[len(solid) :])
        if self.begun and not self._holds:
            self.flush()

    def flush(self) -> None:
        if held := "".join(self._held):
            self._sink(held)
        self.drop()

    def drop(self) -> None:
        self._held = []


class Prose:
    def __init__(self, parser: Parser, outline: Outline) -> None:
        self._parser = parser
        self._scanner = parser.scanner
        self._outline = outline
        reply = parser.format
        self._thought = reply.thought
        self._thought_marks: tuple[str, ...] = (
            (reply.thought.open, reply.thought.close) if reply.thought and not outline.read_header else ()
        )
        self._readers: Mapping[str, Reader] = {**outline.unmarked, **outline.calls} if reply.tools else {}
        self._marks = (*self._readers, *self._thought_marks, *outline.frames)
        self._text = _Spaced(parser.write_text, holds=bool(reply.tools))
        self._markdown = Markdown()
        self._has_bare_opener = False  # One that began no call, and that no sentence speaks of.
        self._speaks_of_thoughts = False

    def read(self) -> Waiting[None]:
        reply = self._parser.format
        if reply.stage == "answering" or not reply.syntax:
            self._text.begun = True
        elif reply.stage == "opened":
            yield from self._read_thought()
        elif self._outline.read_header:
            yield from self._read_frame()
        while (yield from self._read_part()):
            pass
        self._text.flush()

    def _read_part(self) -> Waiting[bool]:
        """Text, and what the mark after it begins. False at the reply's end."""
        parser, scanner, outline, marks = self._parser, self._scanner, self._outline, self._marks
        if not self._text.begun or scanner.position == self._after_call():
            space = yield from scanner.space()
            self._text.write("" if parser.completed else space)
            self._markdown.add(space)
            if parser.format.tools and outline.leading and (yield from parser.attempt(outline.leading(parser))):
                self._text.drop()
                return True
            if parser.format.structured and not (yield from scanner.ahead(*marks)):
                marks = ()  # Its strings may spell any mark.
        start = scanner.position
        mark = yield from scanner.until(marks, self._text.write)
        at = scanner.position - len(mark or "")
        text = scanner.text(start, at)
        self._markdown.add(text)
        if self._was_meant_as_call(text):
            parser.lose_call()
        if mark and (yield from self._act_on(mark, at)):
            self._markdown.end_part()
        elif mark:
            scanner.seek(at + len(mark))
            self._text.write(mark)
            self._markdown.add(mark)
        return bool(mark)

    def _was_meant_as_call(self, text: str) -> bool:
        """Or as the rest of one."""
        closers, parser = self._outline.closers, self._parser
        closed = (text.rstrip().endswith(closers) or text.startswith(closers)) and not self._markdown.in_code
        if self._has_bare_opener:
            return closed or parser.names_tool(text[:LOOK_BACK])
        return closed and (parser.completed > 0 or parser.names_tool(text))

    def _after_call(self) -> int | None:
        return self._parser.last_call_end if self._parser.completed else None

    def _act_on(self, mark: str, at: int) -> Waiting[bool]:
        """False if the mark is only text."""
        scanner, markdown = self._scanner, self._markdown
        after = yield from scanner.peek()
        if after == "`" and in_backticks(markdown.line):
            return False
        if mark in self._readers:
            return (yield from self._read_calls(mark, at))
        if mark in self._outline.frames:
            if markdown.fenced and self._outline.read_header and self._thought and mark != self._thought.close:
                return False  # A real header follows the end of a message.
            scanner.seek(at)
            yield from self._read_frame()
            return True
        if self._speaks_of_thoughts or self._is_mention(mark, after):
            self._speaks_of_thoughts = "|" not in mark
            return False
        if not self._text.begun:
            self._text.drop()
        if mark == self._thought_marks[0]:
            yield from self._read_thought()
        elif not self._text.begun:
            yield from scanner.collect(_NEWLINES)
        return True

    def _is_mention(self, mark: str, after: str) -> bool:
        """Of a thought's mark. People do not write about a tag with a bar in it without quoting it."""
        line = self._markdown.line
        if self._markdown.in_code or "|" in mark:
            return self._markdown.in_code or (starts_as_word(line) and not line.endswith(" "))
        if not line.strip():
            return self._text.begun and after == " "
        opens = mark == self._thought_marks[0]
        return starts_as_word(line) or (opens and after != "\n" and not line.endswith(_SENTENCE_ENDS))

    def _read_calls(self, mark: str, at: int) -> Waiting[bool]:
        parser, scanner, markdown = self._parser, self._scanner, self._markdown
        marked, spoken = mark in self._outline.calls, bool(markdown.line.strip()) and starts_as_word(markdown.line)
        shown = markdown.in_code and not parser.format.constrained
        if (shown or not marked) and not scanner.may_reread:
            return False
        scanner.seek(at)
        # Code shows an example, unless the model has forgotten to end it, or its whole answer is a call in a fence.
        fence = ("```",) if markdown.fenced and not markdown.has_prose else ()
        if shown and not (yield from scanner.look(self._ends_turn_with_calls(parser.rehearsal(), *fence))):
            return False
        if (yield from parser.attempt(self._readers[mark](parser), listed_only=spoken)):
            self._text.drop()
            return True
        follows_call = (
            parser.completed and at - parser.last_call_end < 4 and not scanner.text(parser.last_call_end).strip()
        )
        scanner.seek(at + len(mark))
        yield from scanner.space()
        if follows_call and not (yield from scanner.peek()) and not scanner.at_cut:
            return True  # It stands for the last call's closer.
        if marked and not spoken:
            self._has_bare_opener = True
            if parser.completed or parser.names_tool(markdown.line):
                parser.lose_call()
        return False

    def _read_frame(self) -> Waiting[None]:
        if not self._outline.read_header:
            yield from self._scanner.take(*self._outline.frames)
        elif (yield from self._outline.read_header(self._parser)):
            yield from self._read_thought()

    def _read_thought(self) -> Waiting[None]:
        """From just after its opener."""
        assert self._thought
        parser, scanner, outline = self._parser, self._scanner, self._outline
        thought = _Spaced(parser.write_thought, holds=not outline.read_header)
        if not outline.read_header:
            yield from scanner.accept(self._thought.open)
            yield from scanner.space()
        # To a grammar all is a thought until its closer, so it has checked no call or answer in there.
        frames, openers = ((), ()) if parser.format.constrained else (outline.frames, tuple(self._readers))
        ends = (self._thought.close, *frames)
        start = scanner.position
        while mark := (yield from scanner.until((*ends, *openers), thought.write)):
            at = scanner.position - len(mark)
            line = scanner.text(max(start, at - LOOK_BACK), at).rpartition("\n")[2]
            if in_backticks(line) and not parser.format.constrained and (yield from scanner.peek()) == "`":
                thought.write(mark)
                continue
            if mark not in openers:
                break
            scanner.seek(at)
            rehearsal = parser.rehearsal(self._thought.close)
            if scanner.may_reread and (yield from self._ends_turn_with_calls(rehearsal, *rehearsal.limit)):
                scanner.seek(at)
                return
            scanner.seek(max(rehearsal.last_call_end, at + len(mark)))
            thought.write(scanner.text(at))
            openers = () if rehearsal.failed else openers  # A further call may be a part of that one.
        if not mark or outline.read_header:
            thought.flush()
        if mark and mark in outline.frames:
            scanner.seek(scanner.position - len(mark))
        else:
            yield from scanner.collect(_NEWLINES)

    def _ends_turn_with_calls(self, rehearsal: Parser, *closers: str) -> Waiting[bool]:
        """Calls in a thought or in code are meant if nothing but its closer follows them."""
        scanner = self._scanner
        while (mark := (yield from scanner.ahead(*self._readers))) and not rehearsal.failed:
            if not (yield from rehearsal.attempt(self._readers[mark](rehearsal))):
                return False
            yield from scanner.space()
        while (yield from scanner.take(*closers, *self._outline.frames)):
            yield from scanner.space()
        return rehearsal.all_calls_complete and not (yield from scanner.peek()) and not scanner.at_cut
