"""The bodies of `/v1/chat/completions` and `/v1/completions`, and their translation."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lungfish.api import turns
from lungfish.api.body import (
    AS_TEXT,
    BY_TYPE,
    EffortName,
    GenerationBody,
    Integer,
    Items,
    JsonObject,
    MaxTokens,
    Name,
    NonNegative,
    Other,
    StopStrings,
    TextPart,
    ThinkingParam,
    TokenId,
    TopLogprobs,
    string_as,
    unsupported,
)
from lungfish.api.errors import invalid
from lungfish.api.images import ImagePart
from lungfish.api.openai.writer import ChatWriter, CompletionWriter
from lungfish.front.stream import GenerationRequest, Stream
from lungfish.message import Json
from lungfish.messages.conversation import (
    AssistantTurn,
    Conversation,
    InfillPrompt,
    NamedTool,
    PlainPrompt,
    TextPrompt,
    Thinking,
    TokenPrompt,
    ToolCall,
    ToolChoice,
    Turn,
)
from lungfish.tokens import pack

ANY_OBJECT = {"type": "object"}
_One = Annotated[Integer, unsupported("must be 1. Send one request for each reply; they share the prompt cache.", 1)]


class RefusalPart(JsonObject):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Content = Annotated[Items[Annotated[TextPart | RefusalPart | ImagePart | Other, BY_TYPE]], AS_TEXT]


class CalledFunction(JsonObject):
    name: str
    arguments: str | Json = ""


class ChatToolCall(JsonObject):
    id: str = ""
    function: CalledFunction

    def call(self) -> ToolCall:
        arguments = self.function.arguments or "{}"
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return ToolCall(id=self.id, name=self.function.name, arguments=text)


class PlainMessage(JsonObject):
    role: Literal["system", "developer", "user"]
    content: _Content


class AssistantMessage(JsonObject):
    role: Literal["assistant"]
    content: _Content = []
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Items[ChatToolCall] = []


class ToolMessage(JsonObject):
    role: Literal["tool"]
    content: _Content = []
    tool_call_id: str = ""


_Message = PlainMessage | AssistantMessage | ToolMessage


class Function(JsonObject):
    name: Name
    description: str = ""
    parameters: Json = {}
    strict: bool = False


class ChatTool(JsonObject):
    type: Literal["function"] = "function"
    function: Function


class ChoiceMode(JsonObject):
    type: Literal["auto", "none", "required"]


AS_MODE = string_as(lambda mode: {"type": mode})
AUTO = ChoiceMode(type="auto")


class ChosenFunction(JsonObject):
    type: Literal["function"]
    function: Function


class JsonSchema(JsonObject):
    json_schema: Json = Field(default=ANY_OBJECT, alias="schema")


class NestedSchemaFormat(JsonObject):
    type: Literal["json_schema"]
    json_schema: JsonSchema

    @property
    def output_schema(self) -> Json:
        return self.json_schema.json_schema


class PlainFormat(JsonObject):
    type: Literal["text", "json_object"]

    @property
    def output_schema(self) -> Json | None:
        return ANY_OBJECT if self.type == "json_object" else None


class StreamOptions(JsonObject):
    include_usage: bool = False


class _ChoiceBody(GenerationBody):
    stop: StopStrings = []
    n: _One = 1
    stream_options: StreamOptions = StreamOptions()


class ChatBody(_ChoiceBody):
    names = {"output_schema": "response_format"}

    messages: Annotated[Items[Annotated[_Message, Field(discriminator="role")]], Field(min_length=1)]
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Items[ChatTool] = []
    tool_choice: Annotated[ChoiceMode | ChosenFunction, Field(discriminator="type"), AS_MODE] = AUTO
    parallel_tool_calls: bool = True
    response_format: Annotated[PlainFormat | NestedSchemaFormat, Field(discriminator="type")] | None = None
    reasoning_effort: EffortName | None = None
    thinking: ThinkingParam | None = None
    enable_thinking: bool | None = None
    thinking_budget: NonNegative | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    functions: Annotated[object, unsupported("is not served. Use `tools`.", [])] = None
    audio: Annotated[object, unsupported("this model writes text only. Remove it.")] = None

    def request(self) -> GenerationRequest:
        functions = (each.function for each in self.tools)
        tools = turns.distinct(turns.tool(f.name, f.description, f.parameters, f.strict) for f in functions)
        history = tuple(_turn(message, f"messages.{index}.content") for index, message in enumerate(self.messages))
        turns.check_arguments(history)
        if self.continue_final_message and history[-1].role != "assistant":
            raise invalid("continue_final_message", "the last message must be the assistant's.")
        conversation = Conversation(
            turns=history,
            tools=tools,
            tool_choice=turns.checked_choice(self._choice(), tools),
            parallel_calls=self.parallel_tool_calls,
            thinking=self._thinking(),
            output_schema=self.response_format.output_schema if self.response_format else None,
            continue_last_turn=self.continue_final_message,
            template_arguments=self.chat_template_kwargs,
        )
        logprobs = self.top_logprobs if self._scored else None
        return self._request(conversation, self.max_completion_tokens or self.max_tokens, self.stop, logprobs)

    def writer(self, stream: Stream) -> ChatWriter:
        return ChatWriter(stream, self.return_progress, self.stream_options.include_usage, self._scored)

    @property
    def _scored(self) -> bool:
        return self.logprobs or self.top_logprobs > 0

    def _choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, ChosenFunction):
            return NamedTool(name=self.tool_choice.function.name)
        return self.tool_choice.type

    def _thinking(self) -> Thinking:
        param = self.thinking
        if param is None and (self.enable_thinking is not None or self.thinking_budget is not None):
            off = self.enable_thinking is False
            param = ThinkingParam(type="disabled" if off else "enabled", budget_tokens=self.thinking_budget)
        return turns.thinking(self.reasoning_effort, param)


def _turn(message: _Message, path: str) -> Turn:
    content = turns.pieces(message.content, path)
    if isinstance(message, ToolMessage):
        return turns.tool_turn(message.tool_call_id, content)
    if isinstance(message, PlainMessage):
        return turns.message_turn(message.role, content)
    text, calls = turns.answer_text(content), tuple(each.call() for each in message.tool_calls)
    return AssistantTurn(text=text, thinking=message.reasoning_content or message.reasoning, calls=calls)


def _one_prompt(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        if len(value) > 1:
            raise ValueError("must be one prompt. Send a request for each; they are batched all the same.")
        value = value[0]
    if value == [] or not isinstance(value, str | list):
        raise ValueError("must be a string or a list of token ids, and not empty.")
    return value


class CompletionBody(_ChoiceBody):
    names = {"messages": "prompt"}

    prompt: Annotated[Annotated[list[TokenId], Field(fail_fast=True)] | str, BeforeValidator(_one_prompt)]
    max_tokens: MaxTokens = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: _One = 1
    suffix: str = ""

    def request(self) -> GenerationRequest:
        if self.echo and (self.logprobs is not None or not isinstance(self.prompt, str)):
            raise invalid("echo", "is served only for a prompt that is a string, and without `logprobs`.")
        if self.echo and self.suffix:
            raise invalid("echo", "cannot go with `suffix`, since the reply does not follow the prompt. Remove one.")
        return self._request(self._prompt(self.prompt), self.max_tokens, self.stop, self.logprobs)

    def _prompt(self, prompt: str | list[int]) -> PlainPrompt:
        if self.suffix:
            if not isinstance(prompt, str):
                raise invalid("suffix", "needs a `prompt` that is text, not token ids.")
            return InfillPrompt(prefix=prompt, suffix=self.suffix)
        if not prompt:
            raise invalid("prompt", "must not be empty.")
        return TextPrompt(text=prompt) if isinstance(prompt, str) else TokenPrompt(tokens=pack(prompt))

    def writer(self, stream: Stream) -> CompletionWriter:
        echo = self.prompt if self.echo and isinstance(self.prompt, str) else ""
        scored = self.logprobs is not None
        return CompletionWriter(stream, self.return_progress, self.stream_options.include_usage, scored, echo)
