"""The file that the key `chat_template` names: Jinja, or a JSON file of a model that holds it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lungfish.errors import StartupError
from lungfish.models.config import FILE_NAME, decode_text

SIZE_LIMIT = 4 * 2**20  # A tokenizer_config.json may list thousands of tokens.

_GO_FIELD = re.compile(r"\{\{-?\s*(?:(?:if|range)\s+)?\.[A-Z]")


def read_template_file(file: Path) -> str:
    try:
        return _source(file)
    except (OSError, ValueError) as error:
        cause = f"{error.strerror}. Check chat_template in {FILE_NAME}." if isinstance(error, OSError) else error
        raise StartupError(f"Cannot use the chat template {file}: {cause}") from None


def template_in(config: Mapping[str, Any]) -> str | None:
    """Raises KeyError or TypeError for a list of templates that has no default."""
    source = config.get("chat_template")
    if isinstance(source, list) and source:
        source = {named["name"]: named["template"] for named in source}["default"]
    return source if isinstance(source, str) else None


def _source(file: Path) -> str:
    if file.stat().st_size > SIZE_LIMIT or not file.is_file():
        raise ValueError("It is not a file of at most 4 MiB. Name a .jinja file.")
    source = decode_text(file.read_bytes())
    with suppress(ValueError, RecursionError, KeyError, TypeError):
        if isinstance(config := json.loads(source), dict):
            source = template_in(config) or ""
    if _GO_FIELD.search(source):
        raise ValueError("It is a Go template, as Ollama uses. Name a Jinja one, such as a chat_template.jinja.")
    if re.match(r"\s*(<!doctype html|```)", source, re.IGNORECASE):
        raise ValueError("It is a web page or Markdown. Save only the template's own text.")
    if "messages" not in source or "{%" not in source:
        raise ValueError("It has no Jinja that reads `messages`. Name a file such as a model's chat_template.jinja.")
    return source
