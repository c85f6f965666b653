"""Ends a thought that has used up its budget, in the way that the template will render it next turn."""

import codecs
import re
from collections.abc import Callable

from lungfish.messages.constraints import ThinkingBudget

GRACE = 1024  # Tokens past the budget in which to find the end of a line.
UNLIMITED = 1 << 30

_FENCE = re.compile(rb"\s*(`{3,}|~{3,})(.*)")
# In this many last tokens of the grace, a line end inside a fence will do: there may not be another.
_LAST_TOKENS = 8
_LINE_HEAD = 256  # Bytes of a line, enough to tell whether it is a fence.


class Budget:
    """Its state depends only on the reply's tokens, so that replaying them after a restart rebuilds it."""

    def __init__(
        self, rule: ThinkingBudget, token_bytes: Callable[[int], bytes], token_for: Callable[[bytes], int | None]
    ) -> None:
        self._rule = rule
        self._token_bytes = token_bytes
        self._token_for = token_for
        self._open, self._close = rule.open.encode(), rule.close.encode()
        self._thinking = rule.opened
        self._over = False  # The thought has ended, or there was none.
        self._spent = 0
        self._tail = b""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._line = b""
        self._fence = b""
        self._after_line = False  # A line of text has just ended, on a single newline.
        self._closing: list[int] = []

    def free_tokens(self) -> int:
        """How many of the next tokens `choose` is sure to leave alone."""
        if self._closing:
            return 0
        return UNLIMITED if self._over else max(self._rule.tokens - self._spent, 0)

    def choose(self, token: int) -> int:
        """The sampled token, or what replaces it to end the line or the thought."""
        if self._closing:
            return self._closing[0]
        if not self._thinking or self._spent < self._rule.tokens:
            return token
        if self._decoder.getstate()[0]:
            return token  # Never inside a character.
        text, left = self._token_bytes(token), self._rule.tokens + GRACE - self._spent
        urgent, on_newline = left <= _LAST_TOKENS, self._rule.ends_on_newline
        if left <= 0 or (on_newline and self._after_line and (urgent or not self._fence)):
            return self._rule.closing[0]
        if (urgent and not _is_whole(text)) or (left == 1 and on_newline):
            return self._line_end(b"") if self._line.strip() else self._rule.closing[0]
        head, newline, _ = text.partition(b"\n")
        line = self._line + head
        may_end = urgent or not _fence_after(self._fence, line)
        if newline and line.strip() and may_end and self._close not in self._tail + head:
            return self._line_end(head)
        return token

    def _line_end(self, head: bytes) -> int:
        # The substitute is a single token, so that a resume cannot fall in the middle of it.
        if self._rule.ends_on_newline:
            for text in (head + b"\n", b"\n"):
                if (token := self._token_for(text)) is not None:
                    return token
        return self._rule.closing[0]

    def record(self, token: int) -> None:
        if self._closing:
            del self._closing[0]
        elif self._thinking and self._spent >= self._rule.tokens and token == self._rule.closing[0]:
            self._closing = list(self._rule.closing[1:])
            self._thinking, self._over = False, True
        elif self._thinking:
            self._spent += 1
            self._think(self._token_bytes(token))
        elif not self._over:
            self._begin((self._tail + self._token_bytes(token)).lstrip())

    def _begin(self, text: bytes) -> None:
        if text.startswith(self._open):
            self._thinking, self._tail = True, b""
            self._think(text.removeprefix(self._open))
        else:
            self._tail, self._over = text, not self._open.startswith(text)

    def _think(self, text: bytes) -> None:
        self._decoder.decode(text)
        if self._close in self._tail + text:
            self._thinking, self._over = False, True
        self._tail = (self._tail + text)[-len(self._close) :]
        *ended, rest = text.split(b"\n")
        for piece in ended:
            line, self._line = self._line + piece, b""
            self._fence = _fence_after(self._fence, line)
            self._after_line = bool(line.strip())
        self._line = (self._line + rest)[:_LINE_HEAD]
        self._after_line &= not self._line


def _is_whole(text: bytes) -> bool:
    return text.decode(errors="ignore").encode() == text


def _fence_after(fence: bytes, line: bytes) -> bytes:
    """The code fence that is open after a line, given the one before it."""
    if not (found := _FENCE.match(line)):
        return fence
    if fence:
        return b"" if found[1].startswith(fence) and not found[2].strip() else fence
    return b"" if b"`" in found[2] else found[1]
