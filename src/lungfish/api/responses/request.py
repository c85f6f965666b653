"""The body of `/v1/responses`, and its translation."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from lungfish.api import turns
from lungfish.api.body import (
    AS_TEXT,
    BY_TYPE,
    Echoed,
    EffortName,
    GenerationBody,
    Items,
    JsonObject,
    MaxTokens,
    Name,
    NonNegative,
    Other,
    SchemaFormat,
    TopLogprobs,
    default_type,
    other_types,
    string_as,
    unsupported,
)
from lungfish.api.errors import invalid
from lungfish.api.images import ImagePart
from lungfish.api.openai.request import AS_MODE, AUTO, ChoiceMode, PlainFormat, RefusalPart
from lungfish.api.responses.tools import AnyTool, Origin, as_function, custom_arguments, flatten
from lungfish.api.responses.writer import ECHOED_SAMPLING, Echo, ResponseWriter, unseal
from lungfish.front.stream import GenerationRequest, Stream
from lungfish.message import Json
from lungfish.messages.conversation import (
    AssistantTurn,
    Conversation,
    NamedTool,
    SystemTurn,
    Tool,
    ToolCall,
    ToolChoice,
    Turn,
)

MAX_METADATA = 1 << 16  # Each keep-alive repeats it.

_STATELESS = "this server stores no responses. Send the whole conversation in `input` on each turn."
_Stored = Annotated[object, unsupported(_STATELESS, "")]
# Records of what OpenAI's own servers did, in a conversation that began there.
_SKIPPED_ENDINGS = ("_call", "_call_output", "_output", "_tools", "_request", "_response", "compaction")
_NEAREST_EFFORT: dict[str | None, str] = {"minimal": "low", "max": "xhigh"}  # For those that OpenResponses lacks.


def _short(metadata: Json) -> Json:
    if len(json.dumps(metadata, ensure_ascii=False)) > MAX_METADATA:
        raise ValueError(f"must be no longer than {MAX_METADATA} characters as JSON.")
    return metadata


class ItemText(JsonObject):
    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text"]
    text: str


_Part = Annotated[
    ItemText | RefusalPart | ImagePart | Other,
    Field(discriminator="type"),
    other_types("input_text", "output_text", "text", "refusal", "input_image", "image_url"),
]
_Content = Annotated[Items[_Part], AS_TEXT]


class MessageItem(JsonObject):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class ReasoningItem(JsonObject):
    type: Literal["reasoning"]
    summary: Items[ItemText] = []
    content: Items[ItemText] = []
    encrypted_content: str = ""


class CallItem(JsonObject):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = ""


class CallOutputItem(JsonObject):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: _Content


class AdditionalTools(JsonObject):
    type: Literal["additional_tools"]
    tools: Items[AnyTool]


_AnyItem = MessageItem | ReasoningItem | CallItem | CallOutputItem | AdditionalTools | Other
_Item = Annotated[_AnyItem, BY_TYPE, default_type("message")]


class ChosenTool(JsonObject):
    type: Literal["function", "custom"]
    name: Name
    namespace: str = ""


class NamedSchemaFormat(SchemaFormat):
    name: Echoed[str] = None
    description: Echoed[str] = None
    strict: Echoed[bool] = None


class TextOptions(JsonObject):
    format: Annotated[PlainFormat | NamedSchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    verbosity: Echoed[Literal["low", "medium", "high"]] = None

    def echo(self) -> Json:
        shape: Json = {"type": self.format.type}
        if isinstance(self.format, NamedSchemaFormat):
            shape |= {"name": self.format.name or "", "description": self.format.description}
            shape |= {"schema": self.format.output_schema, "strict": bool(self.format.strict)}
        return {"format": shape} | ({"verbosity": self.verbosity} if self.verbosity else {})


class ReasoningOptions(JsonObject):
    effort: EffortName | None = None
    summary: Echoed[Literal["auto", "concise", "detailed"]] = None

    def echo(self) -> Json:
        return {"effort": _NEAREST_EFFORT.get(self.effort, self.effort), "summary": self.summary}


class ResponsesBody(GenerationBody):
    names = {"messages": "input", "output_schema": "text.format"}

    previous_response_id: _Stored = None
    conversation: _Stored = None
    prompt: Annotated[object, unsupported("this server stores no prompts. Send the text in `instructions`.")] = None
    background: Annotated[bool, unsupported("this server stores no responses. Use `stream` instead.", False)] = False
    input: Annotated[
        Items[_Item], Field(min_length=1), string_as(lambda text: [{"role": "user", "content": text}] if text else [])
    ]
    instructions: str = ""
    max_output_tokens: MaxTokens | None = None
    tools: Items[AnyTool] = []
    tool_choice: Annotated[ChoiceMode | ChosenTool, Field(discriminator="type"), AS_MODE] = AUTO
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Items[str] = []
    top_logprobs: TopLogprobs = 0
    metadata: Annotated[Json, AfterValidator(_short)] = {}
    chat_template_kwargs: Json = {}
    max_tool_calls: Echoed[NonNegative] = None
    prompt_cache_key: Echoed[Name] = None
    safety_identifier: Echoed[Name] = None

    # Tools that come after this item are deferred: a cached prefix already holds the list without them.
    _first_reply: int
    _tools: list[tuple[Origin, Tool]]

    def model_post_init(self, _: object, /) -> None:
        """Not in a `cached_property`, whose one lock for all instances would make the event loop wait for a thread."""
        self._first_reply = next((index for index, item in enumerate(self.input) if is_reply(item)), len(self.input))
        self._tools = flatten(self.tools)
        for index, item in enumerate(self.input):
            if isinstance(item, AdditionalTools):
                self._tools += flatten(item.tools, deferred=index > self._first_reply)

    def request(self) -> GenerationRequest:
        tools = turns.distinct(tool for _, tool in self._tools)
        history = turns.merged(self._turns())
        if not history:
            raise invalid("input", "holds no message.")
        turns.check_arguments(history)
        conversation = Conversation(
            turns=history,
            tools=tools,
            tool_choice=turns.checked_choice(self._choice(), tools),
            parallel_calls=self.parallel_tool_calls,
            thinking=turns.thinking(self.reasoning.effort),
            output_schema=self.text.format.output_schema,
            template_arguments=self.chat_template_kwargs,
        )
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self._request(conversation, self.max_output_tokens, logprobs=self.top_logprobs if scored else None)

    def writer(self, stream: Stream) -> ResponseWriter:
        return ResponseWriter(stream, self.return_progress, self._origins(), self._echo())

    def _origins(self) -> dict[str, Origin]:
        """As in `turns.distinct`, the first tool of each name wins."""
        return {tool.name: origin for origin, tool in reversed(self._tools)}

    def _turns(self) -> Iterator[Turn]:
        if self.instructions:
            yield SystemTurn(text=self.instructions)
        for index, item in enumerate(self.input):
            if not isinstance(item, AdditionalTools):
                yield from _item_turns(item, f"input.{index}")
            elif index > self._first_reply and (added := flatten(item.tools)):
                yield SystemTurn(text=turns.paragraphs(turns.announce(tool) for _, tool in added))

    def _choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, ChosenTool):
            return NamedTool(name=Origin(self.tool_choice.name, self.tool_choice.namespace).flat_name)
        return self.tool_choice.type

    def _echo(self) -> Echo:
        choice = self.tool_choice
        short = {
            "max_output_tokens": self.max_output_tokens,
            "max_tool_calls": self.max_tool_calls,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "prompt_cache_key": self.prompt_cache_key,
            "reasoning": self.reasoning.echo(),
            "safety_identifier": self.safety_identifier,
            "tool_choice": choice.type if isinstance(choice, ChoiceMode) else choice.model_dump(exclude_defaults=True),
            "top_logprobs": self.top_logprobs,
        }
        tools = [as_function(tool) for tool in turns.distinct(tool for _, tool in self._tools)]
        long = {"instructions": self.instructions or None, "text": self.text.echo(), "tools": tools}
        return Echo(short, long, self.model_dump(include=set(ECHOED_SAMPLING), exclude_none=True))


def is_reply(item: _AnyItem) -> bool:
    return isinstance(item, ReasoningItem | CallItem) or (isinstance(item, MessageItem) and item.role == "assistant")


def _item_turns(item: _AnyItem, path: str) -> Iterator[Turn]:
    match item:
        case MessageItem():
            yield turns.message_turn(item.role, turns.pieces(item.content, f"{path}.content"))
        case ReasoningItem():
            shown = turns.paragraphs(part.text for part in item.content or item.summary)
            if thought := unseal(item.encrypted_content) or shown:
                yield AssistantTurn(thinking=thought)
        case CallItem():
            arguments = custom_arguments(item.input) if item.type == "custom_tool_call" else item.arguments or "{}"
            name = Origin(item.name, item.namespace).flat_name
            yield AssistantTurn(calls=(ToolCall(id=item.call_id, name=name, arguments=arguments),))
        case CallOutputItem():
            yield turns.tool_turn(item.call_id, turns.pieces(item.output, f"{path}.output"))
        case Other(kind="item_reference"):
            raise invalid(path, _STATELESS)
        case Other(kind=kind) if not kind.endswith(_SKIPPED_ENDINGS):
            raise invalid(f"{path}.type", f"an item of type {kind!r} is not served. Remove it.")
