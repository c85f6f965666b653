"""The body of `/v1/messages`, and its translation."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from lungfish.api import turns
from lungfish.api.anthropic.writer import MessageWriter
from lungfish.api.body import (
    AS_TEXT,
    BY_TYPE,
    EffortName,
    GenerationBody,
    Items,
    JsonObject,
    MaxTokens,
    Name,
    NonNegative,
    Other,
    SchemaFormat,
    StopStrings,
    TextPart,
    ThinkingParam,
    default_type,
)
from lungfish.api.errors import invalid
from lungfish.api.images import ImageBlock
from lungfish.front.stream import GenerationRequest, Stream
from lungfish.message import Json
from lungfish.messages.conversation import (
    AssistantTurn,
    Attachment,
    Conversation,
    NamedTool,
    SystemTurn,
    Tool,
    ToolCall,
    ToolChoice,
    Turn,
)

# Claude Code opens its system prompt with this line. It varies, so it would spoil every prefix.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
# Records of what Anthropic's own servers did, in a conversation that began there, and changes of tools.
_SKIPPED = re.compile(r"redacted_thinking|\w+_tool_(use|result|listing)|tool_removal|compaction|fallback")


class DocumentSource(JsonObject):
    type: str
    data: str = ""


class Document(JsonObject):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""


class ToolReference(JsonObject):
    type: Literal["tool_reference"]
    tool_name: str


_ResultBlock = Annotated[TextPart | ImageBlock | Document | ToolReference | Other, BY_TYPE]


class ToolResult(JsonObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[_ResultBlock], AS_TEXT] = []
    is_error: bool = False


class ToolUse(JsonObject):
    type: Literal["tool_use"]
    id: str
    name: Annotated[str, Field(min_length=1)]  # Of any length, since a model wrote it.
    input: Json = {}


class ThinkingBlock(JsonObject):
    type: Literal["thinking"]
    thinking: str = ""


class ToolParam(JsonObject):
    type: Literal["custom"]
    name: Name
    description: str = ""
    input_schema: Json = {}
    strict: bool = False
    defer_loading: bool = False

    def tool(self, deferred: bool = False) -> Tool:
        return turns.tool(self.name, self.description, self.input_schema, self.strict, self.defer_loading or deferred)


# Tools of other types run on Anthropic's servers, or have a schema that only Claude knows.
_AnyTool = Annotated[ToolParam | Other, BY_TYPE, default_type("custom")]


class AddedTool(JsonObject):
    name: str = ""
    definition: _AnyTool | None = None


class ToolAddition(JsonObject):
    type: Literal["tool_addition"]
    tool: AddedTool


_AnyBlock = (
    TextPart | ImageBlock | Document | ToolReference | ToolAddition | ToolResult | ToolUse | ThinkingBlock | Other
)


class MessageParam(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[_AnyBlock, BY_TYPE]], AS_TEXT]


class ToolChoiceParam(JsonObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return NamedTool(name=self.name)
        return "required" if self.type == "any" else self.type


class OutputConfig(JsonObject):
    effort: EffortName | None = None
    format: SchemaFormat | None = None


class CountBody(GenerationBody):
    names = {"output_schema": "output_config.format"}

    messages: Annotated[Items[MessageParam], Field(min_length=1)]
    system: Annotated[Items[TextPart], AS_TEXT] = []
    tools: Items[_AnyTool] = []
    tool_choice: ToolChoiceParam = ToolChoiceParam()
    thinking: ThinkingParam | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: SchemaFormat | None = None  # The older place of `output_config.format`.
    chat_template_kwargs: Json = {}

    def request(self) -> GenerationRequest:
        return GenerationRequest(self.model, self._conversation())

    def _conversation(self) -> Conversation:
        tools = turns.distinct(self._tools())
        history = turns.merged(self._turns({tool.name: tool for tool in tools}))
        output = self.output_config.format or self.output_format
        last = history[-1]
        return Conversation(
            turns=history,
            tools=tools,
            tool_choice=turns.checked_choice(self.tool_choice.choice(), tools),
            parallel_calls=not self.tool_choice.disable_parallel_tool_use,
            thinking=turns.thinking(self.output_config.effort, self.thinking),
            output_schema=output.output_schema if output else None,
            continue_last_turn=isinstance(last, AssistantTurn) and not last.calls,
            template_arguments=self.chat_template_kwargs,
        )

    def _tools(self) -> Iterator[Tool]:
        yield from (each.tool() for each in self.tools if isinstance(each, ToolParam))
        for message in self.messages:
            for block in message.content:
                if isinstance(block, ToolAddition) and isinstance(block.tool.definition, ToolParam):
                    yield block.tool.definition.tool(deferred=True)

    def _turns(self, tools: dict[str, Tool]) -> Iterator[Turn]:
        if system := turns.paragraphs(_BILLING_HEADER.sub("", block.text) for block in self.system):
            yield SystemTurn(text=system)
        announcer = _Announcer(tools)
        for index, message in enumerate(self.messages):
            path = f"messages.{index}.content"
            if message.role == "assistant":
                yield _assistant_turn(message, path)
            else:
                yield from _other_turns(message, path, announcer)


class MessagesBody(CountBody):
    max_tokens: MaxTokens
    stop_sequences: StopStrings = []
    top_k: NonNegative | None = None

    def request(self) -> GenerationRequest:
        return self._request(self._conversation(), self.max_tokens, self.stop_sequences)

    def writer(self, stream: Stream) -> MessageWriter:
        return MessageWriter(stream, self.return_progress)


class _Announcer:
    """Spells out each deferred tool once, where it is first referred to."""

    def __init__(self, tools: dict[str, Tool]) -> None:
        self._unseen = {name: tool for name, tool in tools.items() if tool.deferred}

    def refer(self, name: str) -> str:
        tool = self._unseen.pop(name, None)
        return turns.announce(tool) if tool else f"Tool: {name}"


def _assistant_turn(message: MessageParam, path: str) -> AssistantTurn:
    texts, thoughts, calls = [], [], []
    for index, block in enumerate(message.content):
        match block:
            case TextPart():
                texts.append(block.text)
            case ImageBlock():
                texts.append(turns.answer_text([block.attachment(path)]))
            case ThinkingBlock():
                thoughts.append(block.thinking)
            case ToolUse():
                arguments = json.dumps(block.input, ensure_ascii=False)
                calls.append(ToolCall(id=block.id, name=block.name, arguments=arguments))
            case _:
                _skip(block, f"{path}.{index}", message.role)
    return AssistantTurn(text="".join(texts), thinking="".join(thoughts), calls=tuple(calls))


def _other_turns(message: MessageParam, path: str, announcer: _Announcer) -> Iterator[Turn]:
    """Results come first, since templates want them right after their calls."""
    content, results = [], 0
    for index, block in enumerate(message.content):
        field = f"{path}.{index}"
        if isinstance(block, ToolResult):
            items = (_piece(item, f"{field}.content.{at}", announcer) for at, item in enumerate(block.content))
            yield turns.tool_turn(block.tool_use_id, items, block.is_error)
            results += 1
        elif isinstance(block, ToolUse | ThinkingBlock) or _is_skipped(block):
            _skip(block, field, message.role)
        else:
            content.append(_piece(block, field, announcer))
    if any(content) or not results:
        yield turns.message_turn(message.role, content)


def _piece(block: _AnyBlock, field: str, announcer: _Announcer) -> turns.Piece:
    match block:
        case TextPart() | ImageBlock() | Other():
            return turns.piece(block, field)
        case Document(source=DocumentSource(type="text", data=data)):
            return turns.paragraphs([block.title, data])
        case ToolReference(tool_name=name) | ToolAddition(tool=AddedTool(definition=ToolParam(name=name))):
            return announcer.refer(name)
        case ToolAddition(tool=AddedTool(name=name)):
            return announcer.refer(name) if name else ""
    return Attachment(field=field, kind=block.type)


def _is_skipped(block: _AnyBlock) -> bool:
    return isinstance(block, Other) and bool(_SKIPPED.fullmatch(block.kind))


def _skip(block: _AnyBlock, path: str, role: str) -> None:
    """Passes over a block that a model can do without, and refuses any other."""
    if not _is_skipped(block):
        kind = block.kind if isinstance(block, Other) else block.type
        raise invalid(path, f"a block of type {kind!r} cannot be in a message whose role is {role}.")
