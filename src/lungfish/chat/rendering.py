"""From a conversation to the text of its prompt.

Every rule that fits turns to a template looks only backwards, or within one exchange of calls and results. So a later
turn never changes how an earlier one renders.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import count, takewhile

from lungfish.chat.encoder import Encoder
from lungfish.chat.probing import ChatFormat, call_id
from lungfish.chat.schema import Schema, to_json, typed
from lungfish.chat.style import ChatMessage, Style, leading_system
from lungfish.chat.template import RenderError
from lungfish.message import Json
from lungfish.messages.admission import invalid
from lungfish.messages.conversation import AssistantTurn, Conversation, SystemTurn, ToolCall, ToolTurn, Turn, UserTurn
from lungfish.messages.reply_format import Stage
from lungfish.settings import Effort, ThinkingSettings

_PLACEHOLDER = "\ue002"
# Templates drop earlier thoughts, and so change the prefix, unless told otherwise in their own words.
_KEEP_THOUGHTS = {"preserve_thinking": True, "clear_thinking": False, "truncate_history_thinking": False}
_NEAREST_EFFORTS: dict[Effort, tuple[str, ...]] = {
    "low": ("low",),
    "medium": ("medium", "high"),
    "high": ("high", "xhigh"),
    "xhigh": ("xhigh", "high"),
    "max": ("max", "xhigh", "high"),
}


class Renderer:
    """For one request. All that it returns is guarded text, for the encoder."""

    def __init__(
        self,
        conversation: Conversation,
        chat: ChatFormat,
        encoder: Encoder,
        settings: ThinkingSettings,
        user_content: Callable[[str], str | list[Json]] = str,
    ) -> None:
        self._user_content = user_content
        self._template, self._syntax, self._style = chat
        self._guard = encoder.guard
        self._turns = conversation.turns
        self._begun = ""  # The start of the answer, if the client gives it.
        self.arguments: Json = self._guard(_template_arguments(conversation, settings, self._style))
        match self._turns[-1:]:
            case [AssistantTurn(text=text, calls=())] if conversation.continue_last_turn:
                self._turns, self._begun = self._turns[:-1], self._guard(text)
        if self._begun:
            self.arguments |= {"enable_thinking": False, "thinking": False}
        self._thinking_off = not self.arguments.get("enable_thinking", True)
        if self._style.thinking_switch and "enable_thinking" in self.arguments:
            variable, on, off = self._style.thinking_switch
            self.arguments.setdefault(variable, off if self._thinking_off else on)
        functions = [
            {"name": it.name, "description": it.description, "parameters": it.parameters}
            for it in conversation.tools
            if not it.deferred
        ]
        self._tools: list[Json] = self._guard([{"type": "function", "function": it} for it in functions])

    def prompt(self) -> tuple[str, Stage]:
        if not (text := self._render(self._template.try_render, self._turns, prompt=True)):
            # One tool of an agent's dozens must not bar every conversation.
            self._tools = [tool if self._can_show(tool) else _simplified(tool) for tool in self._tools]
            try:
                text = self._render(self._template.render, self._turns, prompt=True)
            except RenderError as error:
                raise invalid("messages", f"The model's chat template rejects this conversation: {error}") from None
        ending, stage = self._ending(text)
        return text + ending + self._begun, "answering" if self._begun else stage

    def history(self) -> str:
        """All before the generation prompt."""
        return self._render(self._template.try_render, self._turns)

    def preamble(self) -> str:
        """All that another conversation with this system prompt and these tools would start with."""
        system = list(takewhile(lambda turn: isinstance(turn, SystemTurn), self._turns))
        if not system and not self._tools:
            return ""
        text = self._render(self._template.try_render, [*system, UserTurn(text=_PLACEHOLDER)])
        return text.rpartition(_PLACEHOLDER)[0]

    def _can_show(self, tool: Json) -> bool:
        return bool(self._template.try_render([{"role": "user", "content": _PLACEHOLDER}], [tool], self.arguments))

    def _render(self, render: Callable[..., str], turns: Sequence[Turn], prompt: bool = False) -> str:
        messages = self._syntax.rewrite(self._messages(turns), self._tools)
        messages = _merged([part for it in messages for part in _split(it, self._style)], self._style)
        tools = self._tools if self._syntax.native else []
        text = render([self._as_json(it) for it in messages], tools, self.arguments, prompt)
        return text.encode(errors="replace").decode()  # Escapes in a call's arguments can spell half a surrogate pair.

    def _ending(self, text: str) -> tuple[str, Stage]:
        """What to add for a template that cannot turn thinking off by itself."""
        markers, tail = self._style.thought, text[-64:].rstrip()
        if markers is None:
            return "", "skipped"
        if tail.endswith(markers.open):
            return (f"\n{markers.close}\n\n", "skipped") if self._thinking_off else ("", "opened")
        if self._thinking_off:
            return self._style.answer_header if self._begun else self._style.empty_thought, "skipped"
        return "", "skipped" if tail.endswith(markers.close) else "optional"

    def _messages(self, turns: Sequence[Turn]) -> list[ChatMessage]:
        """Their text is guarded here, so that markers written afterwards are the only whole ones."""
        messages, numbers = [], count()
        unanswered: dict[str, list[int]] = {}  # By id, the places of the latest answer's calls.
        for turn in turns:
            if isinstance(turn, AssistantTurn):
                thinking, text = self._guard(self._thought_and_text(turn))
                calls = [self._call(call, next(numbers)) for call in turn.calls]
                answer, unanswered = ChatMessage("assistant", [text], thinking, calls), {}
                for place, call in reversed(list(enumerate(turn.calls))):
                    unanswered.setdefault(call.id, []).append(place)
                if text or calls or self._style.empty_answers:
                    messages.append(answer)
            elif not isinstance(turn, ToolTurn):
                messages.append(ChatMessage(turn.role, [self._guard(turn.text)]))
            elif unanswered.get(turn.call_id):
                answer.add_result(unanswered[turn.call_id].pop(), self._guard(_result_text(turn)))
            else:
                messages.append(ChatMessage("user", [self._guard(_result_text(turn))]))
        return messages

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

    def _as_json(self, message: ChatMessage) -> Json:
        content = self._user_content(message.text) if message.role == "user" else message.text
        fields: Json = {"role": message.role, "content": content}
        thinking = message.thinking or (self._style.skipped_thought if self._thinking_off else "")
        if message.role == "assistant" and thinking:
            fields |= {"reasoning_content": thinking, "thinking": thinking}
        if message.calls:
            fields["tool_calls"] = message.calls
        if message.answers:
            fields |= {"tool_call_id": message.answers["id"], "name": message.answers["function"]["name"]}
        return fields


def _split(message: ChatMessage, style: Style) -> Iterator[ChatMessage]:
    """Gives each result a message, and takes text and calls apart where the template cannot render them together."""
    if not message.calls:
        yield message
        return
    text, thinking = message.text, message.thinking
    if text and not style.text_before_calls:
        yield ChatMessage("assistant", [text], thinking)
        text = thinking = ""
    places = range(len(message.calls))
    for group in [list(places)] if style.parallel_calls else [[place] for place in places]:
        yield ChatMessage("assistant", [text], thinking, [message.calls[place] for place in group])
        text = thinking = ""
        for place in group:
            if place in message.results:
                yield ChatMessage("tool", [message.results[place]], answers=message.calls[place])


def _merged(messages: list[ChatMessage], style: Style) -> list[ChatMessage]:
    """Joins each message that the template cannot render in its place to a neighbour."""
    merged: list[ChatMessage] = []
    carried: list[str] = []  # A system prompt that has to open the first user turn.
    for message in messages:
        last = merged[-1] if merged else None
        if message.role == "system" and not last and not style.system_first:
            carried += message.texts
        elif last and last.role == "tool" and message.role in {"system", "user"} - style.after_results:
            last.absorb(message)
        elif message.role == "system" and last and (last.role == "system" or not style.system_anywhere):
            # Not a new user turn where that can be helped: templates drop the thoughts before the latest.
            if last.role == "assistant":
                merged.append(ChatMessage("user", message.texts))
            else:
                last.absorb(message)
        elif last and last.role == message.role != "tool" and not last.calls and not style.repeated_roles:
            last.absorb(message)
        else:
            merged.append(message)
    first = leading_system(merged)
    if first < len(merged) and merged[first].role == "user":
        merged[first] = ChatMessage("user", carried + merged[first].texts)
    elif carried or style.needs_question:
        merged.insert(first, ChatMessage("user", carried))
    return merged


def _result_text(result: ToolTurn) -> str:
    needs_label = result.is_error and "error" not in result.text[:40].lower()
    return f"Error: {result.text}" if needs_label else result.text


def _simplified(definition: Json) -> Json:
    """For a template that fails on a tool's schema: only names and types, and the whole in the description."""
    function = definition["function"]
    schema = Schema.of(function["parameters"])
    names = listed if isinstance(listed := schema.rules.get("properties"), dict) else {}
    properties = {name: {"type": max(schema.member(name).types - {"null"}, default="string")} for name in names}
    description = f"{function['description']} Its arguments follow this JSON schema: {to_json(schema.root)}".lstrip()
    plain = {"description": description, "parameters": {"type": "object", "properties": properties}}
    return definition | {"function": function | plain}


def _template_arguments(conversation: Conversation, settings: ThinkingSettings, style: Style) -> Json:
    wish = conversation.thinking
    arguments: Json = _KEEP_THOUGHTS | settings.template_arguments
    if wish.budget == 0 or wish.enabled is not None:
        arguments["enable_thinking"] = bool(wish.enabled) and wish.budget != 0
    elif wish.effort or wish.budget:
        arguments.setdefault("enable_thinking", True)
    elif settings.enabled is not None:
        arguments["enable_thinking"] = settings.enabled
    if effort := wish.effort:
        nearest = next((it for it in _NEAREST_EFFORTS[effort] if it in style.efforts), None)
        default = effort if settings.effort_variable else nearest
        if (value := settings.effort_values.get(effort) if settings.effort_values else default) is not None:
            arguments[settings.effort_variable or "reasoning_effort"] = value
    arguments |= conversation.template_arguments
    if "enable_thinking" in arguments:
        arguments.setdefault("thinking", arguments["enable_thinking"])  # DeepSeek's and Kimi's word for it.
    return arguments
