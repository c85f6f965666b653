"""From a conversation to the text of its prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from lungfish.chat.encoder import Encoder
from lungfish.chat.errors import invalid
from lungfish.chat.style import Style
from lungfish.chat.template import Json, RenderError, Template
from lungfish.chat.thinking import template_arguments
from lungfish.chat.turns import Messages, simplified, tool_definitions
from lungfish.messages.conversation import AssistantTurn, Conversation, SystemTurn, Turn, UserTurn
from lungfish.settings import ThinkingSettings

_PLACEHOLDER = "\ue002"

# Of the thought: the model may open one, the prompt has opened one, there is to be none, or the answer has begun.
Stage = Literal["optional", "opened", "skipped", "answering"]


@dataclass(frozen=True)
class Rendering:
    text: str
    stage: Stage


class Renderer:
    """For one request. All that it returns is guarded text, for the encoder."""

    def __init__(
        self, conversation: Conversation, template: Template, style: Style, encoder: Encoder, settings: ThinkingSettings
    ) -> None:
        self._template = template
        self._style = style
        self._turns = conversation.turns
        self._begun = ""
        self.arguments: Json = encoder.guard(template_arguments(conversation, settings, style))
        match self._turns[-1:]:
            case [AssistantTurn(text=text, calls=())] if conversation.continue_last_turn:
                self._turns, self._begun = self._turns[:-1], encoder.guard(text)
        if self._begun:
            self.arguments |= {"enable_thinking": False, "thinking": False}
        self._thinking_off = not self.arguments.get("enable_thinking", True)
        self._tools: list[Json] = encoder.guard(tool_definitions(conversation.tools))
        self._messages = Messages(style, encoder.guard, self._thinking_off)

    def prompt(self) -> Rendering:
        try:
            text = self._render_prompt()
        except RenderError as error:
            raise invalid("messages", f"The model's chat template rejects this conversation: {error}") from None
        ending, stage = self._ending(text)
        return Rendering(text + ending + self._begun, "answering" if self._begun else stage)

    def history(self) -> str:
        """All before the generation prompt."""
        try:
            return self._render(self._turns, prompt=False)
        except RenderError:
            return ""

    def preamble(self) -> str:
        """All that another conversation with this system prompt and these tools would start with."""
        system = list(takewhile(lambda turn: isinstance(turn, SystemTurn), self._turns))
        if not system and not self._tools:
            return ""
        try:
            return self._render([*system, UserTurn(text=_PLACEHOLDER)], prompt=False).rpartition(_PLACEHOLDER)[0]
        except RenderError:
            return ""

    def _render_prompt(self) -> str:
        try:
            return self._render(self._turns, prompt=True)
        except RenderError:
            # One tool of an agent's dozens must not bar every conversation.
            self._tools = [tool if self._can_show(tool) else simplified(tool) for tool in self._tools]
            return self._render(self._turns, prompt=True)

    def _can_show(self, tool: Json) -> bool:
        try:
            self._template.render([{"role": "user", "content": _PLACEHOLDER}], [tool], self.arguments)
        except RenderError:
            return False
        return True

    def _render(self, turns: Sequence[Turn], prompt: bool) -> str:
        messages = self._messages.build(turns, self._tools)
        text = self._template.render(messages, self._tools if self._style.native_tools else [], self.arguments, prompt)
        return text.encode(errors="replace").decode()  # Escapes in a call's arguments can spell half a surrogate pair.

    def _ending(self, text: str) -> tuple[str, Stage]:
        """What to add for a template that cannot turn thinking off by itself."""
        markers = self._style.thought
        if markers is None:
            return "", "skipped"
        if self._style.calls.syntax == "harmony":
            if self._begun:
                return "<|channel|>final<|message|>", "skipped"
            skip = f"{markers.open}{markers.close}<|start|>assistant"
            return (skip, "skipped") if self._thinking_off else ("", "optional")
        tail = text[-64:].rstrip()
        if tail.endswith(markers.open):
            return (f"\n{markers.close}\n\n", "skipped") if self._thinking_off else ("", "opened")
        return "", "skipped" if self._thinking_off or tail.endswith(markers.close) else "optional"
