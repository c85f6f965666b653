"""A reply as a list of parts, of which at most the last is open. Every answer is written from it."""

from dataclasses import dataclass, field
from typing import Literal

from lungfish.chat.events import CallArguments, CallEnded, CallStarted, Ended, Event, Text, Thought

Kind = Literal["text", "thought", "call"]


@dataclass
class Part:
    kind: Kind
    index: int
    name: str = ""  # Of a call's tool.
    complete: bool = True
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


@dataclass(frozen=True)
class Opened:
    part: Part


@dataclass(frozen=True)
class Grew:
    part: Part
    text: str


@dataclass(frozen=True)
class Closed:
    part: Part


Change = Opened | Grew | Closed | Ended


class Transcript:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.current: Part | None = None
        self.ended: Ended | None = None
        self._held = ""

    def of_kind(self, kind: Kind) -> list[Part]:
        return [part for part in self.parts if part.kind == kind]

    def text(self, kind: Kind) -> str:
        return "".join(part.text for part in self.of_kind(kind))

    def add(self, event: Event) -> list[Change]:
        match event:
            case Text(text=text):
                return self._write("text", text)
            case Thought(text=text):
                return self._write("thought", text)
            case CallStarted(name=name):
                return self.open("call", name)
            case CallArguments(json=piece):
                return self._argue(piece)
            case CallEnded(complete=complete):
                return self._end_call(complete)
            case Ended():
                changes = self._close()
                self.ended = event
                return [*changes, event]

    def open(self, kind: Kind, name: str = "") -> list[Change]:
        changes = self._close()
        self.current = Part(kind, len(self.parts), name, complete=kind != "call")
        self.parts.append(self.current)
        return [*changes, Opened(self.current)]

    def _write(self, kind: Kind, text: str) -> list[Change]:
        if not text:
            return []
        changes = [] if self.current and self.current.kind == kind else self.open(kind)
        return changes + self._grow(text)

    def _argue(self, piece: str) -> list[Change]:
        """Holds back a brace that may be the last, so that only a complete call's arguments ever parse."""
        text = self._held + piece
        body = text.rstrip()
        cut = len(body) - 1 if body.endswith("}") else len(text)
        self._held = text[cut:]
        return self._grow(text[:cut])

    def _end_call(self, complete: bool) -> list[Change]:
        call = self.current
        assert call is not None
        held, self._held = self._held, ""
        call.complete = complete
        # Clients read no arguments at all as an empty object.
        changes = [] if call.pieces else self._grow("{")
        if complete:
            changes += self._grow(held or "}" * (call.pieces == ["{"]))
        self.current = None
        return [*changes, Closed(call)]

    def _grow(self, text: str) -> list[Change]:
        assert self.current is not None
        if not text:
            return []
        self.current.pieces.append(text)
        return [Grew(self.current, text)]

    def _close(self) -> list[Change]:
        part = self.current
        if part is None:
            return []
        if part.kind == "call":
            return self._end_call(complete=False)
        self.current = None
        return [Closed(part)]
