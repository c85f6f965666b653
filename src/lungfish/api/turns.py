"""What the dialects share in translating to a `Conversation`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, Protocol

from lungfish.api.body import MAX_TOOLS, EffortName, Other, ThinkingParam, check_values
from lungfish.api.errors import invalid
from lungfish.api.images import ImageBlock, ImagePart
from lungfish.images.notes import left_out
from lungfish.message import Json
from lungfish.messages.conversation import (
    AssistantTurn,
    Attachment,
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


_Part = _TextPart | ImageBlock | ImagePart | Other
Piece = str | Attachment


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def pieces(parts: Sequence[_Part], path: str) -> Iterator[Piece]:
    return (piece(part, f"{path}.{index}") for index, part in enumerate(parts))


def piece(part: _Part, field: str) -> Piece:
    if isinstance(part, ImageBlock | ImagePart):
        return part.attachment(field)
    return Attachment(field=field, kind=part.kind) if isinstance(part, Other) else part.text


def answer_text(content: Iterable[Piece]) -> str:
    """No model was trained on an answer with an attachment."""
    return "".join(it if isinstance(it, str) else left_out(it.kind, "an answer is text only") for it in content)


def message_turn(role: str, content: Iterable[Piece]) -> Turn:
    if role == "assistant":
        return AssistantTurn(text=answer_text(content))
    return UserTurn(**_fields(content)) if role == "user" else SystemTurn(**_fields(content))


def tool_turn(call_id: str, content: Iterable[Piece], is_error: bool = False) -> ToolTurn:
    return ToolTurn(call_id=call_id, is_error=is_error, **_fields(content))


def _fields(content: Iterable[Piece]) -> dict[str, Any]:
    """Texts in a row are paragraphs. What parts them from an attachment depends on what becomes of it."""
    texts, attachments, length = [], [], 0
    for _, run in groupby(content, key=type):
        alike = list(run)
        texts.append(paragraphs(it for it in alike if isinstance(it, str)))
        length += len(texts[-1])
        attachments += [it.model_copy(update={"at": length}) for it in alike if isinstance(it, Attachment)]
    return {"text": "".join(texts), "attachments": tuple(attachments)}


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
