"""DeepSeek V3, R1 and V3.1: a name and JSON between tokens. V3 and R1 put the JSON in a code fence.

Their templates do not show the tools, and most lose or refuse a turn's calls. So both are written here.
"""

from dataclasses import replace
from typing import Self

from lungfish.chat.grammar import CallGrammar, literal
from lungfish.chat.parsing.marks import Head
from lungfish.chat.schema import to_json
from lungfish.chat.style import ChatMessage, Style, with_calls_as_text, with_note
from lungfish.chat.syntax import Headed, Sample
from lungfish.message import Json


def _token(words: str) -> str:
    return f"<|{words}|>".translate({ord("|"): "\N{FULLWIDTH VERTICAL LINE}", ord(" "): "\N{LOWER ONE EIGHTH BLOCK}"})


_BEGIN, _SEPARATOR, _END = _token("tool call begin"), _token("tool sep"), _token("tool call end")


class DeepSeekV3(Headed):
    pattern = _BEGIN
    open, close = _token("tool calls begin"), _token("tool calls end")
    head = Head((_BEGIN,), (_SEPARATOR,))
    call_close: tuple[str, ...] = (_END,)
    inner_markers = (_BEGIN, _SEPARATOR, _END)
    grouped = True
    native = False

    def __init__(self, variant: str = "") -> None:
        super().__init__(variant)
        self._newline = "\n" if variant == "fenced" else ""
        if self._newline:
            self.head, self.call_close = Head((_BEGIN, "function", _SEPARATOR), ("\n```", "json")), ("```", _END)

    @classmethod
    def recognise(cls, sample: Sample) -> Self | None:
        return cls("fenced" if "```json" in sample.source else "") if cls.pattern in sample.source else None

    def arguments_rule(self, call: CallGrammar) -> str:
        before, after = (literal("\n"), literal("\n```")) if self._newline else ("", "")
        return f"{before} {call.json(call.schema)} {after}"

    def adjust(self, style: Style) -> Style:
        return replace(style, after_results=frozenset({"user"}))

    def rewrite(self, messages: list[ChatMessage], tools: list[Json]) -> list[ChatMessage]:
        example = self._section([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}])
        note = f"You can call the tools listed below. To call one or more, write\n{example}\nThe tools:"
        return with_note(with_calls_as_text(messages, self._section), note, tools)

    def _section(self, calls: list[Json]) -> str:
        open, close, newline = "".join(self.head.open), "".join(self.head.close), self._newline
        written = [
            f"{open}{it['name']}{close}{newline}{to_json(it['arguments'])}{newline}{''.join(self.call_close)}"
            for it in calls
        ]
        return self.open + newline.join(written) + self.close
