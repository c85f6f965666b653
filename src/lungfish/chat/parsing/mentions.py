"""Tells a mark that a text speaks of from one that gives the reply its shape."""

import re

LOOK_BACK = 256  # Characters of a line.

_QUOTES = frozenset("`'\"")
_BEFORE_WORD = frozenset(" (*|")
_AFTER_WORD = frozenset(" .,)*|\\") | _QUOTES
_BACKTICK = re.compile(r"(?<!`)`(?!`)")
_FENCE = re.compile(r"[ \t]*(?:```|~~~)")


def in_backticks(line: str) -> bool:
    """Here and below, `line` is what precedes the mark in its line, and `after` is the character that follows."""
    return len(_BACKTICK.findall(line)) % 2 == 1


def starts_as_word(line: str) -> bool:
    before = line[-1:]
    return line.count(before) % 2 == 1 if before in _QUOTES else before in _BEFORE_WORD


def stands_as_word(line: str, after: str) -> bool:
    """In a sentence, or between quotes."""
    return starts_as_word(line) and after in _AFTER_WORD


class Markdown:
    """Follows an answer, to know where its code is."""

    def __init__(self) -> None:
        self.line = ""
        self.fenced = False
        self.has_prose = False  # Outside any fence.

    @property
    def in_code(self) -> bool:
        return self.fenced or in_backticks(self.line)

    def add(self, text: str) -> None:
        *finished, self.line = (self.line + text).split("\n")
        for line in finished:
            is_fence = bool(_FENCE.match(line)) and line.count("```") < 2
            self.has_prose |= not self.fenced and not is_fence and bool(line.strip())
            self.fenced ^= is_fence
        self.line = self.line[-LOOK_BACK:]

    def end_part(self) -> None:
        """A call or a thought ends whatever was open."""
        self.line, self.fenced = "", False
