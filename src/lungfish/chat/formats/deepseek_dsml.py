"""DeepSeek V3.2 and later: XML like MiniMax M2's, with a token in each tag, and a flag that marks strings."""

import re
from typing import Self

from lungfish.chat.parsing.marks import Head
from lungfish.chat.syntax import Sample, Tagged

_TOKEN = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"


class Dsml(Tagged):
    """The variant is the name of the outer tag. If that begins with a space, so do all."""

    pattern = rf'<{_TOKEN}( ?\w+)>\s*<{_TOKEN} ?invoke name="probe">'
    grouped, gap = True, "\n"
    string_attribute = "true"
    reserved = (_TOKEN,)

    def __init__(self, variant: str = "tool_calls") -> None:
        super().__init__(variant)
        prefix = _TOKEN + " " * variant.startswith(" ")
        name, close = (" name", "=", '"'), ('"', ">")
        self.open, self.close = f"<{_TOKEN}{variant}>", f"</{_TOKEN}{variant}>"
        self.head, self.call_close = Head((f"<{prefix}invoke", *name), close), (f"</{prefix}invoke>",)
        self.argument = Head((f"<{prefix}parameter", *name), close, ('"', " string", "=", '"'), "true|false")
        self.argument_close = f"</{prefix}parameter>"

    @classmethod
    def recognise(cls, sample: Sample) -> Self | None:
        found = re.search(cls.pattern, sample.loop)
        return cls(found[1]) if found and sample.shows_calls else None

    @property
    def call_tokens(self) -> tuple[str, ...]:
        return (_TOKEN,)
