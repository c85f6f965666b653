"""Finds a reference that no finite value satisfies. llguidance compiles one, and then no reply can be finished."""

from typing import Any

from lungfish.chat.schema import Schema, subschemas


def endless_reference(schema: Schema) -> str | None:
    targets = _reachable(schema)
    endless = dict(reversed(targets.items()))  # Those found last tend to depend on none.
    while True:
        before = len(endless)
        for reference, target in list(endless.items()):
            if _can_end(target, endless):
                del endless[reference]
        if len(endless) == before:
            return next(iter(endless), None)


def _reachable(schema: Schema) -> dict[str, Any]:
    targets: dict[str, Any] = {}
    waiting = [schema.node]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            waiting += subschemas(node)
            if isinstance(reference := node.get("$ref"), str) and reference not in targets:
                targets[reference] = schema.target(reference)
                waiting.append(targets[reference])
    return targets


def _can_end(node: Any, endless: dict[str, Any]) -> bool:
    if not isinstance(node, dict):
        return node is not False
    if str(node.get("$ref")) in endless or not all(_can_end(it, endless) for it in _listed(node, "allOf")):
        return False
    for keyword in ("anyOf", "oneOf"):
        if keyword in node and not any(_can_end(it, endless) for it in _listed(node, keyword)):
            return False
    types = _listed(node, "type") or [node.get("type")]
    return any(all(_can_end(it, endless) for it in _needed(node, kind)) for kind in types)


def _needed(node: dict[str, Any], kind: object) -> list[Any]:
    """The schemas of what a value of this type must hold."""
    if kind == "object" and isinstance(listed := node.get("properties", {}), dict):
        others = None if "patternProperties" in node else node.get("additionalProperties")
        return [listed.get(str(key), others) for key in _listed(node, "required")]
    if kind == "array" and isinstance(fewest := node.get("minItems"), int):
        return [*_listed(node, "prefixItems"), node.get("items")][:fewest]
    return []


def _listed(node: dict[str, Any], keyword: str) -> list[Any]:
    return value if isinstance(value := node.get(keyword), list) else []
