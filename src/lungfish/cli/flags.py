"""The flags of `lungfish serve`. A field here is a flag, a LUNGFISH_* variable and a key of `[serve]` at once."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer
import typer.main

from lungfish.errors import StartupError, unreadable
from lungfish.models.config import FILE_NAME, read_config, suggestion
from lungfish.models.machine import Machine
from lungfish.models.resolve import Resolver
from lungfish.models.weights import expand
from lungfish.origins import admits_strangers, parse_host, parse_origin
from lungfish.settings import ModelSpec, Settings
from lungfish.sizes import expand_tokens, parse_size

# These belong to one model, or say where the file is, or are secret.
_NOT_IN_FILE = {"adapter", "context", "draft", "kv_bits", "trust_remote_code", "home", "api_key"}
_REPEATABLE = {"allow_origin", "allow_host"}
_LISTS = {"workers", "rdma", *_REPEATABLE}


def _size(value: str | int) -> int:
    try:
        return parse_size(str(value))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _budget(value: str) -> int:
    if not (size := _size(value)):
        raise typer.BadParameter("No model fits in 0 bytes. Write a size like 600MiB, 20GB or 1.5GiB.")
    return size


def _int(least: int, most: int = 2**31 - 1) -> Callable[[str | int], int]:
    def parse(value: str | int) -> int:
        if not re.fullmatch(r"[+-]?[0-9]{1,18}", str(value).strip()):
            raise typer.BadParameter(f"{value!r} is not a whole number.")
        if not least <= int(value) <= most:
            bound = f"least {least}" if int(value) < least else f"most {most}"
            raise typer.BadParameter(f"It must be at {bound}.")
        return int(value)

    return parse


parse_port = _int(0, 65535)


def _context(value: str | int) -> int:
    return _int(2)(expand_tokens(str(value)) or value)


def _seconds(least: float) -> Callable[[str | float], float]:
    def parse(value: str | float) -> float:
        match = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*([smh]?)", str(value).strip())
        seconds = float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1) if match else math.inf
        if not least <= seconds < 10**9:
            raise typer.BadParameter(f"{value!r} is not a time of at least {least} s. Write it like 30, 0.5s or 15m.")
        return seconds

    return parse


def _kv_bits(value: str | int) -> int:
    if str(value).strip() not in ("4", "8", "16"):
        raise typer.BadParameter(f"{value!r} is not 4, 8 or 16.")
    return int(value)


def _path(value: str | Path) -> Path:
    if not str(value):
        raise typer.BadParameter("The path is empty.")
    return Path(os.path.expanduser(value)).absolute()  # noqa: PTH111  (pathlib raises for an unknown ~user)


def _text(value: str) -> str:
    if not value.strip():
        raise typer.BadParameter("It is empty. Give a value, or leave it out.")
    return value.strip()


class Commas(tuple[str, ...]):
    """A list in one argument. typer would take a plain tuple as several."""


def _commas(value: str | Commas) -> Commas:
    return Commas(filter(None, map(str.strip, value.split(",")))) if isinstance(value, str) else value


def _each(parse: Callable[[str], str]) -> Callable[[list[str] | None], list[str] | None]:
    """For a flag that is repeated, or has commas, or both."""

    def parse_all(values: list[str] | None) -> list[str] | None:
        try:
            return [parse(item) for value in values or () for item in _commas(value)] or None
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return parse_all


def _defaults_from_file(context: typer.Context, home: Path) -> Path:
    """Makes the `[serve]` table the defaults, which flags and variables override."""
    known = {flag.name: flag for flag in context.command.params if flag.name and flag.name not in _NOT_IN_FILE}
    context.default_map = {}
    for key, value in read_config(home).serve.items():
        where = f"{home / FILE_NAME}: serve.{key}"
        if key in _NOT_IN_FILE:
            advice = {"api_key": "Use api_key_file.", "home": "Use LUNGFISH_HOME."}.get(key, "Put it in [models.NAME].")
            raise StartupError(f"{where} cannot be set here. {advice}")
        if key not in known:
            raise StartupError(f"{where} is not a key. {suggestion(key, known)}")
        text = ",".join(map(str, value)) if key in _LISTS and isinstance(value, list) else str(value)
        if key.endswith("_file"):
            text = str(expand(text, home))
        default = [text] if key in _REPEATABLE else text
        try:
            known[key].process_value(context, default)
        except typer.BadParameter as error:
            raise StartupError(f"{where}: {error.message}") from None
        context.default_map[key] = default
    return home


def flag(name: str, metavar: str | None, text: str, parser: Callable[[Any], object] | None = None, **more: Any) -> Any:
    more.setdefault("envvar", "LUNGFISH_" + name.split("/")[0].removeprefix("--").replace("-", "_").upper())
    return typer.Option(name, metavar=metavar, help=text, parser=parser, **more)


_list_flag = partial(flag, parser=_commas, show_default=False)
_DEFAULTS = Settings.model_construct()  # type: ignore[call-arg]
DEFAULT_HOME = Path("~/.lungfish")
_HOME = ("--home", "DIR", "The folder for models.toml, the prompt cache and logs.", _path)
Home = Annotated[Path, flag(*_HOME)]
Model = Annotated[
    str | None,
    flag("--model", "MODEL", "A configured name, a folder or a Hub id. Default: a built-in one that fits.", _text),
]
Draft = Annotated[
    str | None,
    flag(
        "--draft", "MODEL", "A smaller model or an MTP head to draft with, or none. Default: the model's head.", _text
    ),
]
ApiKey = Annotated[str | None, flag("--api-key", "KEY", "The key that requests must carry.", _text)]
MemoryBudget = Annotated[int | None, flag("--memory-budget", "SIZE", "Lowers the memory ceiling.", _budget)]
Workers = Annotated[Commas, _list_flag("--workers", "HOST:PORT,...", "Machines that run `lungfish worker`.")]
SecretFile = Annotated[
    Path | None,
    flag("--secret-file", "FILE", "The secret shared with workers. Default: cluster-secret in the home folder.", _path),
]
Rdma = Annotated[
    Commas, _list_flag("--rdma", "DEVICE,...", "This Mac's RDMA device towards each node, with - for itself.")
]
_KERNELS = ("--kernels/--no-kernels", None, "Use Lungfish's own kernels, or else only MLX's ops.")
Kernels = Annotated[bool | None, flag(*_KERNELS)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
NONE_LISTED = Commas()


@dataclass(frozen=True)
class Flags:
    model: Model = None
    host: Annotated[str, flag("--host", "HOST", "The address to listen on.", _text)] = _DEFAULTS.host
    port: Annotated[int, flag("--port", "N", "0 picks a free port.", parse_port)] = _DEFAULTS.port
    api_key: ApiKey = None
    api_key_file: Annotated[
        Path | None, flag("--api-key-file", "FILE", "Reads the key from a file, out of the process list.", _path)
    ] = None
    allow_origin: Annotated[
        list[str] | None,
        flag("--allow-origin", "ORIGIN", "A web page or app that may call. Repeatable.", callback=_each(parse_origin)),
    ] = None
    allow_host: Annotated[
        list[str] | None,
        flag("--allow-host", "HOST", "A name to answer to besides localhost. Repeatable.", callback=_each(parse_host)),
    ] = None
    max_running_requests: Annotated[
        int | None, flag("--max-running-requests", "N", "Sequences running at once, over all replicas.", _int(1))
    ] = None
    max_queued_requests: Annotated[
        int, flag("--max-queued-requests", "N", "Requests that may wait. More get a 503.", _int(0))
    ] = _DEFAULTS.max_queued_requests
    memory_budget: MemoryBudget = None
    reserve: Annotated[
        int, flag("--reserve", "SIZE", "Memory that the RAM prompt cache leaves to running requests.", _size)
    ] = _DEFAULTS.reserve
    wire: Annotated[
        bool | None,
        flag("--wire/--no-wire", None, "Wire Metal's memory. Default: only if iogpu.wired_limit_mb is raised."),
    ] = None
    context: Annotated[
        int | None,
        flag("--context", "N", "Prompt plus reply, such as 32k. Default: what the model and memory allow.", _context),
    ] = None
    prompt_cache: Annotated[
        int | None, flag("--prompt-cache", "SIZE", "The cache in RAM; 0 turns it off. Default: what is free.", _size)
    ] = None
    disk_cache: Annotated[
        int, flag("--disk-cache", "SIZE", "The cache on disk; 0 turns it off.", _size, show_default="20GB")
    ] = _DEFAULTS.disk_cache
    adapter: Annotated[Path | None, flag("--adapter", "DIR", "A LoRA adapter.", _path)] = None
    kv_bits: Annotated[int | None, flag("--kv-bits", "4|8|16", "The precision of KV. Default: 16.", _kv_bits)] = None
    replicas: Annotated[int, flag("--replicas", "N", "Copies of the model.", _int(1, 64))] = _DEFAULTS.replicas
    shards: Annotated[int, flag("--shards", "N", "Ranks that one copy is split over.", _int(1, 64))] = _DEFAULTS.shards
    split: Annotated[
        Literal["tensor", "pipeline"] | None,
        flag("--split", None, "How to split. Default: tensor, where the model allows."),
    ] = None
    workers: Workers = NONE_LISTED
    secret_file: SecretFile = None
    rdma: Rdma = NONE_LISTED
    speculation: Annotated[
        bool, flag("--speculation/--no-speculation", None, "Guess tokens ahead, and check them in one step.")
    ] = _DEFAULTS.speculation
    draft: Draft = None
    kernels: Annotated[bool, flag(*_KERNELS)] = _DEFAULTS.kernels
    trust_remote_code: Annotated[
        bool | None,
        flag("--trust-remote-code/--no-trust-remote-code", None, "Run Python code that comes with the model."),
    ] = None
    idle_timeout: Annotated[
        float | None, flag("--idle-timeout", "TIME", "Stop a model's runners when idle for this long.", _seconds(0.1))
    ] = None
    heartbeat: Annotated[
        float, flag("--heartbeat", "TIME", "An actor silent for three of these is restarted.", _seconds(0.05))
    ] = _DEFAULTS.heartbeat
    drain_timeout: Annotated[
        float, flag("--drain-timeout", "TIME", "How long a stop waits for running requests.", _seconds(0))
    ] = _DEFAULTS.drain_timeout
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        flag("--log-level", None, "The least that is logged.", case_sensitive=False),
    ] = _DEFAULTS.log_level
    log_format: Annotated[
        Literal["console", "json"], flag("--log-format", None, "For people or for programs.", case_sensitive=False)
    ] = _DEFAULTS.log_format
    log_file: Annotated[
        Path | None, flag("--log-file", "FILE", "Send all output to this file, and keep it small.", _path)
    ] = None
    home: Annotated[Path, flag(*_HOME, is_eager=True, callback=_defaults_from_file)] = DEFAULT_HOME

    @staticmethod
    def parse(arguments: Sequence[str]) -> "Flags":
        """What `lungfish serve ARGUMENTS` would run with."""
        app = typer.Typer(add_completion=False)
        app.command(add_help_option=False)(Flags)
        flags: Flags = typer.main.get_command(app).main(arguments, "lungfish serve", standalone_mode=False)
        return flags

    @staticmethod
    def of_home(home: Path, **given: Any) -> "Flags":
        """The variables and that home's `[serve]` table, overridden by the flags that another command was given."""
        return Flags.parse(["--home", str(home)]).updated(**given)

    def updated(self, **given: Any) -> "Flags":
        return replace(self, **{name: value for name, value in given.items() if value not in (None, NONE_LISTED)})

    def changed(self) -> dict[str, Any]:
        """The values that are not the defaults."""
        return {it.name: value for it in fields(self) if (value := getattr(self, it.name)) != it.default}

    def variables(self) -> dict[str, str]:
        """Those under which `lungfish serve` runs with these flags, in a home without a `[serve]` table."""
        names = {it.name: get_args(it.type)[1].envvar for it in fields(self)}
        return {names[name]: ",".join(it) if name in _LISTS else str(it) for name, it in self.changed().items()}

    @property
    def model_overrides(self) -> dict[str, Any]:
        """The flags that override the model's entry in `models.toml`."""
        names = ("adapter", "context", "draft", "kv_bits", "trust_remote_code")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def machine(self) -> Machine:
        return Machine(self.memory_budget, self.shards, len(self.workers), self.replicas, self.home, self.speculation)

    def resolver(self, warn: Callable[[str], object] = lambda _: None) -> Resolver:
        return Resolver(self.home, self.machine(), warn)

    def key(self) -> str | None:
        key, what = self.api_key, "The API key"
        if key is None and self.api_key_file:
            what += f" in {self.api_key_file}"
            try:
                key = self.api_key_file.read_text("utf-8-sig", errors="replace").strip()
            except OSError as error:
                raise unreadable(f"--api-key-file {self.api_key_file}", error) from None
        if key is not None and not (key and key.isascii() and key.isprintable()):
            raise StartupError(f"{what} must be one line of ASCII, to fit in a header. Try `openssl rand -hex 24`.")
        return key

    def check_access(self) -> None:
        """Raises unless the key can be read, and there is one wherever any web site would be let in."""
        if self.key():
            return
        for name, patterns in (("--allow-origin", self.allow_origin), ("--allow-host", self.allow_host)):
            if pattern := next(filter(admits_strangers, patterns or ()), None):
                raise StartupError(
                    f"{name} {pattern!r} would let other people's web pages use this server, so it needs a key. "
                    "Set --api-key, or name each one that you mean."
                )

    def settings(self, model: ModelSpec) -> Settings:
        values = {name: getattr(self, name) for name in Settings.model_fields}
        values |= {name: values[name] or () for name in _REPEATABLE}
        return Settings(**values | {"model": model, "api_key": self.key()})
