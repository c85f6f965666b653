"""The bodies of `/v1/chat/completions` and `/v1/completions`, and their translation."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from lungfish.api import turns
from lungfish.api.errors import invalid
from lungfish.api.openai.writer import ChatWriter, CompletionWriter, Options
from lungfish.api.shapes import (
    Count,
    EffortName,
    Generating,
    Integer,
    Items,
    MaxTokens,
    Name,
    Other,
    Shape,
    StopStrings,
    ThinkingShape,
    TokenId,
    TopLogprobs,
    other_types,
    refused,
    string_as,
    thinking,
)
from lungfish.api.writer import Source
from lungfish.front.stream import GenerationRequest
from lungfish.messages.conversation import (
    AssistantTurn,
    Conversation,
    NamedTool,
    SystemTurn,
    TextPrompt,
    Thinking,
    TokenPrompt,
    ToolCall,
    ToolTurn,
    Turn,
    UserTurn,
)
from lungfish.tokens import pack

_One = Annotated[Integer, refused("must be 1. Send one request for each reply; they share the prompt cache.", 1)]


class TextPart(Shape):
    type: Literal["text"]
    text: str


class RefusalPart(Shape):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Part = Annotated[TextPart | RefusalPart | Other, Field(discriminator="type"), other_types("text", "refusal")]
_Content = Annotated[Items[_Part], string_as(lambda text: [{"type": "text", "text": text}])]


class CalledFunction(Shape):
    name: str
    arguments: str | dict[str, Any] = ""


class CallShape(Shape):
    id: str = ""
    function: CalledFunction

    def call(self) -> ToolCall:
        arguments = self.function.arguments or "{}"
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return ToolCall(id=self.id, name=self.function.name, arguments=text)


class PlainMessage(Shape):
    role: Literal["system", "developer", "user"]
    content: _Content


class AssistantMessage(Shape):
    role: Literal["assistant"]
    content: _Content = []
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Items[CallShape] = []


class ToolMessage(Shape):
    role: Literal["tool"]
    content: _Content = []
    tool_call_id: str = ""


_Message = PlainMessage | AssistantMessage | ToolMessage


class Function(Shape):
    name: Name
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class ToolShape(Shape):
    type: Literal["function"] = "function"
    function: Function


class ChoiceMode(Shape):
    type: Literal["auto", "none", "required"]


class ChosenFunction(Shape):
    type: Literal["function"]
    function: Function


class JsonSchema(Shape):
    json_schema: dict[str, Any] = Field(default=turns.ANY_OBJECT, alias="schema")


class SchemaFormat(Shape):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class PlainFormat(Shape):
    type: Literal["text", "json_object"]


class StreamOptions(Shape):
    include_usage: bool = False


class _Completing(Generating):
    stop: StopStrings = []
    n: _One = 1
    stream_options: StreamOptions | None = None

    def _options(self, logprobs: bool) -> Options:
        return Options(usage=bool(self.stream_options and self.stream_options.include_usage), logprobs=logprobs)


class ChatBody(_Completing):
    names: ClassVar[dict[str, str]] = {
        "output_schema": "response_format",
        "template_arguments": "chat_template_kwargs",
    }

    messages: Annotated[Items[Annotated[_Message, Field(discriminator="role")]], Field(min_length=1)]
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Items[ToolShape] = []
    tool_choice: (
        Annotated[ChoiceMode | ChosenFunction, Field(discriminator="type"), string_as(lambda mode: {"type": mode})]
        | None
    ) = None
    parallel_tool_calls: bool = True
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None
    reasoning_effort: EffortName | None = None
    thinking: ThinkingShape | None = None
    enable_thinking: bool | None = None
    thinking_budget: Count | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    functions: Annotated[object, refused("is not served. Use `tools`.", [])] = None
    audio: Annotated[object, refused("this model writes text only. Remove it.")] = None

    def request(self) -> GenerationRequest:
        functions = (shape.function for shape in self.tools)
        tools = turns.distinct(turns.tool(f.name, f.description, f.parameters, f.strict) for f in functions)
        history = tuple(_turn(message, f"messages.{index}.content") for index, message in enumerate(self.messages))
        if self.continue_final_message and history[-1].role != "assistant":
            raise invalid("continue_final_message", "the last message must be the assistant's.")
        conversation = Conversation(
            turns=history,
            tools=tools,
            tool_choice=turns.checked_choice(self._choice(), tools),
            parallel_calls=self.parallel_tool_calls,
            thinking=self._thinking(),
            output_schema=self._schema(),
            continue_last_turn=self.continue_final_message,
            template_arguments=self.chat_template_kwargs,
        )
        logprobs = self.top_logprobs if self._scored else None
        return self._request(conversation, self.max_completion_tokens or self.max_tokens, self.stop, logprobs)

    def writer(self, source: Source, created: int) -> ChatWriter:
        return ChatWriter(source, created, self.return_progress, self._options(self._scored))

    @property
    def _scored(self) -> bool:
        return self.logprobs or self.top_logprobs > 0

    def _choice(self) -> turns.ToolChoice:
        if isinstance(self.tool_choice, ChosenFunction):
            return NamedTool(name=self.tool_choice.function.name)
        return self.tool_choice.type if self.tool_choice else "auto"

    def _thinking(self) -> Thinking:
        wish = self.thinking
        if wish is None and (self.enable_thinking is not None or self.thinking_budget is not None):
            off = self.enable_thinking is False
            wish = ThinkingShape(type="disabled" if off else "enabled", budget_tokens=self.thinking_budget)
        return thinking(self.reasoning_effort, wish)

    def _schema(self) -> dict[str, Any] | None:
        match self.response_format:
            case SchemaFormat(json_schema=named):
                return named.json_schema
            case PlainFormat(type="json_object"):
                return turns.ANY_OBJECT
        return None


def _turn(message: _Message, path: str) -> Turn:
    texts = []
    for index, part in enumerate(message.content):
        if isinstance(part, Other) and not isinstance(message, ToolMessage):
            raise turns.text_only(f"{path}.{index}", part.kind)
        texts.append(turns.left_out(part.kind) if isinstance(part, Other) else part.text)
    match message:
        case AssistantMessage():
            calls = tuple(shape.call() for shape in message.tool_calls)
            thought = message.reasoning_content or message.reasoning
            return AssistantTurn(text="".join(texts), thinking=thought, calls=calls)
        case ToolMessage():
            return ToolTurn(call_id=message.tool_call_id, text=turns.paragraphs(texts))
        case PlainMessage(role="user"):
            return UserTurn(text=turns.paragraphs(texts))
    return SystemTurn(text=turns.paragraphs(texts))


def _one_prompt(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        if len(value) > 1:
            raise ValueError("must be one prompt. Send a request for each; they are batched all the same.")
        value = value[0]
    if not (value and isinstance(value, str | list)):
        raise ValueError("must be a string or a list of token ids, and not empty.")
    return value


class CompletionBody(_Completing):
    names: ClassVar[dict[str, str]] = {"messages": "prompt"}

    prompt: Annotated[Annotated[list[TokenId], Field(fail_fast=True)] | str, BeforeValidator(_one_prompt)]
    max_tokens: MaxTokens = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: _One = 1
    suffix: Annotated[str, refused("is not served. Put the model's own fill-in tokens in `prompt`.", "")] = ""

    def request(self) -> GenerationRequest:
        if self.echo and (self.logprobs is not None or not isinstance(self.prompt, str)):
            raise invalid("echo", "is served only for a prompt that is a string, and without `logprobs`.")
        prompt = TextPrompt(text=self.prompt) if isinstance(self.prompt, str) else TokenPrompt(tokens=pack(self.prompt))
        return self._request(prompt, self.max_tokens, self.stop, self.logprobs)

    def writer(self, source: Source, created: int) -> CompletionWriter:
        echo = self.prompt if self.echo and isinstance(self.prompt, str) else ""
        return CompletionWriter(source, created, self.return_progress, self._options(self.logprobs is not None), echo)
