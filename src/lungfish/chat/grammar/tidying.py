"""Rewrites what pydantic and zod put in a schema, and llguidance lacks, into something that allows the same values."""

import re
from typing import Any

from lungfish.chat.schema import BY_NAME, NESTED
from lungfish.messages.conversation import Conversation

# Any other format, such as pydantic's "path", only annotates.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NOT_REGULAR = re.compile(r"(?<!\\)(\(\?<?[=!]|\\[1-9])")  # Look-around and back-references.


def tidied(conversation: Conversation) -> Conversation:
    tools = tuple(
        tool.model_copy(update={"parameters": _tidy(tool.parameters, lenient=not tool.strict)})
        for tool in conversation.tools
    )
    output_schema = _tidy(conversation.output_schema, lenient=False)
    return conversation.model_copy(update={"tools": tools, "output_schema": output_schema})


def _tidy(node: Any, lenient: bool) -> Any:
    """`lenient` also drops the patterns that cannot be enforced."""
    if not isinstance(node, dict):
        return [_tidy(item, lenient) for item in node] if isinstance(node, list) else node
    if node.get("not") == {}:
        return {"allOf": [False]}
    tidy: dict[str, Any] = {}
    for keyword, value in node.items():
        if keyword in (*BY_NAME, "$defs", "definitions") and isinstance(value, dict):
            tidy[keyword] = {name: _tidy(member, lenient) for name, member in value.items()}
        elif keyword in NESTED:
            tidy[keyword] = _tidy(value, lenient)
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
