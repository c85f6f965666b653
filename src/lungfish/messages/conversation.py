"""The one internal form of what the dialects ask for."""

from typing import Annotated, Any, Literal

from pydantic import Field

from lungfish.message import Message
from lungfish.settings import Effort


class ToolCall(Message):
    id: str
    name: str
    arguments: str  # JSON text as the client sent it, which need not be valid.


class Attachment(Message):
    """A part of a turn that is not text. Admission shows it to the model, puts a note in its place, or refuses it."""

    field: str  # Its path in the request.
    kind: str = "image"  # Or else the type that the client gave it.
    data: str = Field(default="", repr=False)  # Base64, not yet checked.
    fault: str = ""  # Why an image has no data, as a clause.
    at: int = 0  # Its place in the turn's text.


class _Turn(Message):
    text: str = ""
    attachments: tuple[Attachment, ...] = ()


class SystemTurn(_Turn):
    role: Literal["system"] = "system"


class UserTurn(_Turn):
    role: Literal["user"] = "user"


class AssistantTurn(_Turn):
    role: Literal["assistant"] = "assistant"
    thinking: str = ""
    calls: tuple[ToolCall, ...] = ()


class ToolTurn(_Turn):
    role: Literal["tool"] = "tool"
    call_id: str
    is_error: bool = False


Turn = Annotated[SystemTurn | UserTurn | AssistantTurn | ToolTurn, Field(discriminator="role")]


class Tool(Message):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    # Callable, but kept out of the template's tool list, so that its arrival leaves the prefix alone.
    deferred: bool = False


class NamedTool(Message):
    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


class Thinking(Message):
    enabled: bool | None = None  # None leaves it to the template.
    budget: int | None = None
    effort: Effort | None = None


class Conversation(Message):
    kind: Literal["conversation"] = "conversation"
    turns: tuple[Turn, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_calls: bool = True
    thinking: Thinking = Thinking()
    output_schema: dict[str, Any] | None = None
    continue_last_turn: bool = False  # The reply goes on from the last, assistant, turn.
    template_arguments: dict[str, Any] = {}

    @property
    def has_attachments(self) -> bool:
        return any(turn.attachments for turn in self.turns)

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def forbids_calls(self) -> bool:
        """Whether the model is shown tools that it must not call."""
        return bool(self.tools) and self.tool_choice == "none"

    @property
    def constrained(self) -> bool:
        """Whether the reply is held to a schema, which has to be compiled."""
        if self.output_schema is not None or self.forces_call:
            return True
        return self.tool_choice == "auto" and any(tool.strict for tool in self.tools)


class TextPrompt(Message):
    """A completion's prompt. No template is applied, so control tokens are read as such."""

    kind: Literal["text"] = "text"
    text: str
    output_schema: dict[str, Any] | None = None

    @property
    def constrained(self) -> bool:
        return self.output_schema is not None


class InfillPrompt(Message):
    """Asks for the text between these two, of a model with fill-in-the-middle tokens."""

    kind: Literal["infill"] = "infill"
    prefix: str
    suffix: str


class TokenPrompt(Message):
    kind: Literal["tokens"] = "tokens"
    tokens: bytes


PlainPrompt = TextPrompt | InfillPrompt | TokenPrompt
Prompt = Annotated[Conversation | PlainPrompt, Field(discriminator="kind")]
