"""Kimi K2: `<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>{...}<|tool_call_end|>`, in a section."""

from lungfish.chat.parsing.marks import Head
from lungfish.chat.syntax import Headed


class KimiK2(Headed):
    pattern = r"<\|tool_call_begin\|>functions\.probe:0"
    open, close = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    head = Head(("<|tool_call_begin|>", "functions."), ("<|tool_call_argument_begin|>",), (":",), "[0-9]{1,4}")
    call_close = ("<|tool_call_end|>",)
    inner_markers = (*head.open, *head.close, *call_close)
    grouped = True
    named_ids_mark = head.close[0]
