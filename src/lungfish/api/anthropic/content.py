"""The content blocks of a message, and the turns that they make."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from lungfish.api import turns
from lungfish.api.errors import invalid
from lungfish.api.shapes import (
    Items,
    Name,
    Other,
    Shape,
    default_type,
    other_types,
    string_as,
)
from lungfish.messages.conversation import (
    AssistantTurn,
    SystemTurn,
    Tool,
    ToolCall,
    ToolTurn,
    Turn,
    UserTurn,
)

# Records of what Anthropic's own servers did, in a conversation that began there, and changes of tools.
_SKIPPED = re.compile(r"redacted_thinking|\w+_tool_(use|result|listing)|tool_removal|compaction|fallback")

AS_TEXT = string_as(lambda text: [{"type": "text", "text": text}])


class TextBlock(Shape):
    type: Literal["text"]
    text: str


class DocumentSource(Shape):
    type: str
    data: str = ""


class Document(Shape):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""


class ToolReference(Shape):
    type: Literal["tool_reference"]
    tool_name: str


_ResultBlock = Annotated[
    TextBlock | Document | ToolReference | Other,
    Field(discriminator="type"),
    other_types("text", "document", "tool_reference"),
]


class ToolResult(Shape):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[_ResultBlock], AS_TEXT] = []
    is_error: bool = False


class ToolUse(Shape):
    type: Literal["tool_use"]
    id: str
    name: Name
    input: dict[str, Any] = {}


class ThinkingBlock(Shape):
    type: Literal["thinking"]
    thinking: str = ""


class ToolShape(Shape):
    type: Literal["custom"]
    name: Name
    description: str = ""
    input_schema: dict[str, Any] = {}
    strict: bool = False
    defer_loading: bool = False

    def tool(self, deferred: bool = False) -> Tool:
        return turns.tool(self.name, self.description, self.input_schema, self.strict, self.defer_loading or deferred)


# Tools of other types run on Anthropic's servers, or have a schema that only Claude knows.
AnyTool = Annotated[ToolShape | Other, Field(discriminator="type"), other_types("custom"), default_type("custom")]


class AddedTool(Shape):
    name: str = ""
    definition: AnyTool | None = None


class ToolAddition(Shape):
    type: Literal["tool_addition"]
    tool: AddedTool


_AnyBlock = TextBlock | Document | ToolReference | ToolAddition | ToolResult | ToolUse | ThinkingBlock | Other
_Block = Annotated[
    _AnyBlock,
    Field(discriminator="type"),
    other_types("text", "document", "tool_reference", "tool_addition", "tool_result", "tool_use", "thinking"),
]


class MessageShape(Shape):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_Block], AS_TEXT]


class Announcer:
    """Spells out each deferred tool once, where it is first referred to."""

    def __init__(self, tools: dict[str, Tool]) -> None:
        self._unseen = {name: tool for name, tool in tools.items() if tool.deferred}

    def refer(self, name: str) -> str:
        tool = self._unseen.pop(name, None)
        return turns.announce(tool) if tool else f"Tool: {name}"


def assistant_turn(message: MessageShape, path: str) -> AssistantTurn:
    texts, thoughts, calls = [], [], []
    for index, block in enumerate(message.content):
        match block:
            case TextBlock():
                texts.append(block.text)
            case ThinkingBlock():
                thoughts.append(block.thinking)
            case ToolUse():
                arguments = json.dumps(block.input, ensure_ascii=False)
                calls.append(ToolCall(id=block.id, name=block.name, arguments=arguments))
            case _:
                _skip(block, f"{path}.{index}", message.role)
    return AssistantTurn(text="".join(texts), thinking="".join(thoughts), calls=tuple(calls))


def other_turns(message: MessageShape, path: str, announcer: Announcer) -> Iterator[Turn]:
    """Results come first, since templates want them right after their calls."""
    texts, results = [], 0
    for index, block in enumerate(message.content):
        if isinstance(block, ToolResult):
            text = turns.paragraphs(_result_text(item, announcer) for item in block.content)
            yield ToolTurn(call_id=block.tool_use_id, text=text, is_error=block.is_error)
            results += 1
        elif (shown := _text(block, announcer)) is not None:
            texts.append(shown)
        else:
            _skip(block, f"{path}.{index}", message.role)
    if any(texts) or not results:
        text = turns.paragraphs(texts)
        yield SystemTurn(text=text) if message.role == "system" else UserTurn(text=text)


def _text(block: _AnyBlock, announcer: Announcer) -> str | None:
    match block:
        case TextBlock():
            return block.text
        case Document(source=DocumentSource(type="text", data=data)):
            return turns.paragraphs([block.title, data])
        case ToolReference(tool_name=name) | ToolAddition(tool=AddedTool(definition=ToolShape(name=name))):
            return announcer.refer(name)
        case ToolAddition(tool=AddedTool(name=name)):
            return announcer.refer(name) if name else ""
    return None


def _result_text(block: _AnyBlock, announcer: Announcer) -> str:
    text = _text(block, announcer)
    return turns.left_out(block.kind if isinstance(block, Other) else block.type) if text is None else text


def _skip(block: _AnyBlock, path: str, role: str) -> None:
    """Passes over a block that a model can do without, and refuses any other."""
    match block:
        case Other(kind=kind) if _SKIPPED.fullmatch(kind):
            return
        case Other(kind=kind) | Document(type=kind):
            raise turns.text_only(path, kind)
    raise invalid(path, f"a {block.type} block cannot be in a message whose role is {role}.")
