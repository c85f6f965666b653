"""Servers that are alive together take turns at each attempt, so that a host whose speed drifts treats them alike."""

import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace

from ops.benchmark.client import FEWEST_TOKENS, EndedEarly, Failed
from ops.benchmark.report import Report
from ops.benchmark.runs import SPARE_ATTEMPTS, Effort
from ops.benchmark.scenarios import Attempt, Metric, Sizes, Values
from ops.benchmark.servers import Server
from ops.benchmark.speculation.scenarios import SCENARIOS
from ops.benchmark.texts import Texts

SHORTEST_REPLY = 2 * FEWEST_TOKENS
WARM_UP_SHARE = 4  # A warm-up's replies are this many times shorter.


@dataclass(frozen=True)
class Entrant:
    server: Server
    scenarios: list[str]
    counts_drafts: bool = False  # In Lungfish's /status.
    optional: bool = False  # A peer may refuse to speculate on this model, which is no failure of the run.


def measure_in_turns(entrants: list[Entrant], effort: Effort, report: Report) -> None:
    """Speed-ups are over the first entrant, whose scenarios are all of them."""
    with ExitStack() as stack:
        running = []
        for entrant in entrants:
            try:
                entrant.server.start()
            except Failed as error:
                if entrant.optional:
                    report.notes.append(f"{entrant.server.name} is left out: {error}")
                    continue
                report.fail(entrant.server.name, error)
                return
            stack.callback(entrant.server.stop)
            running.append(entrant)
        for name in entrants[0].scenarios:
            try:
                _repeat(name, [entrant for entrant in running if name in entrant.scenarios], effort, report)
            except Failed as error:
                report.fail(name, error)


def _repeat(name: str, entrants: list[Entrant], effort: Effort, report: Report) -> None:
    """The first round compiles kernels and lets Lungfish learn what drafts are worth, and is not counted."""
    brief = replace(effort.sizes, reply=max(effort.sizes.reply // WARM_UP_SHARE, SHORTEST_REPLY))
    counted, spent = 0, 0.0
    for number in range(1 + effort.repeats + SPARE_ATTEMPTS):
        began = time.perf_counter()
        order = entrants[::-1] if number % 2 else entrants  # So that a steady drift favours none.
        try:
            results = {it.server.name: _turn(name, it, effort.sizes if number else brief, number) for it in order}
        except EndedEarly:
            continue
        if not number:
            continue
        _record({it.server.name: results[it.server.name] for it in entrants}, report)
        counted, spent = counted + 1, spent + time.perf_counter() - began
        if effort.is_spent(counted, spent):
            return
    if not counted:
        raise Failed("every reply ended early")


def _turn(name: str, entrant: Entrant, sizes: Sizes, number: int) -> Values:
    server = entrant.server
    attempt = Attempt(server, Texts(server.bench.model, f"{name} {number}"), sizes, number)
    server.settle()
    before = _drafts(entrant)
    try:
        values = SCENARIOS[name].attempt(attempt)
    except Failed as error:
        raise type(error)(f"{server.name}: {error}") from error
    drafted, accepted = (now - then for now, then in zip(_drafts(entrant), before, strict=True))
    label = next(iter(values)).label
    if entrant.counts_drafts:
        values[Metric(f"{label}: drafted", "tokens")] = drafted
    if drafted:
        values[Metric(f"{label}: accepted", "%")] = 100 * accepted / drafted
    return values


def _drafts(entrant: Entrant) -> tuple[int, int]:
    if not entrant.counts_drafts:
        return 0, 0
    counters = entrant.server.status()["counters"]
    return counters["drafted_tokens"], counters["accepted_tokens"]


def _record(results: dict[str, Values], report: Report) -> None:
    (first, baseline), *others = results.items()
    rate = next(iter(baseline))
    report.add(first, rate, baseline[rate])
    for name, values in others:
        report.add(name, rate, values[rate])
        report.add(name, Metric(f"{rate.label}: speed-up", "times"), values[rate] / baseline[rate])
    for name, values in results.items():
        print(f"{name}: {rate.label}: {values[rate]:,.1f} {rate.unit}", file=sys.stderr)
        for metric in values:
            if metric != rate:
                report.add(name, metric, values[metric])
