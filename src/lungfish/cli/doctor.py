"""`lungfish doctor`."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import typer

from lungfish.cli import running
from lungfish.cli.flags import DEFAULT_HOME, Flags, Home, flag, parse_port
from lungfish.cli.table import table
from lungfish.cluster.secret import secret_for
from lungfish.device import device_kind
from lungfish.errors import StartupError
from lungfish.models.catalogue import ModelEntry
from lungfish.models.draft_choice import DraftChoice
from lungfish.models.drafts import check_draft
from lungfish.models.servable import config_problem
from lungfish.models.weights import Folder, Repo, Weights, check_adapter, folder_problem, read_metadata
from lungfish.settings import ModelSpec
from lungfish.sizes import format_size
from lungfish.supervision.listener import is_loopback, listen

_PROBE = "import mlx.core as mx; print(mx.__version__, mx.default_device().type.name)"
_LEAST_MEMORY = 2**30  # About what the smallest built-in model takes on CPU.


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "problem"]
    subject: str
    text: str  # Unless all is well, it ends with the fix.


def doctor(
    port: Annotated[int | None, flag("--port", "N", "The port to check. Default: serve's.", parse_port)] = None,
    home: Home = DEFAULT_HOME,
) -> None:
    """Check this machine and the settings, and give each fix.

    It looks at the back end, the fast path, models.toml, the models' chat templates, memory, the home folder and the
    port. Exits 1 if something would stop the server.

    Example: lungfish doctor --port 9000
    """
    findings = list(_installation())
    flags = Flags(home=home).updated(port=port)
    try:
        flags = Flags.of_home(home, port=port)
        findings += _settings(flags)
    except typer.TyperException as error:
        findings.append(Finding("problem", "settings", error.format_message()))
    except StartupError as error:
        findings.append(Finding("problem", "settings", str(error)))
    findings += [_memory(flags), _home(flags), _port(flags)]
    print(table([(finding.level, finding.subject, finding.text) for finding in findings]))
    raise typer.Exit(int(any(finding.level == "problem" for finding in findings)))


def _installation() -> Iterator[Finding]:
    from lungfish.engine.backends import fast_path_shortfall

    kind, shortfall = device_kind(), fast_path_shortfall()
    # In a process of its own, since a broken build of MLX may abort.
    probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, check=False)
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"
        yield Finding("problem", "back end", f"MLX does not load ({cause}). Install Lungfish in a fresh environment.")
        return
    version, device = probe.stdout.split()[-2:]
    if kind != "cpu" and device == "cpu":
        yield Finding("problem", "back end", f"MLX {version} finds no GPU. Check the driver, then install MLX again.")
    elif kind == "cpu" and shutil.which("nvidia-smi"):
        fix = "To use the NVIDIA GPU, install MLX's CUDA build, as the README shows."
        yield Finding("warning", "back end", f"MLX {version} on the CPU. {fix}")
    else:
        yield Finding("ok", "back end", f"MLX {version} on {kind}")
    yield Finding("warning" if shortfall else "ok", "fast path", shortfall or "installed")


def _settings(flags: Flags) -> list[Finding]:
    flags.check_access()
    secret_for(flags.workers, flags.secret_file, flags.home)
    resolver = flags.resolver()
    own = {model.name: model for model in resolver.catalogue.models if not model.built_in}
    findings = [Finding("ok", "settings", f"models in models.toml: {len(own)}")]
    if flags.model:
        default = resolver.find(flags.model).override(flags.model_overrides)
        own.pop(default.name, None)
        findings += _model(default, resolver.drafters, needed=True)
    return findings + [finding for model in own.values() for finding in _model(model, resolver.drafters, needed=False)]


def _model(model: ModelEntry, drafters: DraftChoice, needed: bool) -> list[Finding]:
    """`needed`: the server does not start without it."""
    home = drafters.home
    faults = [
        fault for weights in model.weights if isinstance(weights, Folder) and (fault := folder_problem(weights.path))
    ]
    usable = len(faults) < len(model.weights)
    try:
        if adapter := model.adapter(home):
            check_adapter(adapter)
    except StartupError as error:
        faults, usable = [*faults, str(error)], False
    if folder := next(filter(None, (weights.local() for weights in model.weights)), None):
        try:
            spec = drafters.attach(model, model.spec(model.name, folder, home))
            faults += _file_faults(spec)
            faults += filter(None, [drafters.unused(model)])
            # A start downloads the default model's drafter, and no other's.
            if (named := drafters.named(model)) and not (needed and _to_download(named.weights)):
                check_draft(spec, home)
        except StartupError as error:
            faults, usable = [*faults, str(error)], False
    stops = needed and not usable
    return [Finding("problem" if stops else "warning", "model", f"{model.name}: {fault}") for fault in faults]


def _to_download(weights: Weights) -> bool:
    return isinstance(weights, Repo) and not weights.local()


def _file_faults(spec: ModelSpec) -> list[str]:
    """Raises `StartupError` for one that keeps it from being served."""
    from lungfish.chat.probing import discover, unreadable
    from lungfish.chat.template import load_template
    from lungfish.pooling.admitter import TextAdmitter

    if problem := config_problem(read_metadata(spec.path).config, spec.path, spec.task):
        raise StartupError(problem)
    if spec.task != "chat":
        TextAdmitter(spec)
        return []
    template = load_template(spec.path, spec.chat_template)
    return [advice] if template and (advice := unreadable(discover(template, ()))) else []


def _memory(flags: Flags) -> Finding:
    ceiling = flags.machine().ceiling
    text = ceiling.summary()
    if ceiling.limit < _LEAST_MEMORY:
        return Finding("warning", "memory", f"{text}. That holds only the very smallest models: raise it.")
    if ceiling.now() < max(_LEAST_MEMORY, ceiling.limit // 4) and not running.published(flags.home):
        return Finding("warning", "memory", f"{text}. Close other programs before you serve.")
    return Finding("ok", "memory", text)


def _home(flags: Flags) -> Finding:
    home = flags.home
    nearest = next(folder for folder in (home, *home.parents) if os.path.lexists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Finding("problem", "home", f"Cannot write to {home}. Point LUNGFISH_HOME at a folder of yours.")
    free = shutil.disk_usage(nearest).free
    text = f"{home} has {format_size(free)} free"
    if nearest == home and home.stat().st_mode & 0o077:
        return Finding("warning", "home", f"{text}, but other users can look into it. Run chmod 700 on it.")
    if free < flags.disk_cache:
        text += f", and the disk cache may reach {format_size(flags.disk_cache)}"
        return Finding("warning", "home", f"{text}. Make room, or lower --disk-cache.")
    return Finding("ok", "home", text)


def _port(flags: Flags) -> Finding:
    if (url := running.published(flags.home).get("url", "")).endswith(f":{flags.port}"):
        return Finding("ok", "port", f"Lungfish is running at {url}")
    try:
        with listen(flags.host, flags.port) as listener:
            private = is_loopback(listener)
    except StartupError as error:
        return Finding("problem", "port", str(error))
    if not (private or flags.api_key or flags.api_key_file):
        return Finding("warning", "port", f"Anyone who can reach {flags.host} could use the model. Set --api-key-file.")
    return Finding("ok", "port", f"{flags.port} is free on {flags.host}")
