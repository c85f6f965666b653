"""The bodies of `/api/chat` and `/api/generate`, and their translation."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AliasChoices, BeforeValidator, Field

from lungfish.api import turns
from lungfish.api.body import EffortName, Integer, Items, JsonObject, NonNegative, StopStrings, TopLogprobs
from lungfish.api.errors import invalid
from lungfish.api.images import encoded_image
from lungfish.api.ollama.context import Context
from lungfish.api.ollama.values import duration
from lungfish.api.ollama.writer import ChatWriter, GenerateWriter
from lungfish.api.openai.request import ANY_OBJECT, ChatTool, ChatToolCall
from lungfish.front.stream import GenerationRequest, Stream
from lungfish.message import Json
from lungfish.messages.conversation import (
    AssistantTurn,
    Conversation,
    InfillPrompt,
    Prompt,
    SystemTurn,
    TextPrompt,
    Thinking,
    TokenPrompt,
    Tool,
    Turn,
    UserTurn,
)
from lungfish.settings import Penalty, SamplingWishes, Share
from lungfish.tokens import pack

_PROMPT_ALONE = re.compile(r"\{\{-?\s*\.Prompt\s*-?\}\}")  # The template with which editors ask for none.


def _schema(value: Any) -> Any:
    if not (isinstance(value, dict) or value in ("", "json")):
        raise ValueError('must be "json" or a JSON schema.')
    return ANY_OBJECT if value == "json" else None if value == "" else value


def _thinking(value: Any) -> Any:
    """One error for both of its forms."""
    if not (isinstance(value, bool) or value in get_args(EffortName)):
        raise ValueError('must be true, false, or a level such as "low", "medium" or "high".')
    return value


def _not_negative(value: Any) -> Any:
    return 0 if isinstance(value, int | float) and value < 0 else value


Limit = Annotated[NonNegative, BeforeValidator(_not_negative)]  # 0 is none, as is a negative one.


class Options(JsonObject):
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Limit | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=100)] | None = Field(None, alias="repeat_penalty")
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Integer = -1
    num_predict: Limit = 0
    stop: StopStrings = []


class ModelBody(JsonObject):
    """Names a model, and perhaps how long it is to stay loaded."""

    model: str | None = None
    keep_alive: Annotated[float, BeforeValidator(duration)] | None = None


class ShowBody(JsonObject):
    model: str = ""
    name: str = ""  # The older spelling. Ollama's own command sends it, beside an empty `model`.


class ReplyBody(ModelBody):
    names: ClassVar[dict[str, str]] = {"output_schema": "format"}

    wants_stream: bool = Field(True, alias="stream")
    format: Annotated[Json | None, BeforeValidator(_schema)] = None
    think: Annotated[bool | EffortName, BeforeValidator(_thinking)] | None = None
    options: Options = Options()
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @property
    @abstractmethod
    def empty(self) -> bool:
        """Whether it asks for no reply, but only to have its model loaded or unloaded."""

    @property
    def stream(self) -> bool:
        return self.wants_stream and not self.empty

    def request(self) -> GenerationRequest:
        if self.empty:  # One token is computed and dropped, so a load queues and fails as any request does.
            return GenerationRequest(self.model, TokenPrompt(tokens=pack([0])), 1, keep_alive=self.keep_alive)
        options = self.options
        return GenerationRequest(
            self.model,
            self._prompt(),
            max_tokens=options.num_predict or None,
            sampling=SamplingWishes(**options.model_dump(include=set(SamplingWishes.model_fields))),
            seed=None if options.seed == -1 else options.seed,
            logprobs=self.top_logprobs if self.logprobs else None,
            stop_strings=tuple(filter(None, options.stop)),
            keep_alive=self.keep_alive,
        )

    @abstractmethod
    def _prompt(self) -> Prompt: ...

    def _conversation(self, history: Sequence[Turn], tools: tuple[Tool, ...] = ()) -> Conversation:
        last = history[-1] if history else None
        return Conversation(
            turns=tuple(history),
            tools=tools,
            thinking=Thinking(enabled=self.think) if isinstance(self.think, bool) else turns.thinking(self.think),
            output_schema=self.format,
            continue_last_turn=isinstance(last, AssistantTurn) and not last.calls,
        )


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


class Message(JsonObject):
    role: Annotated[Literal["system", "developer", "user", "assistant", "tool"], BeforeValidator(_lower_case)]
    content: str = ""
    thinking: str = ""
    images: Items[str] = []
    tool_calls: Items[ChatToolCall] = []
    tool_name: str = Field("", validation_alias=AliasChoices("tool_name", "name"))
    tool_call_id: str = ""


class ChatBody(ReplyBody):
    messages: Items[Message] = []
    tools: Items[ChatTool] = []

    @property
    def empty(self) -> bool:
        return not self.messages

    def writer(self, stream: Stream) -> ChatWriter:
        return ChatWriter(stream, sends_progress=False, asked=self.model, only_loads=self.empty)

    def _prompt(self) -> Prompt:
        functions = (each.function for each in self.tools)
        tools = turns.distinct(turns.tool(f.name, f.description, _mended(f.parameters), f.strict) for f in functions)
        history = list(_turns(self.messages))
        turns.check_arguments(history)
        return self._conversation(history, tools)


def _mended(parameters: Json) -> Json:
    """For a union of types, Ollama's Python client writes "integer, string", where a schema has a list."""

    def mend(rules: Any) -> Any:
        if isinstance(rules, dict) and isinstance(types := rules.get("type"), str) and ", " in types:
            return rules | {"type": sorted(types.split(", "))}  # Their order varies between runs of the client.
        return rules

    if not isinstance(properties := parameters.get("properties"), dict):
        return parameters
    return parameters | {"properties": {name: mend(rules) for name, rules in properties.items()}}


def _turns(messages: Sequence[Message]) -> Iterator[Turn]:
    unanswered = _Unanswered([])
    for index, message in enumerate(messages):
        content = _content(message.images, message.content, f"messages.{index}.images")
        if message.role == "assistant":
            unanswered = _Unanswered(message.tool_calls)
            calls = (it.call().model_copy(update={"id": str(place)}) for place, it in enumerate(message.tool_calls))
            yield AssistantTurn(text=turns.answer_text(content), thinking=message.thinking, calls=tuple(calls))
        elif message.role == "tool":
            yield turns.tool_turn(unanswered.take(message), content)
        else:
            yield turns.message_turn(message.role, content)


class _Unanswered:
    """An answer's calls. Most clients keep no ids, so a result goes by its tool's name, or else by its order."""

    def __init__(self, calls: Sequence[ChatToolCall]) -> None:
        self._taken: set[int] = set()
        self._places: dict[tuple[str, str], list[int]] = {}
        for place, call in reversed(list(enumerate(calls))):
            for key in (("id", call.id), ("name", call.function.name), ("any", "call")):
                self._places.setdefault(key, []).append(place)

    def take(self, result: Message) -> str:
        """The place of the call that it answers, which serves as that call's id."""
        for key in (("id", result.tool_call_id), ("name", result.tool_name), ("any", "call")):
            places = self._places.get(key) if key[1] else None
            while places:
                if (place := places.pop()) not in self._taken:
                    self._taken.add(place)
                    return str(place)
        return ""


def _content(images: Sequence[str], text: str, path: str) -> list[turns.Piece]:
    return [*(encoded_image(f"{path}.{index}", image) for index, image in enumerate(images)), text]


class GenerateBody(ReplyBody):
    names = ReplyBody.names | {"messages": "prompt"}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: Annotated[list[int], Field(fail_fast=True)] = []
    raw: bool = False
    images: Items[str] = []

    @property
    def empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def writer(self, stream: Stream) -> GenerateWriter:
        context = None if self._plain else partial(self._earlier.after, self.prompt)
        return GenerateWriter(stream, sends_progress=False, asked=self.model, only_loads=self.empty, context=context)

    def _prompt(self) -> Prompt:
        if self.template and not _PROMPT_ALONE.fullmatch(self.template):
            raise invalid("template", 'Go templates are not served. Fill it in yourself, and send "raw": true.')
        if self._plain:
            return self._text()
        history: list[Turn] = [SystemTurn(text=self._earlier.system)] if self._earlier.system else []
        for prompt, reply in self._earlier.exchanges:
            history += [UserTurn(text=prompt), AssistantTurn(text=reply)]
        history.append(turns.message_turn("user", _content(self.images, self.prompt, "images")))
        return self._conversation(history)

    @property
    def _plain(self) -> bool:
        return bool(self.raw or self.suffix or self.template)

    @cached_property
    def _earlier(self) -> Context:
        earlier = Context.read(self.context)
        return earlier.model_copy(update={"system": self.system or earlier.system})

    def _text(self) -> Prompt:
        for field in ("images", "context", *(["system"] if self.raw else [])):
            if getattr(self, field):
                raise invalid(field, "needs the chat template. Leave it out, or else `raw`, `suffix` and `template`.")
        if self.suffix and not self.raw:
            if self.format is not None:
                raise invalid("format", "cannot go with `suffix`. Remove one of them.")
            return InfillPrompt(prefix=self.prompt, suffix=self.suffix)
        return TextPrompt(text=self.prompt, output_schema=self.format)
