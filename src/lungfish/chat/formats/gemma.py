"""Gemma 4: `<|tool_call>call:NAME{KEY:<|"|>VALUE<|"|>}<tool_call|>`."""

import re

from lungfish.chat.grammar import OBJECT_KEYWORDS, CallGrammar, literal, members
from lungfish.chat.parsing.marks import Head
from lungfish.chat.parsing.strings import Notation
from lungfish.chat.schema import Schema
from lungfish.chat.syntax import Headed
from lungfish.messages.reply_format import ThoughtMarkers

_QUOTE = '<|"|>'
_NATIVE_DEPTH = 4  # Deeper values, as in a recursive schema, are written as JSON.


class Gemma(Headed):
    pattern = r"<\|tool_call>call:probe\{"
    open, close = "<|tool_call>", "<tool_call|>"
    head = Head(("call:",))
    notation = Notation(raw_quote=_QUOTE, bare_keys=True, space_before_value="")
    inner_markers = (_QUOTE,)
    frames = ("<|channel>",)  # A thought's opener that lacks its word.
    stop_tokens = ("<|tool_response>",)
    thought = ThoughtMarkers(open="<|channel>thought", close="<channel|>")
    after_name = r"[<{\n]"

    def arguments_rule(self, call: CallGrammar) -> str:
        return _value(call, call.schema, 0)


def _value(call: CallGrammar, schema: Schema, depth: int) -> str:
    rules, native = schema.rules, depth < _NATIVE_DEPTH
    if plain := schema.plain_string:
        return call.string(plain, _QUOTE, _QUOTE, null="null")
    if native and rules.get("type") == "array" and rules.keys() == {"type", "items"}:
        item = _value(call, schema.part(rules["items"]), depth + 1)
        return call.lark.rule(f'"[" ({item} ("," {item})*)? "]"')
    if native and rules.get("type") == "object" and rules.get("properties") and rules.keys() <= OBJECT_KEYWORDS:
        return _object(call, schema, depth)
    return call.json(schema)


def _object(call: CallGrammar, schema: Schema, depth: int) -> str:
    """Keys are sorted, as the template writes them."""
    pairs = []
    for key, member, optional in sorted(members(schema), key=lambda it: it[0].lower()):
        name = key if re.fullmatch(r"[\w.-]+", key) else literal(key)
        pairs.append((f"{literal(name + ':')} {_value(call, member, depth + 1)}", optional))
    return call.lark.rule(f'"{{" {call.lark.separated(pairs, ",", "}")}')
