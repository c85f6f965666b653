"""Finds the end of a value that stands between tags, where nothing is escaped.

A tag in it may be a part of the text, or the template's after a slip. The value ends at its own closer: one that
pairs with no tag inside it, and that the template's next tag follows. Any other place where it could end is a doubt,
from which the text is held back. Its own closer, further on, overrules every doubt. Otherwise the reply's end leaves
the first, unless the value also mentions tags: such a value is never mended.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from lungfish.chat.parsing.marks import Closed, Ending, Head, Named, forms
from lungfish.chat.parsing.mentions import LOOK_BACK, stands_as_word
from lungfish.chat.parsing.parser import MalformedError, Parser
from lungfish.chat.parsing.scanner import Sink, Waiting
from lungfish.chat.schema import typed

_CLOSING_TAG = re.compile(r"</([^<>\s]*)>?\s*\Z")
_LINE = re.compile(r"[^\n]*")


@dataclass(frozen=True)
class Tags:
    head: Head  # Of an argument.
    closer: str  # In which {} stands for the key.
    pad: str  # What the template writes on either side of a value.
    gap: str  # And between two tags.
    ending: Ending
    others: tuple[str, ...]  # Every other tag of the syntax.
    read_call_start: Callable[[Parser], Waiting[Named | None]]


class _End(NamedTuple):
    at: int
    resume: int
    ends_call: bool
    strip: str  # The template's space at the end of the value.
    slipped: bool = False
    sound: bool = True  # Whether it may be taken if nothing overrules it.
    firm: bool = False  # As the template writes it, in a value that mentions no tag.
    disputed: bool = False  # What follows may be a damaged call, whose tags must not be taken for the value's.


class RawValue:
    def __init__(self, parser: Parser, tags: Tags, key: str, sink: Sink, mended: bool) -> None:
        self.mentions_tags = False
        self._parser = parser
        self._scanner = parser.scanner
        self._tags = tags
        self._key = key
        self._sink = sink
        self._mended = mended
        self._closer = tags.closer.replace("{}", key)
        self._invented = {f"</{key}>", "</param>", "</parameters>"} - {
            self._closer
        }  # Models end a value with these too.
        wrong = (*sorted(self._invented), *(it for it in tags.head.close if it.startswith("</")))
        openers = (tags.head.open[0], "".join([*tags.head.open, key, *tags.head.close]))
        self._closers = tuple(it for it in (*forms(self._closer), *wrong) if it not in openers)
        self._start = self._sent = parser.scanner.position
        self._first_tag: int | None = None
        self._doubt: _End | None = None
        self._open_arguments: list[bool] = []  # Of those that the value quotes. True if it may be the call's own.
        self._claimed: set[int] = set()  # The closers of such ones, at which the value has two readings.
        self._open_calls = 0
        self._quoted_calls = 0
        self._in_quoted_call: _End | None = None
        self._heads: list[tuple[int, str]] = []  # Where it seems to give another argument.
        self._stray_closers: list[int] = []

    def read(self) -> Waiting[None]:
        scanner, tags, limit = self._scanner, self._tags, self._parser.limit
        marks = (*self._closers, tags.head.open[0], *tags.ending.marks, *tags.others, *limit)
        while (mark := (yield from scanner.until(marks, self._stream))) and mark not in limit:
            at = scanner.position - len(mark)
            if mark[1:] == self._closer and not (tags.pad and scanner.text(at - 1, at) == tags.pad):
                scanner.seek(at + 1)  # The value ends with that bracket.
                continue
            self._first_tag = at if self._first_tag is None else self._first_tag
            end = yield from self._at_closer(mark, at) if mark in self._closers else self._at_other(mark, at)
            if end or (self._doubt and not self._parser.limit and not self._parser.may_wait):
                self._finish(end or self._doubt, decided=bool(end))
                return
        self._finish(self._doubt or self._in_quoted_call, decided=not scanner.at_cut)

    def _stream(self, _: str) -> None:
        if not self._doubt and not self._in_quoted_call:
            text = self._scanner.text(self._sent)
            self._write(text.removesuffix("\n").removesuffix("\n"))  # They may be the template's.

    def _write(self, text: str) -> None:
        self._sent += len(text)
        self._sink(text)

    def _clean(self, at: int) -> bool:
        return at == self._first_tag and not self._mended

    def _spoken(self, at: int) -> Waiting[bool]:
        """Whether what was read since `at` stands in a sentence or between quotes."""
        line = self._scanner.text(max(self._start, at - LOOK_BACK), at).rpartition("\n")[2]
        belongs_to_tag = line.endswith('="') and at != self._first_tag
        return not belongs_to_tag and stands_as_word(line, (yield from self._scanner.peek()))

    def _at_closer(self, mark: str, at: int) -> Waiting[_End | None]:
        """The end, if it is certain. The scanner is left where the search goes on."""
        scanner, tags, call, after = self._scanner, self._tags, self._parser.call, self._scanner.position
        exact = mark == self._closer
        if exact and call.enforced:  # The grammar has ended the value here.
            return _End(at, after, False, tags.pad, sound=not (self._doubt and self._open_calls))
        if mark in tags.head.close and not self._open_calls:  # It may end a key whose opener is missing.
            before = scanner.text(max(self._start, at - LOOK_BACK), at)
            self._heads += [(at, key) for key in call.keys if call.lacks(key) and before.endswith(key)]
        if mark in self._invented and (not self._clean(at) or f"<{mark[2:-1]}" in scanner.text(self._start, at)):
            return None
        paired = exact and bool(self._open_arguments)
        if paired and not self._open_calls and self._open_arguments.pop():
            self._claimed.add(at)
        own = exact and not paired and not self._open_calls
        doubled = (own or mark in self._invented) and self._clean(at) and (yield from self._doubled(at))
        own |= doubled
        end = _End(at, scanner.position, False, tags.pad, slipped=doubled or not exact)
        head = yield from scanner.look(tags.head.read(scanner, call.keys))
        if head and head.name not in tags.others:
            certain = yield from self._before_argument(end, own, head)
        else:
            certain = yield from self._before_rest(end, own)
        if certain:
            return certain
        scanner.seek(after)
        if own and not (yield from self._spoken(at)):
            self._stray_closers.append(after)
        return None

    def _before_argument(self, end: _End, own: bool, head: Named) -> Waiting[_End | None]:
        """For a closer that an argument's head follows. `own`: it is exact, and pairs with no tag in the value."""
        scanner, call, clean = self._scanner, self._parser.call, self._clean(end.at)
        apart = (yield from scanner.look(scanner.space())).startswith(" ")
        fits = call.lacks(head.name) and head.name in call.keys
        if own and (fits or not apart) and (clean or not head.slipped):
            return end
        if fits and not head.slipped:
            self._consider(end._replace(sound=clean or not end.slipped))
        return None

    def _before_rest(self, end: _End, own: bool) -> Waiting[_End | None]:
        """For a closer that the call's end follows, or anything else."""
        scanner, tags, clean = self._scanner, self._tags, self._clean(end.at)
        closed = yield from tags.ending.read(scanner)
        if not closed.marks and closed.follows == "text":
            if own and clean and (yield from scanner.accept(*tags.others)) and not (yield from self._spoken(end.at)):
                self._consider(end._replace(ends_call=True, sound=False, firm=True))  # Perhaps a damaged call follows.
            return None
        intact = closed.marks[:1] == tags.ending.marks[:1] and not end.slipped
        spoken = closed.follows == "text" and (yield from self._spoken(end.at))
        sound = (intact or clean) and not spoken
        end = end._replace(ends_call=True, sound=sound, firm=own and sound and clean and not end.slipped)
        if own and sound and (yield from self._is_last(closed)):
            return end
        disputed = end.firm and intact and (yield from self._may_be_another_call())
        self._consider(end._replace(disputed=disputed), own=own and sound)
        return None

    def _doubled(self, at: int) -> Waiting[bool]:
        """Reads a second closer, unless the first is a part of the value's last line."""
        scanner, pad, before = self._scanner, self._tags.pad, self._scanner.text(at - 1, at)
        in_line = before != pad and (yield from scanner.ahead(pad + self._closer)) if pad else before == " "
        is_all_of_it = pad and at == self._start  # An empty value has a line of its own.
        if in_line or is_all_of_it or not (yield from scanner.accept(self._closer)):
            return False
        if at == self._start or self._parser.has_mended:
            raise MalformedError  # As likely, the value ends with that tag.
        return True

    def _is_last(self, closed: Closed) -> Waiting[bool]:
        """Whether nothing that follows the call's closing marks could make them a part of the value."""
        if closed.follows == "end" or self._parser.limit:
            return True
        if not closed.exact or closed.follows == "text":
            return False
        if (yield from self._scanner.look(self._scanner.accept(*self._tags.others))):
            return bool((yield from self._scanner.look(self._tags.read_call_start(self._parser))))
        return True

    def _may_be_another_call(self) -> Waiting[bool]:
        """After an earlier call, closing tags that are left over may also be that one's."""
        yield from self._scanner.space()
        line = yield from self._scanner.collect(_LINE, LOOK_BACK)
        return (
            self._parser.completed > 0
            or (">" in line and self._parser.names_tool(line))
            or line.startswith(self._tags.others)
        )

    def _at_other(self, mark: str, at: int) -> Waiting[None]:
        """No other tag makes an end certain."""
        scanner, tags, call = self._scanner, self._tags, self._parser.call
        unclosed = _End(at, at, False, tags.pad or tags.gap, slipped=True, sound=self._clean(at))
        scanner.seek(at)
        if mark in tags.ending.marks:
            if self._open_calls:
                self._open_calls -= mark == tags.ending.marks[0]
            else:
                closed = yield from tags.ending.read(scanner)
                if closed.follows != "text" or not (yield from self._spoken(at)):
                    self._consider(unclosed._replace(ends_call=True, sound=unclosed.sound and closed.exact))
                if closed.follows != "text":
                    return None
        elif started := (yield from tags.read_call_start(self._parser)):
            self._open_calls += 1
            self._quoted_calls += 1
            if self._quoted_calls > 1 or started.name in self._parser.format.tools:  # It may be the model's next.
                self._in_quoted_call = unclosed._replace(sound=False)._replace(at=(self._in_quoted_call or unclosed).at)
            return None
        elif not self._open_calls and (head := (yield from tags.head.read(scanner, call.keys))):
            self._note_head(head, unclosed, (yield from self._spoken(at)))
            if not head.slipped:
                return None
        scanner.seek(at + len(mark))
        return None

    def _note_head(self, head: Named, unclosed: _End, spoken: bool) -> None:
        """An argument begins inside the value, so either that quotes one or its closer is missing."""
        may_be_next = self._parser.call.lacks(head.name) and not spoken
        if may_be_next:
            self._heads.append((unclosed.at, head.name))
        if head.slipped:
            return
        if "{}" not in self._tags.closer:
            self._open_arguments.append(not spoken and unclosed.at == self._first_tag)
        elif head.name == self._key and not spoken:
            self._open_arguments.append(True)
        if may_be_next:
            self._consider(unclosed)

    def _consider(self, end: _End, own: bool = False) -> None:
        first = self._doubt
        if self._open_calls:
            self._in_quoted_call = self._in_quoted_call or end
        elif not first or (own and not first.firm):
            self._doubt = end
        elif first.ends_call and end.ends_call and not end.slipped:
            # The text after the first is no text, since it ends as a call does.
            overrules = not first.firm or (own and not first.disputed)
            self._doubt = end if overrules else first._replace(sound=False, disputed=True)

    def _finish(self, end: _End | None, decided: bool) -> None:
        scanner = self._scanner
        if end and (end.at in self._claimed or (self._doubt and self._doubt.disputed and end.at > self._doubt.at)):
            end = None
        if end and (not self._mendable(end) if end.slipped else self._may_be_doubled(end)):
            end = None
        if not end or not end.sound or not (decided or end.firm):
            self._write(scanner.text(self._sent))
            raise MalformedError
        self.mentions_tags = end.at != self._first_tag
        if end.slipped:
            self._parser.mend("tag")
        self._write(scanner.text(self._sent, end.at).removesuffix(end.strip))
        self._await_swallowed(end)
        scanner.seek(end.resume)

    def _may_be_doubled(self, end: _End) -> bool:
        """Whether the value's only tags are closers at its end, which close nothing and follow no space."""
        first = end.at if self._first_tag is None else self._first_tag
        text, tags = self._scanner.text(self._start, first), self._scanner.text(first, end.at)
        only_closers = bool(tags) and not tags.replace(self._closer, "").strip()
        return only_closers and text[-1:] not in ("", " ") and self._closer.replace("/", "", 1)[:-1] not in text

    def _mendable(self, end: _End) -> bool:
        value = self._scanner.text(self._start, end.at)
        if end.resume > end.at:
            return True
        call, tags = self._parser.call, self._tags
        types = call.schema.member(self._key).types
        nests = "{}" in tags.closer and types & {"object", "array"}  # So the next argument may be a part of it.
        if nests or not value or self._key not in call.keys or any(it in value for it in tags.ending.boundaries):
            return False
        # Where the closer is missing, a last blank line or a last tag may be either the value's or what is left of it.
        if "string" in types and tags.pad and self._scanner.text(end.at - 2, end.at) == tags.pad * 2:
            return False
        last = _CLOSING_TAG.search(value.rstrip()[-LOOK_BACK:])
        return (bool(last[1]) and f"<{last[1]}" in value) if last else not value.rstrip().endswith(">")

    def _await_swallowed(self, end: _End) -> None:
        """A value that seems to hold another argument is whole only if that is given as well."""
        call = self._parser.call
        if "string" not in call.schema.member(self._key).types:
            return
        for at, key in self._heads:
            if at < end.at and key in call.keys:
                self._parser.await_argument(key)
        text_end = self._start + len(self._scanner.text(self._start, end.at).rstrip())
        if strays := [at for at in self._stray_closers if at < text_end]:
            rest = self._scanner.text(strays[-1], text_end).strip()
            for key in filter(call.lacks, call.keys):
                types = call.schema.member(key).types
                fits = "string" in types or not typed(rest.rpartition(">")[2], types).startswith('"')
                if fits or key in rest.partition("\n")[0]:
                    self._parser.await_argument(key)
