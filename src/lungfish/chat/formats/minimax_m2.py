"""MiniMax M2: `<minimax:tool_call><invoke name="NAME"><parameter name="KEY">VALUE</parameter></invoke>...`."""

from lungfish.chat.parsing.marks import Head
from lungfish.chat.syntax import Tagged


class MiniMaxM2(Tagged):
    pattern = r'<minimax:tool_call>\s*<invoke name="probe">'
    open, close = "<minimax:tool_call>", "</minimax:tool_call>"
    head, call_close = Head(("<invoke", " name", "=", '"'), ('"', ">")), ("</invoke>",)
    argument, argument_close = Head(("<parameter", " name", "=", '"'), ('"', ">")), "</parameter>"
    grouped, gap = True, "\n"
