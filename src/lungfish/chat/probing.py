"""Finds a template's syntax and style: renders small conversations, and looks for their words, such as Q1."""

import re
from collections.abc import Container
from dataclasses import replace
from typing import Any, NamedTuple

from lungfish.chat.formats import SYNTAXES
from lungfish.chat.style import PROBE_TOOLS, Style
from lungfish.chat.syntax import Sample, Syntax
from lungfish.chat.template import Template
from lungfish.message import Json
from lungfish.messages.reply_format import ThoughtMarkers

# The markers of thoughts that belong to no one syntax.
_THOUGHTS = (
    ThoughtMarkers(open="<think>", close="</think>"),
    ThoughtMarkers(open="[THINK]", close="[/THINK]"),
    ThoughtMarkers(open="<longcat_think>", close="</longcat_think>"),
    ThoughtMarkers(open="<seed:think>", close="</seed:think>"),
    ThoughtMarkers(open="<|think:start|>", close="<|think:end|>"),
)


class ChatFormat(NamedTuple):
    template: Template
    syntax: Syntax
    style: Style


def reserved_markers() -> frozenset[str]:
    """Templates look for these in a message, whether or not they are tokens."""
    thoughts = frozenset(marker for it in _thoughts() for marker in (it.open, it.close))
    return thoughts.union(*(syntax.reserved for syntax in SYNTAXES.values()))


def _thoughts() -> list[ThoughtMarkers]:
    return [*(syntax.thought for syntax in SYNTAXES.values() if syntax.thought), *_THOUGHTS]


def call_id(name: str, number: int, named: bool) -> str:
    """Mistral insists on nine characters, and Kimi reads the tool's name from the id."""
    return f"functions.{name}:{number}" if named else f"{number:09d}"


def discover(template: Template, tokens: Container[str]) -> ChatFormat:
    user, answer, system = _said("user", "Q1"), _said("assistant", "A1"), _said("system", "S1")
    # Some templates of vision models read only lists of parts, and render a string as nothing.
    in_parts = replace(template, wants_parts=True)
    if "Q1" not in _Probe(template).render([user]) and "Q1" in _Probe(in_parts).render([user]):
        template = in_parts
    probe, source = _Probe(template), template.source
    syntax = probe.syntax()
    written = [it for it in _thoughts() if it.open in source or it.close in source]
    thought = next(iter(written or [it for it in _thoughts() if it.open in tokens and it.close in tokens]), None)
    with_thought = probe.tool_loop(reasoning_content="T1", thinking="T1")
    style = Style(
        parallel_calls=_in_order(probe.tool_loop(2), "V0", "V1", "R0", "R1"),
        text_before_calls=_in_order(probe.tool_loop(content="A1"), "A1", "V0"),
        named_call_ids=probe.named_ids,
        system_first=_in_order(probe.render([system, user]), "S1"),
        system_anywhere=_in_order(probe.render([user, system, answer, system, user]), "S1", "A1", "S1"),
        after_results=frozenset(role for role in ("system", "user") if probe.can_follow_results(role)),
        repeated_roles=_in_order(probe.render([user, _said("user", "Q2"), answer, answer]), "Q1", "Q2"),
        needs_question=not all(
            turns[-1]["content"] in probe.render(turns, tools=syntax.native)
            for turns in ([system], [answer], [system, answer])
        ),
        empty_answers=bool(probe.render([user, _said("assistant", ""), user])),
        thought=thought,
        thinks=bool(written),
        newline_after_thought="T1" not in with_thought or "T1\n" in with_thought,
        skipped_thought=probe.skipped_thought(),
        efforts=frozenset(re.findall(r"""['"](\w+)['"]""", source) if "reasoning_effort" in source else ()),
        after_answer=probe.answered().partition("A1")[2],
    )
    return ChatFormat(template, syntax, syntax.adjust(style))


def unreadable(chat: ChatFormat) -> str | None:
    """What cannot be read in the replies that this template trains, for the user."""
    template, syntax, style = chat
    probe, faults = _Probe(template), []
    if not syntax.trained and "tool_calls" in template.source and "arguments" in template.source:
        faults.append("its own tool calls, so it is asked for JSON in tags, which it may write less well")
    if not style.thought and "T1" in probe.answered(reasoning_content="T1", thinking="T1"):
        faults.append("its thoughts, which will arrive as a part of the answer")
    elif not style.thought and probe.answer_header():
        faults.append("the header of its answers, which may arrive as text")
    return f"Lungfish cannot read {', nor '.join(faults)}. For agents, choose another model." if faults else None


def _said(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def _in_order(text: str, *words: str) -> bool:
    return re.search(".*".join(words), text, re.DOTALL) is not None


class _Probe:
    def __init__(self, template: Template) -> None:
        self._template = template
        marks = (syntax.named_ids_mark for syntax in SYNTAXES.values())
        self.named_ids = any(mark in template.source for mark in marks if mark)

    def render(self, messages: list[Json], tools: bool = False, prompt: bool = True, **arguments: Any) -> str:
        return self._template.try_render(messages, PROBE_TOOLS if tools else [], arguments, prompt)

    def answered(self, **fields: str) -> str:
        return self.render([_said("user", "Q1"), _said("assistant", "A1") | fields], prompt=False)

    def answer_header(self) -> str:
        """What stands before an answer, and is left for the model to write."""
        prompt = self.render([_said("user", "Q1")]).partition("Q1")[2].rstrip()
        before = self.answered().partition("Q1")[2].partition("A1")[0]
        return before.removeprefix(prompt).strip() if before.startswith(prompt) else ""

    def _called(self, count: int, **fields: str) -> list[Json]:
        ids = [call_id("probe", number, self.named_ids) for number in range(count)]
        calls = [
            {"id": it, "type": "function", "function": {"name": "probe", "arguments": {"key": f"V{number}"}}}
            for number, it in enumerate(ids)
        ]
        results = [_said("tool", f"R{number}") | {"tool_call_id": it, "name": "probe"} for number, it in enumerate(ids)]
        return [_said("user", "Q1"), _said("assistant", "") | {"tool_calls": calls} | fields, *results]

    def tool_loop(self, count: int = 1, **fields: str) -> str:
        return self.render(self._called(count, **fields), tools=True)

    def can_follow_results(self, role: str) -> bool:
        return _in_order(self.render([*self._called(1), _said(role, "F1")], tools=True), "R0", "F1")

    def skipped_thought(self) -> str:
        prompt = self.render([_said("user", "Q1")], tools=True, enable_thinking=False)
        for thought in ("", "\n"):
            messages = self._called(1, reasoning_content=thought)
            if self.render(messages, tools=True, enable_thinking=False).startswith(prompt):
                return thought
        return ""

    def syntax(self) -> Syntax:
        sample = Sample(self.tool_loop(), self._template.source)
        return next(found for syntax in SYNTAXES.values() if (found := syntax.recognise(sample)))
