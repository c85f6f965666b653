"""`models.toml`. Files that people have written must keep opening, so keys are only ever added."""

import codecs
import difflib
import json
import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, Strict, ValidationError
from pydantic_core import ErrorDetails

from lungfish.errors import StartupError, unreadable
from lungfish.settings import Effort, Penalty, Share, Task
from lungfish.sizes import expand_tokens

FILE_NAME = "models.toml"
VERSION = 1
SIZE_LIMIT = 2**20

Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00-\x1f]*$")]
Texts = Annotated[list[Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Tokens = Annotated[int, BeforeValidator(lambda value: (isinstance(value, str) and expand_tokens(value)) or value)]
# `thinking = false` is short for `thinking.enabled = false`.
_Switch = BeforeValidator(lambda value: {"enabled": value} if isinstance(value, bool) else value)


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


class SamplingTable(Table):
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[Annotated[int, Strict(False), Field(ge=0)], float] | None = None


class ThinkingTable(Table):
    enabled: bool | None = None
    budgets: dict[Effort, Annotated[Tokens, Field(ge=0)]] | None = None
    follow_up_share: Share | None = None
    template_arguments: dict[str, JsonValue] | None = None
    effort_variable: Text | None = None
    effort_values: dict[Effort, Text] | None = None


class ModelTable(Table):
    path: Text | None = None
    weights: Annotated[Texts, Field(min_length=1)] | None = None
    task: Task | None = None  # None: what its files say.
    min_context: Annotated[Tokens, Field(ge=1)] = 65536
    context: Annotated[Tokens, Field(ge=2)] | None = None
    adapter: Text | None = None
    chat_template: Text | None = None
    draft: Text | None = None
    kv_bits: Literal[4, 8, 16] = 16
    aliases: Texts = []
    trust_remote_code: bool = False
    sampling: SamplingTable = Field(default_factory=SamplingTable)
    thinking: Annotated[ThinkingTable, _Switch] = Field(default_factory=ThinkingTable)


class Config(Table):
    version: Literal[1] = 1
    serve: dict[str, Any] = {}  # The command line knows these keys, and checks them.
    models: dict[Text, ModelTable] = {}


def read_config(home: Path) -> Config:
    path = home / FILE_NAME
    try:
        with path.open("rb") as file:
            content = file.read(SIZE_LIMIT + 1)
    except (FileNotFoundError, NotADirectoryError):
        return Config()
    except OSError as error:
        raise unreadable(path, error) from None
    try:
        return parse_config(content)
    except ValueError as error:
        raise StartupError(f"{path}: {error}") from None


def parse_config(content: bytes) -> Config:
    """Raises ValueError with one line that names the mistake."""
    if len(content) > SIZE_LIMIT:
        raise ValueError("It is over 1 MiB, far more than a list of models takes. Is it the right file?")
    document = _parse_toml(decode_text(content))
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise ValueError(f"version is {version}, and this Lungfish reads up to {VERSION}. Upgrade Lungfish.")
    try:
        return Config.model_validate(document)
    except ValidationError as error:
        raise ValueError(_explain(error.errors()[0])) from None


def decode_text(content: bytes) -> str:
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return re.sub(r"\r+\n|\r", "\n", content.decode(encoding))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"Line {line} is not UTF-8. Save the file as UTF-8.") from None


def _parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("It is nested too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1] if at else text.rstrip().rpartition("\n")[2]
        raise ValueError(f"{error}: `{line.strip()[:120]}`. {_syntax_advice(line, str(error))}") from None


def _syntax_advice(line: str, error: str) -> str:
    if "twice" in error or "overwrite" in error:
        return "It is set twice: keep one."
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "Use straight quotes, not curly ones."
    if re.search("[\u00a0\u200b\u202f\ufeff]", line):
        return "The line holds an invisible character: type it again."
    if line.startswith("```"):
        return "Delete the lines of backticks that were copied with the example."
    if "\\" in line:
        return "Spaces need no backslash; write a path that has one in 'single quotes'."
    if size := re.search(r"=\s*([0-9.]+[km])\b", line, re.IGNORECASE):
        return f'Put it in quotes: "{size[1]}".'
    if line.lstrip().startswith("["):
        return 'Write a model\'s heading like [models."my model"].'
    return 'Write key = "text" in quotes, key = 4096, key = true or key = ["one", "two"].'


def suggestion(word: str, known: Iterable[str]) -> str:
    by_folded = {name.casefold(): name for name in known}
    if close := difflib.get_close_matches(word.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[close[0]]}?"
    return f"Choose from {', '.join(by_folded.values())}."


def dotted(keys: Sequence[str | int]) -> str:
    """A key's place, as TOML writes it."""
    names = [key for key in keys if isinstance(key, str) and key != "[key]"]
    return ".".join(name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _quoted(name) for name in names)


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _explain(error: ErrorDetails) -> str:
    place = error["loc"]
    match error["type"]:
        case "extra_forbidden":
            return f"{dotted(place)} is not a key. {_where_it_belongs(place, error['input'])}"
        case "literal_error" if place[-1] == "[key]":
            return f"{dotted(place)} is not an effort. {suggestion(str(place[-2]), get_args(Effort))}"
        case "model_type" if len(place) == 2:
            return f'{dotted(place)} must be a table. Write [{dotted(place)}] and under it weights = "org/name".'
        case "model_type" if place[-1] == "thinking":
            return f"{dotted(place)} is {_quoted(error['input'])[:80]}. Write true or false without quotes, or a table."
        case "model_type" | "dict_type":
            heading = "models.NAME" if place == ("models",) else dotted(place)
            return f"{dotted(place)} must be a table, under a heading like [{heading}]."
        case "string_too_short":
            return f"{dotted(place)} is empty. Give it a value, or delete it."
        case "string_pattern_mismatch" if place[-1] == "chat_template" and "{" in error["input"]:
            return f"{dotted(place)} holds a template. Save that in a file, and give the file's path."
        case "string_pattern_mismatch":
            return f"{dotted(place)} holds a control character. Write text with backslashes in 'single quotes'."
    value = _quoted(error["input"])[:80]
    unquote = " Leave the quotes out." if re.fullmatch(r'"([0-9.]+|true|false)"', value) else ""
    if not unquote and error["type"] == "int_type" and place[-1] in ("context", "min_context"):
        return f'{dotted(place)} is {value}. Write a number of tokens, like 32768 or "32k".'
    rule = error["msg"].replace("Input", "It").replace(" after validation", "")
    return f"{dotted(place)} is {value}. {rule}.{unquote}"


def _where_it_belongs(place: Sequence[str | int], value: object) -> str:
    *parents, key = map(str, place)
    model = parents[:2] or ["models", "NAME"]
    tables: dict[tuple[str, ...], type[Table]] = {
        (): Config,
        tuple(model): ModelTable,
        (*model, "sampling"): SamplingTable,
        (*model, "thinking"): ThinkingTable,
    }
    for heading, table in tables.items():
        if key in table.model_fields:
            return f"It belongs under [{dotted(heading)}]." if heading else "It belongs at the top of the file."
    advice = suggestion(key, tables[tuple(parents)].model_fields)
    if isinstance(value, dict) and not advice.startswith("Did"):
        if not parents:
            return f"Write a model's heading as [{dotted(['models', key])}]."
        if len(parents) == 2:
            return f"A name with a dot needs quotes: [{dotted(['models', f'{parents[1]}.{key}'])}]."
    return advice
