"""Questions about a tool's JSON schema, which may be any JSON at all."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ALL_TYPES = frozenset(_TYPE_NAMES.values())
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_DOCUMENT_KEYS = {"$schema", "$id", "$comment", "$defs", "definitions"}
# The keywords that hold schemas: by name, and alone or in a list.
BY_NAME = ("properties", "patternProperties")
NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def type_name(value: object) -> str | None:
    return _TYPE_NAMES.get(type(value))


def subschemas(node: dict[str, Any]) -> Iterator[Any]:
    for keyword, value in node.items():
        if keyword in BY_NAME and isinstance(value, dict):
            yield from value.values()
        elif keyword in NESTED:
            yield from value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Schema:
    """A part of a schema, with the whole that its references point into."""

    node: Any
    root: dict[str, Any]

    @property
    def rules(self) -> dict[str, Any]:
        """The keywords that limit a value, behind any lone reference."""
        node, followed = self.node, set()
        while isinstance(node, dict):
            rules = {key: value for key, value in node.items() if key not in _ANNOTATIONS and key not in _DOCUMENT_KEYS}
            if rules.keys() != {"$ref"} or str(rules["$ref"]) in followed:
                return rules
            followed.add(str(rules["$ref"]))
            if (node := self.target(rules["$ref"])) is None:
                return rules
        return {}

    def target(self, reference: object) -> Any:
        """None unless the reference is a pointer to something in the root."""
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        node: Any = self.root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(node, list):
                node = {str(place): item for place, item in enumerate(node)}
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node

    def part(self, node: Any) -> "Schema":
        return Schema(node, self.root)

    def _with_branches(self) -> list[dict[str, Any]]:
        """Its own rules, and those of all that it combines or refers to."""
        found, waiting, seen = [], [self.node], set()
        while waiting:
            if id(node := waiting.pop()) in seen:
                continue
            seen.add(id(node))
            found.append(rules := self.part(node).rules)
            for key in ("anyOf", "oneOf", "allOf"):
                waiting += rules[key] if isinstance(rules.get(key), list) else []
            if "$ref" in rules:
                waiting.append(self.target(rules["$ref"]))
        return found

    def member(self, key: str) -> "Schema":
        """What a property must be. One that the schema does not foresee is taken for a string."""
        branches = self._with_branches()
        listed = [
            r["properties"][key] for r in branches if isinstance(r.get("properties"), dict) and key in r["properties"]
        ]
        if listed:
            return self.part(listed[0] if len(listed) == 1 else {"anyOf": listed})
        others = branches[0].get("additionalProperties")
        return self.part(others if isinstance(others, dict) else {"type": "string"})

    @property
    def types(self) -> frozenset[str]:
        named: list[object] = []
        for rules in self._with_branches():
            named += declared if isinstance(declared := rules.get("type"), list) else [declared]
            named += map(type_name, rules["enum"]) if isinstance(rules.get("enum"), list) else []
            named += [type_name(rules["const"])] if "const" in rules else []
            named += ["null"] if rules.get("nullable") is True and "type" in rules else []
        types = ALL_TYPES.intersection(name.lower() for name in named if isinstance(name, str))
        return (types | {"integer"} if "number" in types else types) or ALL_TYPES

    @property
    def plain_string(self) -> "PlainString | None":
        """Set if a grammar can hold the value to this schema while it is written without quotes."""
        rules, nullable = self.rules, "null" in self.types
        if rules.keys() == {"anyOf"} and isinstance(rules["anyOf"], list):
            others = [r for node in rules["anyOf"] if (r := self.part(node).rules) != {"type": "null"}]
            rules = others[0] if len(others) == 1 else rules
        if self.types - {"null"} != {"string"}:
            return None
        if rules.keys() <= {"type", "minLength", "maxLength"}:
            return PlainString(nullable, None, rules.get("minLength", 0), rules.get("maxLength"))
        if rules.keys() - {"type"} in ({"enum"}, {"const"}):
            choices = rules["enum"] if "enum" in rules else [rules["const"]]
            if isinstance(choices, list):
                return PlainString(None in choices, tuple(choice for choice in choices if isinstance(choice, str)))
        return None


@dataclass(frozen=True)
class PlainString:
    nullable: bool
    choices: tuple[str, ...] | None
    shortest: int = 0
    longest: int | None = None
