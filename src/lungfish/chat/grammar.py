"""The parts from which a syntax builds its grammar, in llguidance's Lark notation.

A grammar describes text, as the parser of a reply sees it. Each method returns an expression to use in further rules.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lungfish.chat.parsing.marks import Head
from lungfish.chat.schema import PlainString, Schema, to_json
from lungfish.message import Json
from lungfish.messages.conversation import Tool
from lungfish.messages.reply_format import Stage, ThoughtMarkers

ANY = "/(?s:.*)/"
GAP = r"/[ \n]{1,2}/?"
MAX_SIZE = 1 << 22  # Characters. References can make a grammar far larger than its schemas.
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}

# Space is bounded, or a weak model would write it for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class SchemaError(Exception):
    """A schema that cannot be enforced."""


literal = to_json  # Lark quotes text as JSON does.


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def head_rule(head: Head, name: str) -> str:
    attribute = f"{literal(''.join(head.attribute))} /({head.attribute_rule})/" if head.attribute else ""
    return f"{literal(''.join(head.open) + name)} {attribute} {literal(''.join(head.close)) if head.close else ''}"


class Lark:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size = 0

    def rule(self, body: str) -> str:
        return self._add("r", f": {body}")

    def terminal(self, body: str) -> str:
        """One lexeme. The lexer never backtracks, so alternatives that differ only at their end must each be one."""
        return self._add("T", f": {body}")

    def shortest(self, body: str) -> str:
        """A lexeme that ends as soon as it can."""
        return self._add("r", f"[lazy]: {self.terminal(body)}")

    def repeated(self, item: str, separator: str, most: int | None) -> str:
        """At least one."""
        further = f"({separator and literal(separator)} {item})" + (f"{{0,{most - 1}}}" if most else "*")
        return item if most == 1 else f"{item} {further}"

    def separated(self, members: list[tuple[str, bool]], separator: str, closer: str) -> str:
        """Each in order, unless it may be left out. Built from the last, for the separators between optional ones."""
        first = rest = self.rule(literal(closer))
        for body, optional in reversed(members):
            member = self.rule(body)
            first = self.rule(f"{member} {rest}" + f" | {first}" * optional)
            rest = self.rule(f"({literal(separator)} {member}){'?' * optional} {rest}")
        return first

    def _add(self, prefix: str, definition: str) -> str:
        self._size += len(definition)
        if self._size > MAX_SIZE:
            raise SchemaError(f"the grammar would be longer than {MAX_SIZE:,} characters")
        name = f"{prefix}{len(self._lines)}"
        self._lines.append(name + definition)
        return name

    def json(self, schema: Schema, lenient: bool = False) -> str:
        """`lenient` passes over the keywords that llguidance lacks."""
        node = schema.node if isinstance(schema.node, dict) else {"allOf": [schema.node]}
        if node is not schema.root and '"$ref": "#' in json.dumps(node):
            root = {key: value for key, value in schema.root.items() if key != "$id"}
            text = json.dumps({"allOf": [node], "$defs": {"root": root}})
            node = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self.rule("%json " + json.dumps(node | {"x-guidance": _JSON_LAYOUT | {"lenient": lenient}}))

    def finish(self, start: str) -> str:
        # Forcing would allow only the tokenizer's own cut of a fixed text, and the model may prefer another.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])


class CallGrammar:
    """For the arguments of one tool."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self.lark = lark
        self._lenient = not tool.strict
        # A model should not make up parameters, though JSON Schema allows them unless told otherwise.
        rules = Schema.of(tool.parameters).rules
        closed = {"additionalProperties": False} if _lists_all_it_needs(rules) else {}
        # The top of a recursive schema is a reference, beside which `closed` would forbid every property.
        written = {keyword: value for keyword, value in tool.parameters.items() if keyword != "$ref"}
        self.schema = Schema.of({"type": "object"} | closed | written | rules)

    def json(self, schema: Schema) -> str:
        return self.lark.json(schema, self._lenient)

    def check_plain_object(self) -> None:
        if (others := self.schema.rules.keys() - OBJECT_KEYWORDS) and not self._lenient:
            raise SchemaError(f"this model's tool syntax cannot enforce {', '.join(sorted(others))} at the top level")

    def tagged(self, before: Callable[[str], str], closer: str, pad: str = "", gap: str = "") -> str:
        """Each argument between tags. `before` gives the expression for a key's tag."""
        self.check_plain_object()
        lark, after = self.lark, gap and literal(gap)
        return " ".join(
            lark.rule(f"{lark.terminal(before(key))} {self.tagged_value(schema, closer, pad)} {after}") + "?" * optional
            for key, schema, optional in members(self.schema)
        )

    def tagged_value(self, schema: Schema, closer: str, pad: str = "") -> str:
        """Through its closer. A string has no quotes."""
        if plain := schema.plain_string:
            return self.string(plain, "", closer, null=f"null{pad}{closer}", newline=pad)
        return f"{self.json(schema)} {literal(pad + closer)}"

    def string(self, plain: PlainString, opener: str, closer: str, null: str, newline: str = "") -> str:
        """A string in which nothing is escaped."""
        opening = opener and literal(opener)
        if plain.choices is not None:
            options = [literal(opener + choice + newline + closer) for choice in plain.choices]
        elif not plain.shortest and plain.longest is None:
            options = [f"{opening} {ANY} {literal(closer)}"]
        else:
            length = f"/(?s:.{{{int(plain.shortest)},{'' if plain.longest is None else int(plain.longest)}}})/"
            text = self.lark.terminal(f"{length} & ~({ANY} {literal(closer)} {ANY})")
            options = [f"{opening} {text} {literal(newline + closer)}"]
        return self.lark.shortest(either(options + [literal(null)] * plain.nullable))


def _lists_all_it_needs(rules: Json) -> bool:
    listed, required = rules.get("properties", {}), rules.get("required", [])
    plain = rules.keys() <= OBJECT_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    return plain and all(isinstance(key, str) and key in listed for key in required)


def members(schema: Schema) -> list[tuple[str, Schema, bool]]:
    """Each key, its schema, and whether it may be left out."""
    listed, required = schema.rules.get("properties", {}), schema.rules.get("required", [])
    return [
        (key, schema.part(listed[key]) if key in listed else schema.member(key), key not in required)
        for key in dict.fromkeys([*listed, *required])
        if listed.get(key) is not False
    ]


@dataclass(frozen=True)
class ReplyGrammar:
    """For a whole reply: perhaps a thought, then an answer, calls, or both."""

    lark: Lark
    thought_markers: ThoughtMarkers | None
    stage: Stage
    call: str | None  # A call of any tool, or a section of them, from just after its opening mark.
    output: str | None  # The structured answer.
    forced: bool  # The reply must be calls.
    most_calls: int | None  # How often `call` may stand.

    @property
    def mixed(self) -> bool:
        """Whether both prose and calls are allowed."""
        return bool(self.call) and not self.forced and not self.output

    @property
    def not_a_thought(self) -> str:
        """A condition to append to a lexeme of prose."""
        return rf" & ~(/\s*/ {literal(self.thought_markers.open)} {ANY})" if self.thought_markers else ""

    def thought(self) -> str:
        markers = self.thought_markers
        if markers and self.stage == "opened":
            return self.lark.shortest(f"{ANY} {literal(markers.close)}")
        if markers and self.stage == "optional":
            return self.lark.shortest(f"{GAP} {literal(markers.open)} {ANY} {literal(markers.close)}") + "?"
        return ""

    def answer(self, opener: str) -> str:
        if self.mixed:
            lead = self.lark.shortest(f"({ANY} {literal(opener)}){self.not_a_thought}")
            return f"({lead} {self.call})* {self.lark.terminal(ANY + self.not_a_thought)}"
        lead = self.lark.terminal(f"{GAP} {literal(opener)}")
        options = [f"({lead} {self.call}){{1,{self.most_calls or 1}}}"] if self.call else []
        return either([*options, f"{GAP} {self.output}"] if self.output else options)
