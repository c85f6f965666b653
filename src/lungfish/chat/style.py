"""What a template can render, and the messages that are fitted to it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lungfish.chat.schema import to_json
from lungfish.message import Json
from lungfish.messages.reply_format import ThoughtMarkers

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "K1"}}, "required": ["key"]}
PROBE_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "D1", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class Style:
    parallel_calls: bool
    text_before_calls: bool
    named_call_ids: bool
    system_first: bool
    system_anywhere: bool
    after_results: frozenset[str]  # Which of the roles system and user may follow a tool's result.
    repeated_roles: bool
    needs_question: bool  # A user's turn must come first, after any system prompt.
    empty_answers: bool
    thought: ThoughtMarkers | None
    thinks: bool
    newline_after_thought: bool
    skipped_thought: str  # What, as a turn's thought, renders like a prompt with thinking off.
    efforts: frozenset[str]  # Words that may be values of `reasoning_effort`.
    after_answer: str  # All that follows the text of a last turn.
    # No probe finds these. A syntax that needs them sets them.
    after_thought: str = ""  # What must follow the closing marker of a thought.
    empty_thought: str = ""  # What to add to a prompt, to turn thinking off.
    answer_header: str = ""  # What must precede an answer that the client has begun.
    thinking_switch: tuple[str, str, str] | None = None  # The template's own variable, and its values for on and off.


@dataclass
class ChatMessage:
    role: str
    texts: list[str]
    thinking: str = ""
    calls: list[Json] = field(default_factory=list)
    results: dict[int, str] = field(default_factory=dict)  # By the place of their call, until each gets a message.
    answers: Json | None = None  # The call whose result this is.

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, self.texts))

    def add_result(self, place: int, text: str) -> None:
        self.results[place] = text

    def absorb(self, following: "ChatMessage") -> None:
        self.texts += following.texts
        self.calls += following.calls


def leading_system(messages: list[ChatMessage]) -> int:
    """How many system messages come first."""
    return next((place for place, message in enumerate(messages) if message.role != "system"), len(messages))


def with_note(messages: list[ChatMessage], note: str, tools: list[Json]) -> list[ChatMessage]:
    """For a template that does not show the tools: the system prompt ends with the note and their list."""
    first, listed = leading_system(messages), [to_json(tool["function"]) for tool in tools]
    return (
        [*messages[:first], ChatMessage("system", ["\n".join([note, *listed])]), *messages[first:]]
        if tools
        else messages
    )


def with_calls_as_text(messages: list[ChatMessage], spell: Callable[[list[Json]], str]) -> list[ChatMessage]:
    """For a template that renders results but not calls. `spell` gets the name and the arguments of each."""
    plain = []
    for message in messages:
        calls = [call["function"] for call in message.calls]
        plain.append(ChatMessage(message.role, [message.text + spell(calls)], message.thinking) if calls else message)
        plain += [
            ChatMessage("tool", [text], answers=message.calls[at]) for at, text in sorted(message.results.items())
        ]
    return plain
