"""Gemma 4: `<|tool_call>call:NAME{KEY:<|"|>VALUE<|"|>}<tool_call|>`."""

import re

from lungfish.chat.formats import Syntax
from lungfish.chat.grammar import OBJECT_KEYWORDS, CallGrammar, literal, members
from lungfish.chat.parser import NAME, Parser, Waiting
from lungfish.chat.schema import Schema
from lungfish.messages.reply_format import ThoughtMarkers

_QUOTE = '<|"|>'
_NATIVE_DEPTH = 4  # Deeper values, as in a recursive schema, are written as JSON.


class Gemma(Syntax):
    pattern = r"<\|tool_call>call:probe\{"
    open, close = "<|tool_call>", "<tool_call|>"
    inner_markers = (_QUOTE,)
    stop_tokens = ("<|tool_response>",)
    thought = ThoughtMarkers(open="<|channel>thought", close="<channel|>")
    after_name = r"[<{\n]"

    def read_call(self, parser: Parser) -> Waiting[None]:
        yield from parser.scanner.expect("call:")
        parser.start_call((yield from parser.scanner.collect(NAME)))
        yield from parser.json_arguments(loose=True, raw_quote=_QUOTE)
        yield from parser.end_call(self.close)

    def head_rule(self, name: str) -> str:
        return literal(f"call:{name}")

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
    """Keys are sorted, as the template writes them. Built from the last, for the commas between optional ones."""
    lark = call.lark
    first = rest = lark.rule('"}"')
    for key, member, optional in sorted(members(schema), key=lambda it: it[0].lower(), reverse=True):
        name = key if re.fullmatch(r"[\w.-]+", key) else literal(key)
        pair = lark.rule(f"{literal(name + ':')} {_value(call, member, depth + 1)}")
        first = lark.rule(f"{pair} {rest}" + f" | {first}" * optional)
        rest = lark.rule(f'("," {pair}){"?" * optional} {rest}')
    return lark.rule(f'"{{" {first}')
