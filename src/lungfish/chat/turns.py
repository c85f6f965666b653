"""From a conversation's turns to messages that a template accepts.

Every rule looks only backwards, or within one exchange of calls and results. So a later turn never changes how an
earlier one renders.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any

from lungfish.chat.parsing.values import typed
from lungfish.chat.schema import Schema
from lungfish.chat.style import Style, call_id
from lungfish.chat.template import Json
from lungfish.messages.conversation import AssistantTurn, SystemTurn, Tool, ToolCall, ToolTurn, Turn

_TOOLS_NOTE = (
    "You can call the tools listed below. To call one, write\n"
    '<tool_call>\n{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}\n</tool_call>\n'
    "and end your turn. Its result comes back between <tool_response> tags. The tools:\n"
)


@dataclass
class _Entry:
    role: str
    texts: list[str]
    thinking: str = ""
    calls: list[Json] = field(default_factory=list)
    answers: Json | None = None  # The call whose result this is.

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, self.texts))


def tool_definitions(tools: Sequence[Tool]) -> list[Json]:
    return [
        {
            "type": "function",
            "function": {
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters,
            },
        }
        for tool in tools
        if not tool.deferred
    ]


def simplified(definition: Json) -> Json:
    """For a template that trips over a tool's schema: only names and types, and the whole in the description."""
    function = definition["function"]
    schema = Schema(function["parameters"], function["parameters"])
    names = listed if isinstance(listed := schema.rules.get("properties"), dict) else {}
    properties = {name: {"type": max(schema.member(name).types - {"null"}, default="string")} for name in names}
    description = f"{function['description']} Its arguments follow this JSON schema: {_json(schema.root)}".lstrip()
    plain = {"description": description, "parameters": {"type": "object", "properties": properties}}
    return definition | {"function": function | plain}


class Messages:
    """Builds messages from turns whose text is guarded, so that markers written here are the only whole ones."""

    def __init__(self, style: Style, guard: Callable[[Any], Any], thinking_off: bool) -> None:
        self._style = style
        self._guard = guard
        self._no_thought = style.skipped_thought if thinking_off else ""

    def build(self, turns: Sequence[Turn], tools: list[Json]) -> list[Json]:
        entries = list(self._entries(turns))
        if not self._style.native_tools:
            entries = _without_tool_roles(entries, tools)
        return [self._message(entry) for entry in self._folded(entries)]

    def _entries(self, turns: Sequence[Turn]) -> Iterator[_Entry]:
        numbers = count()
        for turn, results, others in _exchanges(turns):
            if turn:
                yield from self._exchange(turn, results, numbers)
            for other in others:
                role = "system" if isinstance(other, SystemTurn) else "user"
                yield _Entry(role, [self._guard(_result_text(other) if isinstance(other, ToolTurn) else other.text)])

    def _exchange(self, turn: AssistantTurn, results: dict[int, ToolTurn], numbers: Iterator[int]) -> Iterator[_Entry]:
        style = self._style
        thinking, text = self._guard(self._thought_and_text(turn))
        calls = [self._call(call, next(numbers)) for call in turn.calls]
        answers = {
            place: _Entry("tool", [self._guard(_result_text(result))], answers=calls[place])
            for place, result in sorted(results.items())
        }
        if calls and style.calls.syntax == "harmony":
            # It renders the text before a call as a thought, and refuses to be given both.
            thinking, text = "\n\n".join(filter(None, (thinking, text))), ""
        elif calls and text and style.native_tools and not style.text_before_calls:
            yield _Entry("assistant", [text], thinking)
            thinking = text = ""
        if not (text or calls or style.empty_answers):
            return
        if len(calls) < 2 or style.parallel_calls or not style.native_tools:
            yield _Entry("assistant", [text], thinking, calls)
            yield from answers.values()
            return
        for place, call in enumerate(calls):
            yield _Entry("assistant", [text], thinking, [call])
            thinking = text = ""
            if place in answers:
                yield answers[place]

    def _thought_and_text(self, turn: AssistantTurn) -> tuple[str, str]:
        """Some clients keep a thought at the head of the text."""
        markers = self._style.thought
        if markers and not turn.thinking and turn.text.lstrip().startswith(markers.open):
            thought, closed, text = turn.text.lstrip().removeprefix(markers.open).partition(markers.close)
            if closed:
                return thought.strip(), text.lstrip("\n")
        return turn.thinking, turn.text

    def _call(self, call: ToolCall, number: int) -> Json:
        arguments = json.loads(typed(call.arguments.strip() or "{}", frozenset({"object"})))
        # Templates need an object. The model should still see what it wrote, to make sense of the error it got.
        function = {"name": call.name, "arguments": arguments if isinstance(arguments, dict) else {"raw": arguments}}
        identity = call_id(call.name, number, self._style.named_call_ids)
        return dict(self._guard({"id": identity, "type": "function", "function": function}))

    def _folded(self, entries: list[_Entry]) -> list[_Entry]:
        style = self._style
        folded: list[_Entry] = []
        carried: list[str] = []  # A system prompt that has to open the first user turn.
        for entry in entries:
            last = folded[-1] if folded else None
            if entry.role == "system" and not last and not style.system_first:
                carried += entry.texts
            elif last and last.role == "tool" and entry.role in {"system", "user"} - style.after_results:
                last.texts += entry.texts
            elif entry.role == "system" and last and (last.role == "system" or not style.system_anywhere):
                # Not a new user turn where that can be helped: templates drop the thoughts before the latest.
                if last.role == "assistant":
                    folded.append(_Entry("user", entry.texts))
                else:
                    last.texts += entry.texts
            elif last and last.role == entry.role != "tool" and not last.calls and not style.repeated_roles:
                last.texts += entry.texts
                last.calls = entry.calls
            else:
                folded.append(entry)
        first = _leading_system(folded)
        if first < len(folded) and folded[first].role == "user":
            folded[first].texts[:0] = carried
        elif carried or style.needs_question:
            folded.insert(first, _Entry("user", carried))
        return folded

    def _message(self, entry: _Entry) -> Json:
        message: Json = {"role": entry.role, "content": entry.text}
        if entry.role == "assistant" and (thinking := entry.thinking or self._no_thought):
            message |= {"reasoning_content": thinking, "thinking": thinking}
        if entry.calls:
            message["tool_calls"] = entry.calls
        if entry.answers:
            message |= {"tool_call_id": entry.answers["id"], "name": entry.answers["function"]["name"]}
        return message


def _exchanges(turns: Sequence[Turn]) -> Iterator[tuple[AssistantTurn | None, dict[int, ToolTurn], list[Turn]]]:
    """Each assistant turn, its results by the place of their call, and whatever else follows it."""
    turn: AssistantTurn | None = None
    results: dict[int, ToolTurn] = {}
    others: list[Turn] = []
    unanswered: dict[str, list[int]] = {}
    for following in turns:
        if isinstance(following, AssistantTurn):
            yield turn, results, others
            turn, results, others, unanswered = following, {}, [], {}
            for place, call in reversed(list(enumerate(turn.calls))):
                unanswered.setdefault(call.id, []).append(place)
        elif isinstance(following, ToolTurn) and unanswered.get(following.call_id):
            results[unanswered[following.call_id].pop()] = following
        else:
            others.append(following)
    yield turn, results, others


def _result_text(result: ToolTurn) -> str:
    unmarked = result.is_error and "error" not in result.text[:40].lower()
    return f"Error: {result.text}" if unmarked else result.text


def _without_tool_roles(entries: list[_Entry], tools: list[Json]) -> list[_Entry]:
    plain: list[_Entry] = []
    for role, group in groupby(entries, key=lambda entry: entry.role):
        if role == "tool":
            results = (f"<tool_response>\n{entry.text}\n</tool_response>" for entry in group)
            plain.append(_Entry("user", ["\n".join(results)]))
            continue
        for entry in group:
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in entry.calls]
            plain.append(_Entry(role, ["\n".join(filter(None, [entry.text, *calls]))], entry.thinking))
    if tools:
        note = _TOOLS_NOTE + "\n".join(_json(tool["function"]) for tool in tools)
        plain.insert(_leading_system(plain), _Entry("system", [note]))
    return plain


def _leading_system(entries: list[_Entry]) -> int:
    return next((place for place, entry in enumerate(entries) if entry.role != "system"), len(entries))


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
