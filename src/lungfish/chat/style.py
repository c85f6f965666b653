"""What a template can render and how its model writes, found by rendering small conversations."""

import pkgutil
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, get_args

from lungfish.chat.borrowed import mlx_lm_module
from lungfish.chat.template import Json, RenderError, Template
from lungfish.messages.reply_format import CallMarkers, ThoughtMarkers
from lungfish.settings import Effort

JSON_CALLS = CallMarkers(syntax="json", open="<tool_call>", close="</tool_call>")
HARMONY_CALLS = CallMarkers(syntax="harmony", open="to=functions.", close="<|end|>")
# Each with how it writes the call that `_called` makes.
_STREAMED = {
    r"<tool_call>\s*<function=probe>": CallMarkers(syntax="xml", open="<tool_call>", close="</tool_call>"),
    r"<tool_call>probe\s*<arg_key>": CallMarkers(syntax="glm", open="<tool_call>", close="</tool_call>"),
    r'<tool_call>\s*\{"name": ?"probe"': JSON_CALLS,
    r"<\|tool_call>call:probe\{": CallMarkers(syntax="gemma", open="<|tool_call>", close="<tool_call|>"),
    r"to=functions\.probe.*<\|call\|>": HARMONY_CALLS,
    r'\n\{"name": "probe", "parameters": \{"key': CallMarkers(syntax="bare_json", open='{"name"', close=""),
}
_THOUGHTS = (
    ThoughtMarkers(open="<|channel|>analysis<|message|>", close="<|end|>"),
    ThoughtMarkers(open="<|channel>thought", close="<channel|>"),
    ThoughtMarkers(open="<think>", close="</think>"),
    ThoughtMarkers(open="[THINK]", close="[/THINK]"),
    ThoughtMarkers(open="<longcat_think>", close="</longcat_think>"),
    ThoughtMarkers(open="<seed:think>", close="</seed:think>"),
    ThoughtMarkers(open="<|think:start|>", close="<|think:end|>"),
)
# Templates look for these in a message, whether or not they are tokens.
MARKERS = frozenset(
    {"<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"}
    | {marker for thought in _THOUGHTS for marker in (thought.open, thought.close)}
)
_NEAREST_EFFORTS: dict[Effort, tuple[str, ...]] = {
    "low": ("low",),
    "medium": ("medium", "high"),
    "high": ("high", "xhigh"),
    "xhigh": ("xhigh", "high"),
    "max": ("max", "xhigh", "high"),
}


@dataclass(frozen=True)
class Style:
    calls: CallMarkers
    native_tools: bool  # Otherwise tools, calls and results are written into plain turns.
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
    efforts: dict[Effort, str]  # Values of `reasoning_effort`.
    after_answer: str  # All that follows the text of a last turn.


def call_id(name: str, number: int, named: bool) -> str:
    """Mistral insists on nine characters, and Kimi reads the tool's name from the id."""
    return f"functions.{name}:{number}" if named else f"{number:09d}"


def discover(template: Template, tokens: Container[str]) -> Style:
    probe = _Probe(template)
    user, answer, system = _said("user", "Q1"), _said("assistant", "A1"), _said("system", "S1")
    native = probe.call_markers()
    calls = native or JSON_CALLS
    written = [it for it in _THOUGHTS if it.open in template.source or it.close in template.source]
    written = [it for it in written if it is not _THOUGHTS[0] or calls is HARMONY_CALLS]
    thought = next(iter(written or [it for it in _THOUGHTS if it.open in tokens and it.close in tokens]), None)
    with_thought = probe.tool_loop(reasoning_content="T1", thinking="T1")
    return Style(
        calls=calls,
        native_tools=native is not None,
        parallel_calls=_in_order(probe.tool_loop(2), "V0", "V1", "R0", "R1"),
        text_before_calls=_in_order(probe.tool_loop(content="A1"), "A1", "V0"),
        named_call_ids=probe.named_ids,
        system_first=_in_order(probe.render([system, user]), "S1"),
        system_anywhere=_in_order(probe.render([user, system, answer, system, user]), "S1", "A1", "S1"),
        after_results=frozenset(role for role in ("system", "user") if probe.can_follow_results(role)),
        repeated_roles=_in_order(probe.render([user, _said("user", "Q2"), answer, answer]), "Q1", "Q2"),
        needs_question=not all(
            turns[-1]["content"] in probe.render(turns, tools=native is not None)
            for turns in ([system], [answer], [system, answer])
        ),
        empty_answers=bool(probe.render([user, _said("assistant", ""), user])),
        thought=thought,
        thinks=bool(written),
        newline_after_thought="T1" not in with_thought or "T1\n" in with_thought,
        skipped_thought=probe.skipped_thought(),
        efforts=_efforts(template.source, calls),
        after_answer=probe.render([user, answer], prompt=False).partition("A1")[2],
    )


def reading_plain_text(template: Template) -> Template:
    """Some templates of vision models read only lists of parts, and render a string as nothing."""
    in_parts, question = replace(template, wants_parts=True), [_said("user", "Q1")]
    return (
        in_parts
        if "Q1" not in _Probe(template).render(question) and "Q1" in _Probe(in_parts).render(question)
        else template
    )


def _said(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def _in_order(text: str, *words: str) -> bool:
    return re.search(".*".join(words), text, re.DOTALL) is not None


def _efforts(source: str, calls: CallMarkers) -> dict[Effort, str]:
    if "reasoning_effort" not in source:
        return {}
    known = {"low", "medium", "high"} if calls is HARMONY_CALLS else set(re.findall(r"""['"](\w+)['"]""", source))
    nearest = {effort: [it for it in _NEAREST_EFFORTS[effort] if it in known] for effort in get_args(Effort)}
    return {effort: values[0] for effort, values in nearest.items() if values}


_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "K1"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "D1", "parameters": _PARAMETERS}}]


class _Probe:
    def __init__(self, template: Template) -> None:
        self._template = template
        self.named_ids = "<|tool_call_argument_begin|>" in template.source

    def render(self, messages: list[Json], tools: bool = False, prompt: bool = True, **arguments: Any) -> str:
        try:
            return self._template.render(messages, _TOOLS if tools else [], arguments, prompt)
        except RenderError:
            return ""

    def _called(self, count: int, fields: Json) -> list[Json]:
        ids = [call_id("probe", number, self.named_ids) for number in range(count)]
        calls = [
            {"id": it, "type": "function", "function": {"name": "probe", "arguments": {"key": f"V{number}"}}}
            for number, it in enumerate(ids)
        ]
        results = [_said("tool", f"R{number}") | {"tool_call_id": it, "name": "probe"} for number, it in enumerate(ids)]
        return [_said("user", "Q1"), _said("assistant", "") | {"tool_calls": calls} | fields, *results]

    def tool_loop(self, count: int = 1, **fields: str) -> str:
        return self.render(self._called(count, fields), tools=True)

    def can_follow_results(self, role: str) -> bool:
        return _in_order(self.render([*self._called(1, {}), _said(role, "F1")], tools=True), "R0", "F1")

    def skipped_thought(self) -> str:
        prompt = self.render([_said("user", "Q1")], tools=True, enable_thinking=False)
        for thought in ("", "\n"):
            messages = self._called(1, {"reasoning_content": thought})
            if self.render(messages, tools=True, enable_thinking=False).startswith(prompt):
                return thought
        return ""

    def call_markers(self) -> CallMarkers | None:
        text = self.tool_loop()
        if "D1" not in text or not _in_order(text, "V0", "R0"):
            return None
        for pattern, markers in _STREAMED.items():
            if re.search(pattern, text):
                return markers
        return _borrowed_markers(text.partition("Q1")[2])


def _borrowed_markers(text: str) -> CallMarkers | None:
    """Those of the first of mlx-lm's parsers that reads the call back."""
    for module in pkgutil.iter_modules(mlx_lm_module("tool_parsers").__path__):
        try:
            parser = mlx_lm_module("tool_parsers", module.name)
            opener, closer = parser.tool_call_start, parser.tool_call_end
            body = text[: text.index("V0")].rsplit(opener, 1)[1] + text[text.index("V0") :]
            parsed = parser.parse_tool_call(body.partition(closer or "</s>")[0], _TOOLS)
            call = parsed[0] if isinstance(parsed, list) else parsed
            if (call["name"], call["arguments"]) == ("probe", {"key": "V0"}):
                return CallMarkers(syntax="whole", open=opener, close=closer, parser=module.name)
        except Exception:  # Each fails in its own way on the others' syntax.
            continue
    return None
