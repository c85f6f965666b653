"""A model's chat template, rendered as transformers renders it."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lungfish.chat.cancellation import check_cancelled
from lungfish.chat.files import damaged, read_object, special_tokens
from lungfish.chat.mlx_lm_modules import mlx_lm_module
from lungfish.errors import StartupError
from lungfish.message import Json
from lungfish.models.template_file import read_template_file, template_in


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
            messages = [it | {"content": _as_parts(it["content"])} for it in messages]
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


def _as_parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def load_template(folder: Path, replacement: Path | None = None) -> Template | None:
    if replacement:
        return _users_template(replacement, special_tokens(folder))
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


def _users_template(file: Path, tokens: dict[str, str]) -> Template:
    source = read_template_file(file)
    try:
        return Template(source, _compile(source), tokens)
    except (TemplateSyntaxError, RecursionError, SyntaxError) as error:
        where = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        cause = str(error).splitlines()[0].rstrip(".")
        raise StartupError(f"The chat template {file} is not valid Jinja{where}: {cause}. Correct it.") from None


def _python_template(apply: Callable[..., str]) -> Callable[..., str]:
    """It refuses variables that it does not know, wants arguments as JSON, and shows tools only in a system turn."""

    def as_text(call: Json) -> Json:
        return call | {"function": call["function"] | {"arguments": _to_json(call["function"]["arguments"])}}

    def render(messages: list[Json], **variables: Any) -> str:
        known = {
            key: variables[key] for key in ("tools", "add_generation_prompt", "enable_thinking") if key in variables
        }
        system = [{"role": "system", "content": ""}] if known["tools"] and messages[0]["role"] != "system" else []
        turns = [
            it | {"tool_calls": list(map(as_text, it["tool_calls"]))} if "tool_calls" in it else it for it in messages
        ]
        return apply(system + turns, **known)

    return render


def _source(folder: Path, config: Json) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    return template_in(config) or template_in(read_object(folder / "chat_template.json"))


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
