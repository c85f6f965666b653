"""GLM: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`."""

from typing import Self

from lungfish.chat.grammar import GAP, CallGrammar, literal
from lungfish.chat.parsing.marks import Head
from lungfish.chat.syntax import Sample, Tagged


class Glm(Tagged):
    """The variant is the space between two tags."""

    pattern = r"<tool_call>probe\s*<arg_key>"
    open, close = "<tool_call>", "</tool_call>"
    head = Head()
    argument, argument_close = Head(("<arg_key>",), ("</arg_key>", "<arg_value>")), "</arg_value>"
    inner_markers = (*argument.open, *argument.close, argument_close)
    stop_tokens = ("<|observation|>", "<|user|>")
    after_name = r"[<{\n]"

    def __init__(self, variant: str = "") -> None:
        super().__init__(variant)
        self.gap = variant

    @classmethod
    def recognise(cls, sample: Sample) -> Self | None:
        return super().recognise(sample) and cls("\n" if "V0</arg_value>\n" in sample.loop else "")

    def arguments_rule(self, call: CallGrammar) -> str:
        return call.tagged(self.argument_rule, self.argument_close)

    def argument_rule(self, key: str) -> str:
        return f'{GAP} {literal(f"<arg_key>{key}</arg_key>")} {GAP} "<arg_value>"'
