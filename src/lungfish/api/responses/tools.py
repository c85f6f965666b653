"""Namespaces and custom tools. A model sees plain functions, and its calls are turned back on the way out."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from lungfish.api import turns
from lungfish.api.body import BY_TYPE, Items, JsonObject, Name, Other
from lungfish.api.openai.request import Function
from lungfish.message import Json
from lungfish.messages.conversation import Tool

_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_STRING_OPENS = re.compile(r'\s*\{\s*"\w*"\s*:\s*"')
_LONGEST_OPENING = 256
# The body of a JSON string, up to its closing quote or an unfinished escape. A high surrogate needs what follows it.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}(?:\\u\w{4}|(?=[^\\]|\\[^u])))*+')


class FunctionTool(Function):
    type: Literal["function"]


class CustomFormat(JsonObject):
    syntax: str = ""
    definition: str = ""


class CustomTool(JsonObject):
    """Takes free text in place of JSON."""

    type: Literal["custom"]
    name: Name
    description: str = ""
    format: CustomFormat | None = None


class Namespace(JsonObject):
    type: Literal["namespace"]
    name: Name
    tools: Items[Annotated[FunctionTool | CustomTool | Other, BY_TYPE]] = []


# Tools of other types, such as `web_search`, run on OpenAI's servers.
AnyTool = Annotated[FunctionTool | CustomTool | Namespace | Other, BY_TYPE]


@dataclass(frozen=True)
class Origin:
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    custom: bool = False

    @property
    def flat_name(self) -> str:
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


def flatten(tools: Iterable[AnyTool], deferred: bool = False) -> list[tuple[Origin, Tool]]:
    found = []
    for tool in tools:
        namespace, members = (tool.name, tool.tools) if isinstance(tool, Namespace) else ("", [tool])
        for member in members:
            match member:
                case FunctionTool(name=name, description=description, parameters=parameters, strict=strict):
                    origin = Origin(name, namespace)
                    found.append((origin, turns.tool(origin.flat_name, description, parameters, strict, deferred)))
                case CustomTool(name=name):
                    origin = Origin(name, namespace, custom=True)
                    found.append((origin, turns.tool(origin.flat_name, _describe(member), _INPUT, False, deferred)))
    return found


def as_function(tool: Tool) -> Json:
    """For a response's `tools`. OpenResponses knows only functions, which is also what the model sees."""
    fields = {"description": tool.description or None, "parameters": tool.parameters, "strict": tool.strict}
    return {"type": "function", "name": tool.name, **fields}


def _describe(tool: CustomTool) -> str:
    grammar = tool.format
    rule = f"It follows this {grammar.syntax} grammar:\n{grammar.definition}" if grammar and grammar.definition else ""
    return turns.paragraphs([tool.description, f"Give the tool's whole text as the string `input`. {rule}".strip()])


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class CustomInput:
    """Reads a custom tool's text out of `{"input": "..."}` while the model writes it."""

    def __init__(self) -> None:
        self._unread = ""
        self._state: Literal["before", "inside", "after"] = "before"
        self.found = False

    def feed(self, arguments: str) -> str:
        if self._state == "after":
            return ""
        self._unread += arguments
        if self._state == "before":
            if not (opening := _STRING_OPENS.match(self._unread)):
                self._state = "after" if len(self._unread) > _LONGEST_OPENING else "before"
                return ""
            self._state, self._unread, self.found = "inside", self._unread[opening.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole is not None
        self._unread = self._unread[whole.end() :]
        if self._unread.startswith('"'):
            self._state = "after"
        try:
            text: str = json.loads(f'"{whole[0]}"', strict=False)
        except ValueError:
            return whole[0]  # A bad escape. The call will end as incomplete.
        return text
