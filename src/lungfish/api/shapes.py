"""The parts from which each dialect declares its body, and the fields that they all share."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from lungfish.api.body import dotted
from lungfish.api.errors import Json, invalid
from lungfish.front.stream import GenerationRequest
from lungfish.messages.conversation import Prompt, Thinking
from lungfish.settings import SamplingWishes

T = TypeVar("T")

MAX_ITEMS = 100_000
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20
_MAX_INT = 2**31 - 1


class Shape(BaseModel):
    """A JSON object in a request. Unknown fields are ignored, and a null is the same as a field left out."""

    model_config = ConfigDict(strict=True, extra="ignore", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return {name: item for name, item in value.items() if item is not None} if isinstance(value, dict) else value

    @classmethod
    def parse(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as errors:
            error = errors.errors(include_url=False, include_input=False)[0]
            raise invalid(_path(body, error), _explain(error)) from None


def _path(value: Any, error: ErrorDetails) -> str:
    """The way to the fault in the body itself, without the labels of unions that pydantic adds."""
    path: list[str | int] = []
    for part in error["loc"]:
        if _holds(value, part):
            path.append(part)
            value = value[part]
    if error["type"] == "missing" and not (path and path[-1] == error["loc"][-1]):
        path.append(error["loc"][-1])
    if error["type"] in ("union_tag_invalid", "union_tag_not_found") and isinstance(value, dict):
        path.append(error["ctx"]["discriminator"].strip("'"))
    return dotted(path)


def _holds(value: object, part: str | int) -> bool:
    return value.get(part) is not None if isinstance(value, dict) else isinstance(value, list) and isinstance(part, int)


def _explain(error: ErrorDetails) -> str:
    match error["type"]:
        case "missing" | "union_tag_not_found":
            return "is required."
        case "union_tag_invalid":
            return f"must be one of {error['ctx']['expected_tags']}."
        case "model_type" | "model_attributes_type" | "dict_type":
            return "must be an object."
        case "too_short" | "string_too_short":
            return "must not be empty."
        case "too_long" | "string_too_long":
            return f"must be no longer than {error['ctx']['max_length']}."
        case "value_error":
            return str(error["ctx"]["error"])
    return error["msg"].replace("Input should", "must") + "."


def _integral(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def string_as(wrap: Callable[[str], Any]) -> BeforeValidator:
    """For a field whose short form is a string."""
    return BeforeValidator(lambda value: wrap(value) if isinstance(value, str) else value)


def default_type(kind: str) -> BeforeValidator:
    """For an object that may leave out its `type`."""
    return BeforeValidator(
        lambda value: value | {"type": kind} if isinstance(value, dict) and value.get("type") is None else value
    )


def other_types(*known: str) -> BeforeValidator:
    """Reads an object of any type but the known ones as an `Other`."""

    def relabel(value: Any) -> Any:
        if isinstance(value, dict) and isinstance(kind := value.get("type"), str) and kind not in known:
            return {"type": "other", "kind": kind[:64]}
        return value

    return BeforeValidator(relabel)


def refused(message: str, *harmless: object) -> AfterValidator:
    """For a field that is not served and cannot be ignored, unless its value asks for nothing."""

    def check(value: object) -> object:
        if value not in harmless:
            raise ValueError(message)
        return value

    return AfterValidator(check)


class Other(Shape):
    type: Literal["other"]
    kind: str


Items = Annotated[list[T], Field(fail_fast=True, max_length=MAX_ITEMS)]
Name = Annotated[str, Field(min_length=1)]
Integer = Annotated[int, BeforeValidator(_integral)]
_clamped = AfterValidator(lambda number: min(number, _MAX_INT))
Count = Annotated[int, Field(ge=0), BeforeValidator(_integral), _clamped]
MaxTokens = Annotated[int, Field(ge=1), BeforeValidator(_integral), _clamped]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), BeforeValidator(_integral)]
TokenId = Annotated[int, Field(ge=0, le=_MAX_INT)]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS),
    string_as(lambda text: [text]),
]
EffortName = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


def _check_bias(bias: dict[str, Any]) -> dict[str, Any]:
    """Stops at the first fault, where pydantic would hold the interpreter while it listed them all."""
    for key, value in bias.items():
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            raise ValueError('each key must be a token id, such as "1234".')
        if type(value) not in (int, float) or abs(value) > 100:
            raise ValueError(f"the bias of token {key} must be a number from -100 to 100.")
    return bias


class ThinkingShape(Shape):
    type: Literal["enabled", "adaptive", "disabled"] = "adaptive"
    budget_tokens: Count | None = None


class Generating(Shape):
    """The fields of every body that asks for a reply."""

    # This dialect's names for the fields that admission may find fault with.
    names: ClassVar[dict[str, str]] = {}

    model: str | None = None
    stream: bool = False
    return_progress: bool = False
    seed: Integer | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1), BeforeValidator(_integral), _clamped] | None = None  # Some write -1 for off.
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[str, Any], AfterValidator(_check_bias)] = {}

    def _request(
        self, prompt: Prompt, max_tokens: int | None, stop: list[str] | None = None, logprobs: int | None = None
    ) -> GenerationRequest:
        sampling = SamplingWishes(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=None if self.top_k is None else max(self.top_k, 0),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} or None,
        )
        return GenerationRequest(
            self.model, prompt, max_tokens, sampling, self.seed, logprobs, tuple(filter(None, stop or ()))
        )


def thinking(effort: EffortName | None, wish: ThinkingShape | None = None) -> Thinking:
    if effort == "none" or (wish and (wish.type == "disabled" or wish.budget_tokens == 0)):
        return Thinking(enabled=False)
    return Thinking(
        enabled=True if wish else None,
        budget=wish.budget_tokens if wish else None,
        effort="low" if effort == "minimal" else effort,
    )
