"""Checks what another's parser has read against the text, since such parsers drop, strip and convert silently.

Each name, key and value must stand in the text, in order, with only the syntax's own words between them.
"""

import json
import re
from collections.abc import Callable, Iterator

from lungfish.chat.events import Slip
from lungfish.chat.parsing.marks import PLAIN_NAME
from lungfish.chat.parsing.parser import MalformedError
from lungfish.chat.schema import Schema, to_json
from lungfish.message import Json

_ATOM = re.compile(r"\w+|\s+|.", re.DOTALL)
_SPACE = re.compile(r"\s*")
_TAG_START = re.compile(r"</?\|?\w+")
_NEXT_STRING = re.compile(r"""["']\s*["']""")
_AFTER_EMPTY = re.compile(r"""(""|'')\s*["']""")
_OWN_WORDS = {"CDATA"}  # Besides those of the example.


class CrossCheck:
    def __init__(self, text: str, example: str, mend: Callable[[Slip], None]) -> None:
        """`example` is the call probe(key="V0") in the same syntax."""
        self._text, self._at, self._mend = text, 0, mend
        head, _, self._after_value = example.partition("V0")
        self._before_name = head.partition("probe")[0].lstrip()
        self._before_value = re.split(r"\bkey\b", head)[-1]
        self._words = set(re.findall(r"\w+", example)) - {"probe", "V0"} | _OWN_WORDS
        self._tags = set(_TAG_START.findall(example))

    def call(self, name: str, arguments: Json, schema: Schema) -> str:
        """The arguments as JSON, with each string as it was written."""
        if not self._at and not self._text.lstrip().startswith(self._before_name + name):
            raise MalformedError
        self._find([name])
        checked = {}
        for key, value in arguments.items():
            if key not in schema.keys and not PLAIN_NAME.fullmatch(key):
                raise MalformedError
            self._find([key + self._before_value, key + self._before_value.rstrip()[:1], key])
            is_text = schema.member(key).types == {"string"}
            checked[key] = self._string(value) if is_text or isinstance(value, str) else self._nested(value)
        try:
            return json.dumps(checked, ensure_ascii=False, allow_nan=False).encode(errors="replace").decode()
        except (TypeError, ValueError):
            raise MalformedError from None

    def finish(self) -> None:
        while self._at < len(self._text):
            self._skip()

    def _string(self, value: object) -> object:
        if isinstance(value, dict | list):
            return self._nested(value)
        text, start = self._text, self._at
        tagged = text.endswith(self._before_value, 0, start) and self._before_value.endswith(">")
        lead = self._space(start) if tagged else start
        spelled = self._find(_spellings(value), at=lead)
        if self._at - len(spelled) > lead or not tagged:
            return value if isinstance(value, str) else spelled  # It stood in quotes, or the like.
        self._at = self._space(self._at)
        written = text[start : self._at]
        if not text.startswith(self._after_value[:2], self._at) or self._tags & set(_TAG_START.findall(written)):
            raise MalformedError  # It was cut short, or has taken in the next.
        if written != value:
            self._mend("notation")
        return written

    def _nested(self, value: object) -> object:
        for leaf in _leaves(value):
            start = self._at
            self._find(_spellings(leaf))
            if leaf and (_NEXT_STRING.match(self._text, self._at) or _AFTER_EMPTY.search(self._text, start, self._at)):
                raise MalformedError  # Python joins two strings that lack a comma.
        return value

    def _space(self, at: int) -> int:
        found = _SPACE.match(self._text, at)
        return found.end() if found else at

    def _find(self, spellings: list[str], at: int | None = None) -> str:
        self._at = self._at if at is None else at
        while True:
            for spelled in spellings:
                end = self._at + len(spelled)
                if self._text.startswith(spelled, self._at) and not re.fullmatch(
                    r"\w\w", spelled[-1:] + self._text[end : end + 1]
                ):
                    self._at = end
                    return spelled
            self._skip()

    def _skip(self) -> None:
        atom = _ATOM.match(self._text, self._at)
        if not atom or (re.match(r"\w", atom[0]) and atom[0] not in self._words):
            raise MalformedError
        self._at = atom.end()


def _spellings(value: object) -> list[str]:
    if isinstance(value, str):
        return [value, to_json(value)[1:-1], json.dumps(value)[1:-1], repr(value)[1:-1]]
    return [repr(value), json.dumps(value, default=repr)]


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict):
        value = [it for pair in value.items() for it in pair]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
