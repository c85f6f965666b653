"""The body of `/v1/messages`, and its translation."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from lungfish.api import turns
from lungfish.api.anthropic.content import (
    AS_TEXT,
    Announcer,
    AnyTool,
    MessageShape,
    TextBlock,
    ToolAddition,
    ToolShape,
    assistant_turn,
    other_turns,
)
from lungfish.api.anthropic.writer import MessageWriter
from lungfish.api.shapes import (
    Count,
    EffortName,
    Generating,
    Items,
    MaxTokens,
    Shape,
    StopStrings,
    ThinkingShape,
    thinking,
)
from lungfish.api.writer import Source
from lungfish.front.stream import GenerationRequest
from lungfish.messages.conversation import (
    AssistantTurn,
    Conversation,
    NamedTool,
    SystemTurn,
    Tool,
    Turn,
)

# Claude Code opens its system prompt with this line. It varies, so it would spoil every prefix.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


class ToolChoiceShape(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> turns.ToolChoice:
        if self.type == "tool":
            return NamedTool(name=self.name)
        return "required" if self.type == "any" else self.type


class OutputFormat(Shape):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Shape):
    effort: EffortName | None = None
    format: OutputFormat | None = None


class CountBody(Generating):
    names: ClassVar[dict[str, str]] = {
        "output_schema": "output_config.format",
        "template_arguments": "chat_template_kwargs",
    }

    messages: Annotated[Items[MessageShape], Field(min_length=1)]
    system: Annotated[Items[TextBlock], AS_TEXT] = []
    tools: Items[AnyTool] = []
    tool_choice: ToolChoiceShape | None = None
    thinking: ThinkingShape | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # The older place of `output_config.format`.
    chat_template_kwargs: dict[str, Any] = {}

    def request(self) -> GenerationRequest:
        return GenerationRequest(self.model, self._conversation())

    def _conversation(self) -> Conversation:
        tools = turns.distinct(self._tools())
        history = turns.merged(self._turns({tool.name: tool for tool in tools}))
        choice = self.tool_choice or ToolChoiceShape()
        config = self.output_config or OutputConfig()
        output = config.format or self.output_format
        last = history[-1]
        return Conversation(
            turns=history,
            tools=tools,
            tool_choice=turns.checked_choice(choice.choice(), tools),
            parallel_calls=not choice.disable_parallel_tool_use,
            thinking=thinking(config.effort, self.thinking),
            output_schema=output.json_schema if output else None,
            continue_last_turn=isinstance(last, AssistantTurn) and not last.calls,
            template_arguments=self.chat_template_kwargs,
        )

    def _tools(self) -> Iterator[Tool]:
        yield from (shape.tool() for shape in self.tools if isinstance(shape, ToolShape))
        for message in self.messages:
            for block in message.content:
                if isinstance(block, ToolAddition) and isinstance(block.tool.definition, ToolShape):
                    yield block.tool.definition.tool(deferred=True)

    def _turns(self, tools: dict[str, Tool]) -> Iterator[Turn]:
        if system := turns.paragraphs(_BILLING_HEADER.sub("", block.text) for block in self.system):
            yield SystemTurn(text=system)
        announcer = Announcer(tools)
        for index, message in enumerate(self.messages):
            path = f"messages.{index}.content"
            if message.role == "assistant":
                yield assistant_turn(message, path)
            else:
                yield from other_turns(message, path, announcer)


class MessagesBody(CountBody):
    max_tokens: MaxTokens
    stop_sequences: StopStrings = []
    top_k: Count | None = None

    def request(self) -> GenerationRequest:
        return self._request(self._conversation(), self.max_tokens, self.stop_sequences)

    def writer(self, source: Source, created: int) -> MessageWriter:
        return MessageWriter(source, created, self.return_progress)
