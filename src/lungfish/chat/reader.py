"""From a reply's tokens to its events."""

import codecs
from collections.abc import Sequence
from contextlib import suppress

from lungfish.chat.events import CallArguments, Ended, Event, Text, Thought
from lungfish.chat.formats import SYNTAXES
from lungfish.chat.parsing.parser import NoMoreCallsError, Parser
from lungfish.chat.parsing.prose import Outline, Prose
from lungfish.chat.parsing.scanner import Scanner, Waiting, undecided
from lungfish.chat.vocabulary import Vocabulary
from lungfish.messages.job import Job
from lungfish.messages.reply_format import ReplyFormat


class ReplyReader:
    """The last event is `Ended`, and tokens after it give nothing. Stop strings act on the answer's text alone."""

    def __init__(
        self, vocabulary: Vocabulary, job: Job, reply_format: ReplyFormat, stop_strings: Sequence[str] = ()
    ) -> None:
        self._vocabulary = vocabulary
        self._stop_tokens = job.stop_tokens
        self._tokens_left = job.max_tokens
        self._stop_strings = [stop for stop in stop_strings if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scanner = Scanner()
        self._parser = Parser(self._scanner, reply_format, self._take)
        self._reading = self._read(reply_format)
        self._events: list[Event] = []
        self._held = ""  # Text that may be the start of a stop string.
        self._ended = False

    def feed(self, token: int) -> list[Event]:
        if self._ended:
            return []
        self._tokens_left -= 1
        stopped = token in self._stop_tokens
        last = stopped or self._tokens_left <= 0
        text = self._decoder.decode(b"" if stopped else self._vocabulary.token_bytes(token), last)
        self._scanner.feed(text, last, cut_off=last and not stopped)
        try:
            next(self._reading)
        except StopIteration:
            called = self._parser.all_calls_complete  # "tool_use" tells a client that every call may be run.
            self._take(Ended("length" if last and not stopped else "tool_use" if called else "end_turn"))
        events, self._events = self._events, []
        return events

    def _read(self, reply: ReplyFormat) -> Waiting[None]:
        if reply.syntax and self._vocabulary.drops_first_space and reply.stage != "answering":
            yield from self._scanner.take(" ")  # SentencePiece starts a turn with a space that is no part of it.
        outline = SYNTAXES[reply.syntax](reply.variant).outline(reply) if reply.syntax else Outline()
        with suppress(NoMoreCallsError):
            yield from Prose(self._parser, outline).read()

    def _take(self, event: Event) -> None:
        if self._ended:
            return
        if isinstance(event, Text):
            self._take_text(self._held + event.text)
            return
        self._append(Text(self._held))
        self._held = ""
        self._append(event)

    def _take_text(self, text: str) -> None:
        # The stop string that is complete first wins, as it would if the text came a character at a time.
        found = [(start + len(stop), start, stop) for stop in self._stop_strings if (start := text.find(stop)) >= 0]
        if found:
            _, start, stop = min(found)
            self._append(Text(text[:start]))
            self._append(Ended("stop_string", stop))
        else:
            certain = undecided(text, self._stop_strings)
            self._append(Text(text[:certain]))
            self._held = text[certain:]

    def _append(self, event: Event) -> None:
        match self._events[-1:], event:
            case _, Text("") | Thought("") | CallArguments(""):
                pass
            case [Text(before)], Text(text):
                self._events[-1] = Text(before + text)
            case [CallArguments(before)], CallArguments(text):
                self._events[-1] = CallArguments(before + text)
            case _:
                self._events.append(event)
        self._ended = isinstance(event, Ended)
