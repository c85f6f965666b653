"""Qwen3.5, Qwen3-Coder, Nemotron 3: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function>...`."""

from lungfish.chat.parsing.marks import Head
from lungfish.chat.syntax import Tagged


class QwenXml(Tagged):
    pattern = r"<tool_call>\s*<function=probe>"
    open, close = "<tool_call>", "</tool_call>"
    head, call_close = Head(("<function", "="), (">",)), ("</function>",)
    argument, argument_close = Head(("<parameter", "="), (">",)), "</parameter>"
    pad = gap = "\n"
    inner_markers = ("<function=", "</function>", "<parameter=", "</parameter>")
