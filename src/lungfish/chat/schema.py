"""Reads a client's JSON schema, which may be any JSON at all, and prepares it for llguidance."""

import json
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from lungfish.message import Json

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
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_DOCUMENT_KEYS = {"$schema", "$id", "$comment", "$defs", "definitions"}
# The keywords that hold schemas: by name, and alone or in a list.
_BY_NAME = ("properties", "patternProperties")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
# Any other format, such as pydantic's "path", only annotates.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NOT_REGULAR = re.compile(r"(?<!\\)(\(\?<?[=!]|\\[1-9])")  # Look-around and back-references.


def _type_name(value: object) -> str | None:
    return _TYPE_NAMES.get(type(value))


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def typed(text: str, types: frozenset[str]) -> str:
    """Text as the JSON of a type that the schema allows. Failing that it stays a string, for the tool to judge."""
    word = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(word)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return to_json(text)
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return str(int(value))
    return word if _type_name(value) in types else to_json(text)


@dataclass(frozen=True)
class Schema:
    """A part of a schema, with the whole that its references point into."""

    node: Any
    root: Json

    @classmethod
    def of(cls, root: Json) -> "Schema":
        return cls(root, root)

    @property
    def rules(self) -> Json:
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

    def _with_branches(self) -> list[Json]:
        """Its own rules, and those of all that it combines or refers to."""
        found, waiting, seen = [], [self.node], set()
        while waiting:
            if id(node := waiting.pop()) in seen:
                continue
            seen.add(id(node))
            found.append(rules := self.part(node).rules)
            for key in ("anyOf", "oneOf", "allOf"):
                waiting += _listed(rules, key)
            if "$ref" in rules:
                waiting.append(self.target(rules["$ref"]))
        return found

    @property
    def keys(self) -> dict[str, None]:
        """The properties that it lists, in order."""
        listed = (r["properties"] for r in self._with_branches() if isinstance(r.get("properties"), dict))
        return dict.fromkeys(key for properties in listed for key in properties)

    @property
    def required(self) -> list[str]:
        return [key for key in _listed(self.rules, "required") if isinstance(key, str)]

    @property
    def items(self) -> "Schema":
        """What an array's items must be."""
        return self.part(next((r["items"] for r in self._with_branches() if "items" in r), {}))

    def member(self, key: str, unforeseen: Json | None = None) -> "Schema":
        """What a property must be. By default, one that the schema does not foresee is taken for a string."""
        branches = self._with_branches()
        listed = [
            r["properties"][key] for r in branches if isinstance(r.get("properties"), dict) and key in r["properties"]
        ]
        if listed:
            return self.part(listed[0] if len(listed) == 1 else {"anyOf": listed})
        others = branches[0].get("additionalProperties")
        return self.part(
            others if isinstance(others, dict) else {"type": "string"} if unforeseen is None else unforeseen
        )

    @property
    def types(self) -> frozenset[str]:
        named: list[object] = []
        for rules in self._with_branches():
            named += declared if isinstance(declared := rules.get("type"), list) else [declared]
            named += map(_type_name, _listed(rules, "enum"))
            named += [_type_name(rules["const"])] if "const" in rules else []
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


def tidied(node: Any, lenient: bool) -> Any:
    """Rewrites what pydantic and zod write, and llguidance lacks, into something that allows the same values.

    `lenient` also drops the patterns that cannot be enforced.
    """
    if not isinstance(node, dict):
        return [tidied(item, lenient) for item in node] if isinstance(node, list) else node
    if node.get("not") == {}:
        return {"allOf": [False]}
    tidy: Json = {}
    for keyword, value in node.items():
        if keyword in (*_BY_NAME, "$defs", "definitions") and isinstance(value, dict):
            tidy[keyword] = {name: tidied(member, lenient) for name, member in value.items()}
        elif keyword in _NESTED:
            tidy[keyword] = tidied(value, lenient)
        elif keyword == "$ref" and value == "":
            tidy[keyword] = "#"  # The same, in the spelling that is rewritten when a part is compiled alone.
        elif not _can_go(keyword, value, lenient):
            tidy[keyword] = value
    return tidy


def _can_go(keyword: str, value: Any, lenient: bool) -> bool:
    match keyword:
        case "format":
            return value not in _FORMATS
        case "propertyNames":
            return value in (True, {}, {"type": "string"})
        case "uniqueItems":
            return value is False
        case "pattern":
            return lenient and bool(_NOT_REGULAR.search(str(value)))
    return False


def endless_reference(schema: Schema) -> str | None:
    """One that no finite value satisfies. llguidance compiles it, and then no reply can be finished."""
    endless = dict(reversed(_reachable(schema).items()))  # Those found last tend to depend on none.
    while True:
        before = len(endless)
        for reference, target in list(endless.items()):
            if _can_end(target, endless):
                del endless[reference]
        if len(endless) == before:
            return next(iter(endless), None)


def _reachable(schema: Schema) -> Json:
    targets: Json = {}
    waiting = [schema.node]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            for keyword, value in node.items():
                if keyword in _BY_NAME and isinstance(value, dict):
                    waiting += value.values()
                elif keyword in _NESTED:
                    waiting += value if isinstance(value, list) else [value]
            if isinstance(reference := node.get("$ref"), str) and reference not in targets:
                targets[reference] = schema.target(reference)
                waiting.append(targets[reference])
    return targets


def _can_end(node: Any, endless: Json) -> bool:
    if not isinstance(node, dict):
        return node is not False
    if str(node.get("$ref")) in endless or not all(_can_end(it, endless) for it in _listed(node, "allOf")):
        return False
    for keyword in ("anyOf", "oneOf"):
        if keyword in node and not any(_can_end(it, endless) for it in _listed(node, keyword)):
            return False
    types = _listed(node, "type") or [node.get("type")]
    return any(all(_can_end(it, endless) for it in _needed(node, kind)) for kind in types)


def _needed(node: Json, kind: object) -> list[Any]:
    """The schemas of what a value of this type must hold."""
    if kind == "object" and isinstance(listed := node.get("properties", {}), dict):
        others = None if "patternProperties" in node else node.get("additionalProperties")
        return [listed.get(str(key), others) for key in _listed(node, "required")]
    if kind == "array" and isinstance(fewest := node.get("minItems"), int):
        return [*_listed(node, "prefixItems"), node.get("items")][:fewest]
    return []


def _listed(node: Json, keyword: str) -> list[Any]:
    return value if isinstance(value := node.get(keyword), list) else []
