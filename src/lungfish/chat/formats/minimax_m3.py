"""MiniMax M3: as M2, but a token precedes each tag, a key is its tag's name, and objects and arrays are tags too."""

import re
from dataclasses import replace

from lungfish.chat.grammar import OBJECT_KEYWORDS, CallGrammar, literal, members
from lungfish.chat.parsing.json_values import MAX_DEPTH
from lungfish.chat.parsing.marks import Head
from lungfish.chat.parsing.parser import MalformedError, Parser
from lungfish.chat.schema import Schema, to_json
from lungfish.chat.style import Style
from lungfish.chat.syntax import Tagged
from lungfish.messages.reply_format import ThoughtMarkers

_TOKEN = "]<]minimax[>["
_OPENING = re.compile(rf"\s*{re.escape(_TOKEN)}<([^<>/\[\]]+)>")
_NATIVE_DEPTH = 4  # Under a grammar, deeper values, as in a recursive schema, are written as JSON.


class MiniMaxM3(Tagged):
    pattern = re.escape(f'{_TOKEN}<invoke name="probe">')
    open, close = f"{_TOKEN}<tool_call>", f"{_TOKEN}</tool_call>"
    head, call_close = Head((_TOKEN, "<invoke", " name", "=", '"'), ('"', ">")), (f"{_TOKEN}</invoke>",)
    argument, argument_close = Head((_TOKEN, "<"), (">",)), f"{_TOKEN}</{{}}>"
    grouped = True
    reserved = (_TOKEN,)
    thought = ThoughtMarkers(open="<mm:think>", close="</mm:think>")

    @property
    def call_tokens(self) -> tuple[str, ...]:
        return (_TOKEN,)

    def adjust(self, style: Style) -> Style:
        return replace(style, thinking_switch=("thinking_mode", "enabled", "disabled"))

    def decode(self, parser: Parser, text: str, schema: Schema, is_json: bool, mentions_tags: bool) -> str:
        if not text.lstrip().startswith(_TOKEN):
            return self._leaf(parser, text, schema, mentions_tags)
        value, end = self._inside(parser, text, 0, schema, 0)
        if end < len(text):
            raise MalformedError
        return value

    def _inside(self, parser: Parser, text: str, start: int, schema: Schema, depth: int) -> tuple[str, int]:
        """The value from `start` to the next closing tag that is not its own, as JSON, and where that tag is."""
        children, is_array = list[tuple[str, str]](), "array" in schema.types
        while (tag := _OPENING.match(text, start)) and depth < MAX_DEPTH:
            is_array &= tag[1] == "item"
            child = schema.items if is_array else schema.member(tag[1], unforeseen={})
            value, end = self._inside(parser, text, tag.end(), child, depth + 1)
            if not text.startswith(closer := self.argument_close.replace("{}", tag[1]), end):
                raise MalformedError
            children.append((tag[1], value))
            start = end + len(closer)
        end = found if (found := text.find(_TOKEN, start)) >= 0 else len(text)
        if not children:
            return self._leaf(parser, text[start:end], schema, mentions_tags=False), end
        if text[start:end].strip():
            raise MalformedError
        return _joined(children, is_array), end

    def _leaf(self, parser: Parser, text: str, schema: Schema, mentions_tags: bool) -> str:
        is_json = parser.call.enforced and not schema.plain_string
        if not text and "string" not in schema.types and (kinds := schema.types & {"array", "object"}):
            return "[]" if "array" in kinds else "{}"
        return super().decode(parser, text, schema, is_json, mentions_tags)

    def arguments_rule(self, call: CallGrammar) -> str:
        call.check_plain_object()
        return self._members_rule(call, call.schema, 0)

    def _members_rule(self, call: CallGrammar, schema: Schema, depth: int) -> str:
        return " ".join(self._tag_rule(call, key, it, depth) + "?" * optional for key, it, optional in members(schema))

    def _tag_rule(self, call: CallGrammar, key: str, schema: Schema, depth: int) -> str:
        rules, closer, native = schema.rules, self.argument_close.replace("{}", key), depth < _NATIVE_DEPTH
        if native and rules.get("type") == "array" and rules.keys() == {"type", "items"}:
            value = f"{self._tag_rule(call, 'item', schema.items, depth + 1)}* {literal(closer)}"
        elif native and rules.get("type") == "object" and rules.get("properties") and rules.keys() <= OBJECT_KEYWORDS:
            value = f"{self._members_rule(call, schema, depth + 1)} {literal(closer)}"
        else:
            value = call.tagged_value(schema, closer)
        return call.lark.rule(f"{literal(f'{_TOKEN}<{key}>')} {value}")


def _joined(children: list[tuple[str, str]], is_array: bool) -> str:
    if is_array:
        return f"[{', '.join(value for _, value in children)}]"
    if len(dict(children)) < len(children):
        raise MalformedError
    return "{" + ", ".join(f"{to_json(key)}: {value}" for key, value in children) + "}"
