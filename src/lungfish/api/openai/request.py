"""The bodies of `/v1/chat/completions` and `/v1/completions`, and their translation."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal, cast

from pydantic import Discriminator, Field, Tag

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
from lungfish.api.openai.choices import ChoicesWriter
from lungfish.api.openai.writer import ChatWriter, ChoiceWriter, CompletionWriter, Echo
from lungfish.front.choices import Choices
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
MAX_N = 128
MAX_CHOICES = 1024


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


class ChoiceBody(GenerationBody):
    stop: StopStrings = []
    n: Annotated[Integer, Field(ge=1, le=MAX_N)] = 1
    stream_options: StreamOptions = StreamOptions()

    @abstractmethod
    def request(self) -> GenerationRequest:
        """For its first prompt."""

    @abstractmethod
    def writer(self, stream: Stream) -> ChoiceWriter: ...

    def requests(self) -> list[GenerationRequest]:
        """One for each prompt."""
        return [self.request()]

    def choices_writer(self, choices: Choices) -> ChoicesWriter:
        numbered = enumerate(choices.streams)
        return ChoicesWriter(choices, [self._writer(it, at // self.n, choices.first_of(at)) for at, it in numbered])

    def _writer(self, stream: Stream, prompt: int, first: Stream) -> ChoiceWriter:
        """For a choice of that prompt, whose `first` choice computes it."""
        return self.writer(stream)


class ChatBody(ChoiceBody):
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


_TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]


def _shape(prompt: object) -> str | None:
    if isinstance(prompt, list) and prompt:
        return "texts" if isinstance(prompt[0], str) else "lists" if isinstance(prompt[0], list) else "ids"
    return "text" if isinstance(prompt, str) else None


_Prompts = Annotated[
    Annotated[str, Tag("text")]
    | Annotated[_TokenIds, Tag("ids")]
    | Annotated[Items[str], Tag("texts")]
    | Annotated[Items[_TokenIds], Tag("lists")],
    Discriminator(
        _shape,
        custom_error_type="prompt",
        custom_error_message="must be a string, a list of token ids, or a list of either, and not empty",
    ),
]


class CompletionBody(ChoiceBody):
    names = {"messages": "prompt"}

    prompt: _Prompts
    max_tokens: NonNegative = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: Annotated[Integer, Field(ge=1)] = 1
    suffix: str = ""

    def request(self) -> GenerationRequest:
        if len(self._prompts) * self.n > MAX_CHOICES:
            many = f"{len(self._prompts)} prompts with `n` {self.n} make more than {MAX_CHOICES} choices"
            raise invalid("prompt", f"{many}. Send them in several requests.")
        if self.best_of > self.n:
            raise invalid("best_of", "must be at most `n`. Ask for that many with `logprobs`, and pick among them.")
        if not (self.max_tokens or self.echo):
            raise invalid("max_tokens", "must be at least 1, unless `echo` is true.")
        if self.echo and self.suffix:
            raise invalid("echo", "cannot go with `suffix`, since the reply does not follow the prompt. Remove one.")
        return replace(self._request(self._prompt(0), self.max_tokens, self.stop, self.logprobs), echo=self.echo)

    def requests(self) -> list[GenerationRequest]:
        first = self.request()
        return [first, *(replace(first, prompt=self._prompt(index)) for index in range(1, len(self._prompts)))]

    def writer(self, stream: Stream) -> CompletionWriter:
        return self._writer(stream, 0, stream)

    def _writer(self, stream: Stream, prompt: int, first: Stream) -> CompletionWriter:
        text = self._prompts[prompt]
        echo = Echo(text if isinstance(text, str) else None, first) if self.echo else None
        scored = self.logprobs is not None
        return CompletionWriter(stream, self.return_progress, self.stream_options.include_usage, scored, echo)

    @property
    def _prompts(self) -> Sequence[str | list[int]]:
        several = _shape(self.prompt) in ("texts", "lists")
        return cast(Sequence[str | list[int]], self.prompt if several else [self.prompt])

    def _prompt(self, index: int) -> PlainPrompt:
        prompt = self._prompts[index]
        if self.suffix:
            if not isinstance(prompt, str):
                raise invalid("suffix", "needs a `prompt` that is text, not token ids.")
            return InfillPrompt(prefix=prompt, suffix=self.suffix)
        if not prompt:
            raise invalid(f"prompt.{index}" if len(self._prompts) > 1 else "prompt", "must not be empty.")
        return TextPrompt(text=prompt) if isinstance(prompt, str) else TokenPrompt(tokens=pack(prompt))
