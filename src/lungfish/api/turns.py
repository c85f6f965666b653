"""What the dialects share in translating to a `Conversation`."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Protocol

from lungfish.api.body import MAX_TOOLS, EffortName, Other, ThinkingParam, check_values
from lungfish.api.errors import ApiError, invalid
from lungfish.message import Json
from lungfish.messages.conversation import (
    AssistantTurn,
    NamedTool,
    SystemTurn,
    Thinking,
    Tool,
    ToolChoice,
    ToolTurn,
    Turn,
    UserTurn,
)


class _TextPart(Protocol):
    @property
    def text(self) -> str: ...


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def text_only(path: str, kind: str) -> ApiError:
    return invalid(path, f"this model reads text only, and cannot take content of type {kind!r}. Remove it.")


def left_out(kind: str) -> str:
    """Stands in for a tool's result that is not text. A refusal would end the conversation for good."""
    what = "An image" if "image" in kind else f"Content of type {kind!r}"
    return f"[{what} was left out here: this model reads text only.]"


def message_text(role: str, parts: Sequence[_TextPart | Other], path: str) -> str:
    texts = []
    for index, part in enumerate(parts):
        if isinstance(part, Other):
            raise text_only(f"{path}.{index}", part.kind)
        texts.append(part.text)
    return "".join(texts) if role == "assistant" else paragraphs(texts)


def text_turn(role: str, text: str) -> Turn:
    if role == "assistant":
        return AssistantTurn(text=text)
    return UserTurn(text=text) if role == "user" else SystemTurn(text=text)


def tool_turn(call_id: str, parts: Sequence[_TextPart | Other]) -> ToolTurn:
    texts = (left_out(part.kind) if isinstance(part, Other) else part.text for part in parts)
    return ToolTurn(call_id=call_id, text=paragraphs(texts))


def tool(name: str, description: str, parameters: Json, strict: bool, deferred: bool = False) -> Tool:
    parameters = parameters or {"type": "object", "properties": {}}
    return Tool(name=name, description=description, parameters=parameters, strict=strict, deferred=deferred)


def announce(tool: Tool) -> str:
    """Shows the model a deferred tool at the place where it arrived, which leaves the earlier tokens alone."""
    definition = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return f"You can now call this tool: {json.dumps(definition, ensure_ascii=False)}"


def distinct(tools: Iterable[Tool]) -> tuple[Tool, ...]:
    """The first of each name."""
    by_name: dict[str, Tool] = {}
    for each in tools:
        by_name.setdefault(each.name, each)
        if len(by_name) > MAX_TOOLS:
            raise invalid("tools", f"there are more than {MAX_TOOLS}. Offer fewer.")
    return tuple(by_name.values())


def checked_choice(choice: ToolChoice, tools: Sequence[Tool]) -> ToolChoice:
    if isinstance(choice, NamedTool) and all(each.name != choice.name for each in tools):
        raise invalid("tool_choice", f"there is no tool named {choice.name[:64]!r}. Name one of those in `tools`.")
    if choice == "required" and not tools:
        raise invalid("tool_choice", "a call is required, but no tool that this server can offer is given in `tools`.")
    return choice


def check_arguments(turns: Iterable[Turn]) -> None:
    """For a dialect that sends them as JSON inside a string, which the limits of the body do not see into."""
    calls = (call for turn in turns if isinstance(turn, AssistantTurn) for call in turn.calls)
    check_values([call.arguments.encode() for call in calls], "The arguments of the calls hold")


def merged(turns: Iterable[Turn]) -> tuple[Turn, ...]:
    """Joins the pieces that a client made of one reply back into one turn."""
    result: list[Turn] = []
    for role, run in groupby(turns, key=lambda turn: turn.role):
        if role == "assistant":
            result.append(_joined([turn for turn in run if isinstance(turn, AssistantTurn)]))
        else:
            result += run
    return tuple(result)


def _joined(pieces: list[AssistantTurn]) -> AssistantTurn:
    return AssistantTurn(
        text=paragraphs(piece.text for piece in pieces),
        thinking=paragraphs(piece.thinking for piece in pieces),
        calls=tuple(call for piece in pieces for call in piece.calls),
    )


def thinking(effort: EffortName | None, param: ThinkingParam | None = None) -> Thinking:
    if effort == "none" or (param and (param.type == "disabled" or param.budget_tokens == 0)):
        return Thinking(enabled=False)
    return Thinking(
        enabled=True if param else None,
        budget=param.budget_tokens if param else None,
        effort="low" if effort == "minimal" else effort,
    )
