"""Reading a body: from bytes to JSON that is safe to pass on (finite, shallow, whole Unicode), and then to a model.

Each dialect declares its body from the parts here.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, cast, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails

from lungfish.api.errors import ApiError, invalid, too_large
from lungfish.front.stream import GenerationRequest
from lungfish.message import Json
from lungfish.messages.conversation import Prompt
from lungfish.settings import Penalty, SamplingWishes, Share

T = TypeVar("T")

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 128
# The parser holds the interpreter's lock, so even in a thread its work must be bounded.
MAX_VALUES = 1_000_000  # With the keys.
MAX_CONTAINERS = 200_000  # The objects and arrays among the values, which cost the most.
MAX_ITEMS = 50_000
MAX_TOOLS = 10_000
MAX_NAME_LENGTH = 256
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20
MAX_DIGITS = 400  # The largest double has 309. Reading and writing an integer take quadratic time.
_MAX_INT = 2**31 - 1
_SLICE = 1 << 18


def decode(body: bytes) -> Json:
    check_values([body], "The body holds")
    try:
        value = json.loads(body.decode("utf-8-sig"), parse_int=_integer, parse_float=_float)
    except UnicodeDecodeError as error:
        raise invalid("body", f"byte {error.start} is not UTF-8. Send uncompressed JSON in UTF-8.") from None
    except json.JSONDecodeError as error:
        raise invalid("body", f"not valid JSON ({error}). Send one JSON object.") from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(value, dict):
        raise invalid("body", "must be a JSON object.")
    return cast(Json, _clean(value, []))


def _integer(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise invalid("body", f"an integer has more than {MAX_DIGITS} digits. Send a shorter one.")
    return int(digits)


def _float(digits: str) -> float:
    """In Python, so that the parser lets the event loop run between two numbers."""
    return float(digits)


def _dotted(path: Iterable[str | int]) -> str:
    return ".".join(str(part)[:64] for part in path) or "body"


def check_values(documents: Sequence[bytes], holder: str) -> None:
    """Counts the values of JSON texts without parsing them."""
    if sum(map(len, documents)) <= MAX_CONTAINERS:
        return
    containers = separators = 0
    for document in documents:
        for part in _outside_strings(document):
            containers += part.count(b"[") + part.count(b"{")
            separators += part.count(b",") + part.count(b":")
            if containers > MAX_CONTAINERS:
                raise too_large(f"{holder} more than {MAX_CONTAINERS} JSON objects and arrays. Send a shorter request.")
            if containers + separators > MAX_VALUES:
                raise too_large(f"{holder} more than {MAX_VALUES} JSON keys and values. Send a shorter request.")


def _outside_strings(document: bytes) -> Iterator[bytes]:
    """In slices, between which the event loop can run."""
    inside, escape = 0, b""
    for start in range(0, len(document), _SLICE):
        unescaped = (escape + document[start : start + _SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if unescaped.endswith(b"\\") else b""
        pieces = unescaped.split(b'"')
        yield b"".join(pieces[inside::2])
        inside = (inside + len(pieces) - 1) % 2


def _too_deep() -> ApiError:
    return too_large(f"The body is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _clean(value: Any, path: list[str | int]) -> Any:
    match value:
        case str():
            return _valid_unicode(value)
        case float() if not math.isfinite(value):
            raise invalid(_dotted(path), "must be a finite number.")
        case dict() | list() if len(path) >= MAX_DEPTH:
            raise _too_deep()
        case dict():
            return {(name := _valid_unicode(key)): _clean_member(name, item, path) for key, item in value.items()}
        case list():
            return [_clean_member(index, item, path) for index, item in enumerate(value)]
    return value


def _clean_member(key: str | int, value: Any, path: list[str | int]) -> Any:
    path.append(key)
    cleaned = _clean(value, path)
    path.pop()
    return cleaned


def _valid_unicode(text: str) -> str:
    """JavaScript clients cut strings in the middle of a surrogate pair."""
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class JsonObject(BaseModel):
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
    """Where the fault is in the body, without the union labels that pydantic adds to its `loc`."""
    path: list[str | int] = []
    for part in error["loc"]:
        if _holds(value, part):
            path.append(part)
            value = value[part]
    if error["type"] == "missing" and not (path and path[-1] == error["loc"][-1]):
        path.append(error["loc"][-1])
    if error["type"] in ("union_tag_invalid", "union_tag_not_found") and isinstance(value, dict):
        path.append(error["ctx"]["discriminator"].strip("'"))
    return _dotted(path)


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


def _few_enough(value: Any) -> Any:
    """Pydantic's own check would first validate as many items as it allows."""
    if isinstance(value, list) and len(value) > MAX_ITEMS:
        raise ValueError(f"must be no longer than {MAX_ITEMS}.")
    return value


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


def _by_type(union: Any, handler: Any) -> Any:
    members = [member for member in get_args(union) if member is not Other]
    known = [tag for member in members for tag in get_args(member.model_fields["type"].annotation)]
    return handler.generate_schema(Annotated[union, Field(discriminator="type"), other_types(*known)])


def unsupported(message: str, *harmless: object) -> AfterValidator:
    """For a field that is not served and cannot be ignored, unless its value asks for nothing."""

    def check(value: object) -> object:
        if value not in harmless:
            raise ValueError(message)
        return value

    return AfterValidator(check)


def _or_none(value: object, validate: Callable[[object], object]) -> object:
    try:
        return validate(value)
    except ValidationError:
        return None


class Other(JsonObject):
    """An object of a type that is not served. `kind` is that type."""

    type: Literal["other"]
    kind: str


class TextPart(JsonObject):
    type: Literal["text"]
    text: str


class SchemaFormat(JsonObject):
    type: Literal["json_schema"]
    output_schema: Json = Field(alias="schema")


BY_TYPE = GetPydanticSchema(_by_type)  # For a union of objects with a `type`. Any that it lacks is read as `Other`.
AS_TEXT = string_as(lambda text: [{"type": "text", "text": text}])
Items = Annotated[list[T], Field(fail_fast=True), BeforeValidator(_few_enough)]
Echoed = Annotated[T | None, WrapValidator(_or_none)]  # Only repeated in the answer, so a bad value is no error.
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
Integer = Annotated[int, BeforeValidator(_integral)]
_clamped = AfterValidator(lambda number: min(number, _MAX_INT))
NonNegative = Annotated[int, Field(ge=0), BeforeValidator(_integral), _clamped]
MaxTokens = Annotated[int, Field(ge=1), BeforeValidator(_integral), _clamped]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), BeforeValidator(_integral)]
TokenId = Annotated[int, Field(ge=0, le=_MAX_INT)]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS),
    string_as(lambda text: [text]),
]
EffortName = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _check_bias(bias: Json) -> Json:
    """Stops at the first fault, where pydantic would hold the interpreter while it listed them all."""
    for key, value in bias.items():
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            raise ValueError('each key must be a token id, such as "1234".')
        if type(value) not in (int, float) or abs(value) > 100:
            raise ValueError(f"the bias of token {key} must be a number from -100 to 100.")
    return bias


class ThinkingParam(JsonObject):
    type: Literal["enabled", "adaptive", "disabled"] = "adaptive"
    budget_tokens: NonNegative | None = None


class GenerationBody(JsonObject):
    """The fields of every body that asks for a reply."""

    # This dialect's names for the fields of a `Conversation`, where they differ. Errors use them.
    names: ClassVar[dict[str, str]] = {}

    model: str | None = None
    stream: bool = False
    return_progress: bool = False
    seed: Integer | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1), BeforeValidator(_integral), _clamped] | None = None  # Some write -1 for off.
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[Json, AfterValidator(_check_bias)] = {}

    def _request(
        self, prompt: Prompt, max_tokens: int | None, stop: list[str] | None = None, logprobs: int | None = None
    ) -> GenerationRequest:
        fields = {name: getattr(self, name) for name in SamplingWishes.model_fields}
        fields["top_k"] = 0 if self.top_k == -1 else self.top_k
        fields["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()} or None
        sampling = SamplingWishes(**fields)
        stop_strings = tuple(filter(None, stop or ()))
        return GenerationRequest(self.model, prompt, max_tokens, sampling, self.seed, logprobs, stop_strings)
