"""A model's chat template, rendered as transformers renders it, and probed for its syntax and style."""

import inspect
import json
import re
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lungfish.chat.cancellation import check_cancelled
from lungfish.chat.files import damaged, read_object, special_tokens
from lungfish.chat.formats import SYNTAXES
from lungfish.chat.mlx_lm_modules import mlx_lm_module
from lungfish.chat.style import PROBE_TOOLS, Style
from lungfish.chat.syntax import Sample, Syntax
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


class RenderError(Exception):
    """The template rejects these messages, or fails on them."""


@dataclass(frozen=True)
class Template:
    source: str
    function: Callable[..., str]
    special_tokens: dict[str, str]
    wants_parts: bool = False  # It reads content only as a list of parts.

    def render(self, messages: list[Json], tools: list[Json], arguments: Json, prompt: bool = True) -> str:
        if self.wants_parts:
            messages = [it | {"content": [{"type": "text", "text": it["content"]}]} for it in messages]
        fixed = {"messages": messages, "tools": tools or None, "add_generation_prompt": prompt}
        try:
            return self.function(**{"documents": None} | arguments | self.special_tokens | fixed)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RenderError(str(error) or type(error).__name__) from None

    def try_render(self, messages: list[Json], tools: list[Json], arguments: Json, prompt: bool = True) -> str:
        try:
            return self.render(messages, tools, arguments, prompt)
        except RenderError:
            return ""


def load_template(folder: Path) -> Template | None:
    config = read_object(folder / "tokenizer_config.json")
    try:
        if kind := config.get("chat_template_type"):
            module = mlx_lm_module("chat_templates", kind)
            return Template(inspect.getsource(module), _python_template(module.apply_chat_template), {})
        if source := _source(folder, config):
            return Template(source, _compile(source), special_tokens(folder))
    except (TemplateError, ImportError, OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(f"the chat template in {folder}", error) from None
    return None


def _python_template(apply: Callable[..., str]) -> Callable[..., str]:
    """It refuses variables that it does not know, wants arguments as JSON, and shows tools only in a system turn."""

    def as_text(call: Json) -> Json:
        return call | {"function": call["function"] | {"arguments": _to_json(call["function"]["arguments"])}}

    def render(messages: list[Json], **variables: Any) -> str:
        known = {
            key: variables[key] for key in ("tools", "add_generation_prompt", "enable_thinking") if key in variables
        }
        system = [_said("system", "")] if known["tools"] and messages[0]["role"] != "system" else []
        turns = [
            it | {"tool_calls": list(map(as_text, it["tool_calls"]))} if "tool_calls" in it else it for it in messages
        ]
        return apply(system + turns, **known)

    return render


def _source(folder: Path, config: Json) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    source = config.get("chat_template") or read_object(folder / "chat_template.json").get("chat_template")
    if isinstance(source, list):
        source = {named["name"]: named["template"] for named in source}["default"]
    return source if isinstance(source, str) else None


def _compile(source: str) -> Callable[..., str]:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
    template = environment.from_string(source)

    def render(**variables: Any) -> str:
        pieces: list[str] = []
        for piece in template.generate(**variables):
            check_cancelled()
            pieces.append(piece)
        return "".join(pieces)

    return render


class _Generation(Extension):
    """The tag around an assistant's text, for training. Here it has no effect."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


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
    """Renders small conversations, and looks for their words, such as Q1, in the result."""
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
        after_answer=probe.render([user, answer], prompt=False).partition("A1")[2],
    )
    return ChatFormat(template, syntax, syntax.adjust(style))


def _said(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def _in_order(text: str, *words: str) -> bool:
    return re.search(".*".join(words), text, re.DOTALL) is not None


class _Probe:
    def __init__(self, template: Template) -> None:
        self._template = template
        self.named_ids = "<|tool_call_argument_begin|>" in template.source

    def render(self, messages: list[Json], tools: bool = False, prompt: bool = True, **arguments: Any) -> str:
        return self._template.try_render(messages, PROBE_TOOLS if tools else [], arguments, prompt)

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
