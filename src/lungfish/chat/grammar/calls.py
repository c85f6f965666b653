"""One call of one tool, in each syntax, from just after the opening marker to the closing one."""

import re
from typing import Any

from lungfish.chat.grammar.lark import ANY, GAP, Lark, SchemaError, either, literal
from lungfish.chat.parsing.values import GEMMA_QUOTE
from lungfish.chat.schema import PlainString, Schema
from lungfish.messages.conversation import Tool
from lungfish.messages.reply_format import CallMarkers

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_NATIVE_DEPTH = 4  # Deeper values, as in a recursive schema, are written as JSON.


class CallGrammar:
    def __init__(self, lark: Lark, markers: CallMarkers, tool: Tool) -> None:
        self._lark = lark
        self._markers = markers
        self._name = tool.name
        self._lenient = not tool.strict
        # A model should not make up parameters, though JSON Schema allows them unless told otherwise.
        rules = Schema(tool.parameters, tool.parameters).rules
        closed = {"additionalProperties": False} if _lists_all_it_needs(rules) else {}
        # The top of a recursive schema is a reference, beside which `closed` would forbid every property.
        written = {keyword: value for keyword, value in tool.parameters.items() if keyword != "$ref"}
        root: dict[str, Any] = {"type": "object"} | closed | written | rules
        self._schema = Schema(root, root)

    def enforced(self) -> str:
        lark, syntax = self._lark, self._markers.syntax
        if syntax in ("xml", "glm"):
            arguments = " ".join(
                self._tagged(key, schema) + "?" * optional for key, schema, optional in self._parameters()
            )
            arguments += " " + literal("</function>") if syntax == "xml" else ""
        elif syntax == "gemma":
            arguments = self._gemma_value(self._schema, 0)
        else:
            arguments = lark.json(self._schema, self._lenient) + ("" if syntax == "harmony" else ' "}"')
        close = f"{GAP} {literal(self._markers.close)}" if self._markers.close and syntax != "harmony" else ""
        return lark.rule(f"{self._head()} {arguments} {close}")

    def free(self) -> str:
        """Any arguments, for a tool that is not strict beside one that is."""
        if self._markers.syntax == "harmony" or not self._markers.close:
            return self._lark.rule(f"{self._head()} {ANY}")
        rest = f"({ANY} {literal(self._markers.close)})"
        if self._markers.syntax in ("glm", "gemma"):
            rest += r" & /[<{\n](?s:.*)/"  # Or it could go on into the name of a strict tool.
        return self._lark.rule(f"{self._head()} {self._lark.shortest(rest)}")

    def _head(self) -> str:
        name = self._name
        match self._markers.syntax:
            case "xml":
                head = f"{GAP} {literal(f'<function={name}>')} " + r'"\n"'
            case "glm":
                head = literal(name)
            case "gemma":
                head = literal(f"call:{name}")
            case "harmony":
                recipient, channel = literal(f" to=functions.{name}"), literal("<|channel|>commentary")
                kind = '(" json" | " "? "<|constrain|>json")?'
                head = f'({recipient} {channel} | {channel} {recipient}) {kind} "<|message|>"'
            case "bare_json":
                head = literal(f': {literal(name)}, "parameters": ')
            case _:
                key, arguments = literal('{"name":'), literal('"arguments":')
                head = f'{GAP} {key} " "? {literal(literal(name))} "," " "? {arguments} " "?'
        return self._lark.terminal(head)

    def _parameters(self) -> list[tuple[str, Schema, bool]]:
        if (others := self._schema.rules.keys() - _OBJECT_KEYWORDS) and not self._lenient:
            raise SchemaError(f"this model's tool syntax cannot enforce {', '.join(sorted(others))} at the top level")
        return _members(self._schema)

    def _tagged(self, key: str, schema: Schema) -> str:
        if self._markers.syntax == "xml":
            before, tag, newline = literal(f"<parameter={key}>\n"), "</parameter>", "\n"
        else:
            before = self._lark.terminal(f'{GAP} {literal(f"<arg_key>{key}</arg_key>")} {GAP} "<arg_value>"')
            tag, newline = "</arg_value>", ""
        if plain := schema.plain_string:
            value = self._string(plain, "", newline, tag, null=literal(f"null{newline}{tag}"))
        else:
            value = f"{self._lark.json(schema, self._lenient)} {literal(newline + tag)}"
        return self._lark.rule(f"{before} {value} {literal(newline) if newline else ''}")

    def _string(self, plain: PlainString, before: str, newline: str, closer: str, null: str) -> str:
        opening = literal(before) if before else ""
        if plain.choices is not None:
            options = [literal(before + choice + newline + closer) for choice in plain.choices]
        elif not plain.shortest and plain.longest is None:
            options = [f"{opening} {ANY} {literal(closer)}"]
        else:
            length = f"/(?s:.{{{int(plain.shortest)},{'' if plain.longest is None else int(plain.longest)}}})/"
            text = self._lark.terminal(f"{length} & ~({ANY} {literal(closer)} {ANY})")
            options = [f"{opening} {text} {literal(newline + closer)}"]
        return self._lark.shortest(either(options + [null] * plain.nullable))

    def _gemma_value(self, schema: Schema, depth: int) -> str:
        rules, native = schema.rules, depth < _NATIVE_DEPTH
        if plain := schema.plain_string:
            return self._string(plain, GEMMA_QUOTE, "", GEMMA_QUOTE, null='"null"')
        if native and rules.get("type") == "array" and rules.keys() == {"type", "items"}:
            item = self._gemma_value(schema.part(rules["items"]), depth + 1)
            return self._lark.rule(f'"[" ({item} ("," {item})*)? "]"')
        if native and rules.get("type") == "object" and rules.get("properties") and rules.keys() <= _OBJECT_KEYWORDS:
            return self._gemma_object(schema, depth)
        return self._lark.json(schema, self._lenient)

    def _gemma_object(self, schema: Schema, depth: int) -> str:
        """Keys are sorted, as its template writes them. Built from the last, for the commas between optional ones."""
        lark = self._lark
        first = rest = lark.rule('"}"')
        for key, member, optional in sorted(_members(schema), key=lambda it: it[0].lower(), reverse=True):
            name = key if re.fullmatch(r"[\w.-]+", key) else literal(key)
            pair = lark.rule(f"{literal(name + ':')} {self._gemma_value(member, depth + 1)}")
            first = lark.rule(f"{pair} {rest}" + f" | {first}" * optional)
            rest = lark.rule(f'("," {pair}){"?" * optional} {rest}')
        return lark.rule(f'"{{" {first}')


def _lists_all_it_needs(rules: dict[str, Any]) -> bool:
    listed, required = rules.get("properties", {}), rules.get("required", [])
    plain = rules.keys() <= _OBJECT_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    return plain and all(isinstance(key, str) and key in listed for key in required)


def _members(schema: Schema) -> list[tuple[str, Schema, bool]]:
    """Each key, its schema, and whether it may be left out."""
    listed, required = schema.rules.get("properties", {}), schema.rules.get("required", [])
    return [
        (key, schema.part(listed[key]) if key in listed else schema.member(key), key not in required)
        for key in dict.fromkeys([*listed, *required])
        if listed.get(key) is not False
    ]
