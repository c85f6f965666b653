"""What a conversation expects of its reply: how the front is to read it, and how the runner is to constrain it."""

from dataclasses import dataclass, field

from lungfish.chat.encoder import Encoder
from lungfish.chat.grammar.reply import callable_tools, forces_call, needs_grammar, reply_grammar
from lungfish.chat.grammar.tidying import tidied
from lungfish.chat.rendering import Stage
from lungfish.chat.style import Style
from lungfish.chat.thinking import budget_tokens
from lungfish.messages.constraints import Constraints, ThinkingBudget
from lungfish.messages.conversation import Conversation
from lungfish.messages.reply_format import CallMarkers, ReplyFormat, Signature
from lungfish.settings import ThinkingSettings

_INNER_MARKERS = {
    "xml": "<function=</function><parameter=</parameter>",
    "glm": "<arg_key></arg_key><arg_value></arg_value>",
    "gemma": '<|"|>',
    "harmony": "<|start|><|channel|><|constrain|><|message|><|end|>",
}


@dataclass(frozen=True)
class Expectation:
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)
    constraints: Constraints = field(default_factory=Constraints)
    barred: frozenset[int] = frozenset()


def expect(
    conversation: Conversation, style: Style, stage: Stage, encoder: Encoder, settings: ThinkingSettings
) -> Expectation:
    calls, grammar = style.calls, None
    if needs_grammar(conversation, calls):
        conversation = tidied(conversation)
        if calls.syntax == "whole":
            # No grammar is known for the model's own syntax, so JSON goes between its markers.
            calls = calls.model_copy(update={"syntax": "json"})
        grammar = reply_grammar(conversation, calls, style.thought, stage)
    reply_format = ReplyFormat(
        thought=style.thought,
        calls=calls,
        begins_in="thought" if stage == "opened" else "answer" if stage == "answering" else "opening",
        opens_with_thought=stage == "opened" or (stage == "optional" and style.thinks),
        tools={
            tool.name: Signature(parameters=tool.parameters, enforced=tool.strict or forces_call(conversation))
            for tool in callable_tools(conversation)
        },
        parallel_calls=conversation.parallel_calls,
        structured=conversation.output_schema is not None,
    )
    constraints = Constraints(
        grammar=grammar,
        markers=_markers(calls, style, encoder) if grammar else frozenset(),
        budget=_budget(budget_tokens(conversation, settings), style, stage, encoder),
    )
    unwanted = conversation.tools and conversation.tool_choice == "none" and calls.open in encoder.control
    return Expectation(reply_format, constraints, frozenset([encoder.control[calls.open]] if unwanted else []))


def _markers(calls: CallMarkers, style: Style, encoder: Encoder) -> frozenset[str]:
    thought = style.thought.open + style.thought.close if style.thought else ""
    spelt = calls.open + calls.close + thought + _INNER_MARKERS.get(calls.syntax, "")
    return frozenset(spelling for spelling in encoder.control if spelling in spelt)


def _budget(tokens: int | None, style: Style, stage: Stage, encoder: Encoder) -> ThinkingBudget | None:
    if tokens is None or style.thought is None or stage not in ("optional", "opened"):
        return None
    harmony = style.calls.syntax == "harmony"
    return ThinkingBudget(
        tokens=tokens,
        open=style.thought.open,
        close=style.thought.close,
        opened=stage == "opened",
        closing=tuple(encoder.encode(style.thought.close + "<|start|>assistant" * harmony)),
        ends_on_newline=style.newline_after_thought or harmony,  # gpt-oss's template keeps whatever a thought ends on.
    )
