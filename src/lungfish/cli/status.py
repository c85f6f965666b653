"""`lungfish status`."""

import json
from collections.abc import Iterator
from typing import Annotated

import typer

from lungfish.cli.flags import DEFAULT_HOME, ApiKey, Home
from lungfish.cli.running import ServerClient, Url
from lungfish.cli.table import table
from lungfish.errors import StartupError
from lungfish.message import Json
from lungfish.sizes import format_size


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print /status as it comes.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
    home: Home = DEFAULT_HOME,
) -> None:
    """Show what the running server is doing.

    Example: lungfish status --url http://127.0.0.1:9000
    """
    server = ServerClient.find(home, url, api_key)
    report = server.get("/status")
    if not isinstance(report, dict) or "actors" not in report:
        raise StartupError(f"The server at {server.url} is not Lungfish. Check --url.")
    print(json.dumps(report, indent=2) if as_json else "\n\n".join(_sections(server.url, report)))


def _sections(url: str, report: Json) -> Iterator[str]:
    yield f"Lungfish at {url} is {'serving' if report.get('serving') else 'not serving just now'}."
    yield from {each["failure"] for each in (*report.get("models", ()), *report["actors"]) if each.get("failure")}
    if "models" in report:  # The scheduler's part is missing while it restarts.
        yield _listed(report["models"], "name", "state", "context", "device", "steps", "compute_path", first="MODEL")
        yield table(list(_figures(report)))
    where = ["worker"] if any(actor.get("worker") for actor in report["actors"]) else []
    yield _listed(report["actors"], "role", "pid", "ready", "restarts", "model", *where, first="ACTOR")
    if report.get("requests"):
        fields = ("id", "model", "state", "prompt_tokens", "cached_tokens", "computed_tokens", "reply_tokens")
        yield _listed(report["requests"], *fields, first="REQUEST")


def _listed(items: list[Json], *fields: str, first: str) -> str:
    heading = [first, *(field.removesuffix("_tokens").replace("_", " ").upper() for field in fields[1:])]
    return table([heading, *([_cell(item.get(field)) for field in fields] for item in items)])


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else value


def _drafts(model: Json) -> str:
    share = "" if model["acceptance"] is None else f" ({model['acceptance']:.0%})"
    counts = f"{model['accepted_tokens']:,} of {model['drafted_tokens']:,} tokens accepted{share}"
    sources = " and ".join(filter(None, [model["drafter"], "prompt lookup"]))
    return f"{model['name']} by {sources}: {counts}"


def _figures(report: Json) -> Iterator[tuple[str, str]]:
    counters, memory = report["counters"], report["memory"]
    refusals = ", ".join(f"{count:,} {reason}" for reason, count in report["refusals"].items())
    yield "Requests", f"{report['running']} running, {report['queued']} queued; refused: {refusals or 'none'}"
    for name, times in report["latency"].items():
        known = times["p50"] is not None
        words = f"{times['p50'] * 1000:,.0f} ms median, {times['p95'] * 1000:,.0f} ms at 95%" if known else "-"
        yield name.replace("_", " ").capitalize(), words
    yield "Throughput", f"{report['tokens_per_second']:,.1f} tokens/s"
    yield "Tokens", f"{counters['prefill_tokens']:,} prefilled, {counters['generated_tokens']:,} generated"
    yield from (("Drafts", _drafts(it)) for it in report["models"] if it.get("drafter") or it.get("drafted_tokens"))
    recovery = ("resumed_streams", "preemptions", "recomputed_tokens")
    yield "Recovery", ", ".join(f"{name.replace('_', ' ')} {counters[name]:,}" for name in recovery)
    uses = ", ".join(f"{use} {format_size(size)}" for use, size in memory.items() if use != "ceiling")
    yield "Memory", f"{format_size(memory['ceiling'])}: {uses}"
    for name, tier in (("RAM cache", report["cache"]["ram"]), ("Disk cache", report["cache"]["disk"])):
        hits = f"gave {tier['hit_tokens']:,} tokens ({tier['hit_rate']:.0%})"
        held = f"{format_size(tier['bytes'])} in {tier['entries']:,} entries"
        yield name, "off" if tier["limit"] == 0 else f"{held}, {hits}"
