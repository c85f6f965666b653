"""`lungfish selftest`."""

import json
import os
import secrets
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import typer

from lungfish.cli import running
from lungfish.cli.flags import DEFAULT_HOME, AsJson, Draft, Flags, Home, Kernels, Model
from lungfish.cli.serve import make_home, not_downloaded
from lungfish.cli.table import table
from lungfish.errors import StartupError
from lungfish.models.config import FILE_NAME
from lungfish.models.draft_choice import NO_DRAFTER
from lungfish.models.weights import HubUnreachableError
from lungfish.settings import ModelSpec

# The trials need one private runner on this machine, with both caches. Every other setting is the user's.
_NOT_TAKEN = (
    *("model", "home", "host", "port", "api_key", "api_key_file", "log_level", "log_format", "log_file"),
    *("allow_origin", "allow_host", "replicas", "shards", "split", "workers", "secret_file", "rdma"),
    *("prompt_cache", "disk_cache", "max_queued_requests", "idle_timeout"),
)
_SHARED = "Another Lungfish server was running. If memory or speed fell short, stop it and try again."


def selftest(
    model: Model = None,
    draft: Draft = None,
    kernels: Kernels = None,
    as_json: AsJson = False,
    home: Home = DEFAULT_HOME,
) -> None:
    """Check a real server on this machine against mlx-lm, and print a report to paste into a bug report.

    It takes a few minutes, with a scratch home and a port of its own, and sends nothing anywhere. The model must be
    downloaded. The variables and models.toml apply as they do to serve. Exits 1 if a check fails.

    Example: lungfish selftest --model Qwen3.5-9B
    """
    from lungfish.selftest.report import anonymous, drafts, drafts_rows, facts  # Imported here to keep --help quick.
    from lungfish.selftest.run import Run
    from lungfish.selftest.scratch import scratch

    began, given = time.monotonic(), Flags.of_home(home, model=model, draft=draft, kernels=kernels)
    spec = _downloaded(given)
    if spec.task != "chat":
        raise StartupError(f"{spec.name} is for {spec.task}, and selftest judges replies. Give --model a chat model.")
    taken = replace(given, **{name: getattr(Flags(), name) for name in _NOT_TAKEN}).updated(
        adapter=spec.adapter,
        context=spec.context,
        kv_bits=spec.kv_bits if spec.kv_bits < 16 else None,
        trust_remote_code=spec.trust_remote_code or None,
    )
    about = facts(spec, given.machine().ceiling) | {"settings": _changes(taken)}
    notes = [_SHARED] if running.published(home) else []
    with scratch() as place:
        key = secrets.token_hex(16)
        flags = replace(taken, model=str(spec.path), home=place.home, port=0, api_key=key, log_format="json")
        flags = replace(flags, draft=_draft_flag(spec))
        private = {spec.name: "<model>", str(spec.path): "<model>", str(place.folder): "<scratch>", key: "<key>"}
        private |= {str(spec.adapter): "<adapter>"} if spec.adapter else {}
        if spec.chat_template:
            _configure_template(place.home, spec)
            private[str(spec.chat_template)] = "<template>"
        if spec.draft and spec.draft.path != spec.path:
            private |= dict.fromkeys((spec.draft.name, str(spec.draft.path)), "<drafter>")
        run = Run(place, flags.settings(spec), _show_progress, lambda text: anonymous(text, private))
        checks = run.check(flags.variables())

    notes += run.notes
    drafted = drafts(spec, run.served)
    passed, seconds = all(it.passed for it in checks.values()), round(time.monotonic() - began)
    if as_json:
        listed = [{"name": name, **asdict(it)} for name, it in checks.items()]
        report = {"passed": passed, "seconds": seconds, **about, **drafted, "checks": listed, "notes": notes}
        print(json.dumps(report, indent=2))
    else:
        print(f"lungfish selftest {'passed' if passed else 'FAILED'} in {seconds} s")
        print(table([*about.items(), *drafts_rows(drafted)]))
        rows = [("ok" if it.passed else "FAILED", name, it.detail) for name, it in checks.items()]
        print(f"\n{table([*rows, *(('note', '', note) for note in notes)])}")
    raise typer.Exit(int(not passed))


def _show_progress(doing: str) -> None:
    print(f"{doing}...", file=sys.stderr, flush=True)


def _downloaded(flags: Flags) -> ModelSpec:
    os.environ["HF_HUB_OFFLINE"] = "1"
    try:
        return flags.resolver().resolve(flags.model, flags.model_overrides, lambda *_: None)
    except HubUnreachableError as error:
        raise not_downloaded(flags, error, "selftest") from None


def _configure_template(home: Path, spec: ModelSpec) -> None:
    """No flag names a template, and the model's own may keep the server from starting."""
    path, template = (json.dumps(str(it), ensure_ascii=False) for it in (spec.path, spec.chat_template))
    make_home(home)
    (home / FILE_NAME).write_text(f"[models.{path}]\npath = {path}\nchat_template = {template}\n", "utf-8")


def _draft_flag(spec: ModelSpec) -> str | None:
    """For a server without the user's models.toml. It finds an optional head by itself, and may then do without it."""
    if not spec.draft:
        return NO_DRAFTER
    return str(spec.draft.path) if spec.draft.required else None


def _changes(flags: Flags) -> str:
    """The settings that are not the defaults. Text may be a path or a name, so it is left out."""
    listed = (name if isinstance(it, str | Path | tuple) else f"{name}={it}" for name, it in flags.changed().items())
    return ", ".join(listed) or "the defaults"
