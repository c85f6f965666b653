"""Servers that are alive together take turns at each attempt, so that a host whose speed drifts treats them alike."""

import sys
import time
from contextlib import ExitStack, suppress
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
            _repeat(name, [entrant for entrant in running if name in entrant.scenarios], effort, report)


def _warm_up(name: str, entrants: list[Entrant], sizes: Sizes) -> None:
    """Compiles kernels, and lets Lungfish learn what drafts are worth."""
    brief = replace(sizes, reply=max(sizes.reply // WARM_UP_SHARE, SHORTEST_REPLY))
    for entrant in entrants:
        with suppress(Failed):  # Replies this short may give no rate. Any other fault comes again.
            _turn(name, entrant, brief, 0)


def _repeat(name: str, entrants: list[Entrant], effort: Effort, report: Report) -> None:
    _warm_up(name, entrants, effort.sizes)
    counted, spent = 0, 0.0
    for number in range(1, 1 + effort.repeats + SPARE_ATTEMPTS):
        began = time.perf_counter()
        try:
            results = _round(name, entrants, effort.sizes, number, report)
        except EndedEarly:
            continue
        if entrants[0].server.name not in results:
            return
        entrants = [entrant for entrant in entrants if entrant.server.name in results]
        _record({entrant.server.name: results[entrant.server.name] for entrant in entrants}, report)
        counted, spent = counted + 1, spent + time.perf_counter() - began
        if effort.is_spent(counted, spent):
            return
    if not counted:
        report.fail(name, Failed("every reply ended early"))


def _round(name: str, entrants: list[Entrant], sizes: Sizes, number: int, report: Report) -> dict[str, Values]:
    """The values of those that did not fail. The order alternates, so that a steady drift favours none."""
    results = {}
    for entrant in entrants[::-1] if number % 2 else entrants:
        try:
            results[entrant.server.name] = _turn(name, entrant, sizes, number)
        except EndedEarly:
            raise
        except Failed as error:
            report.fail(f"{name} on {entrant.server.name}", error)
    return results


def _turn(name: str, entrant: Entrant, sizes: Sizes, number: int) -> Values:
    server = entrant.server
    attempt = Attempt(server, Texts(server.bench.model, f"{name} {number}"), sizes, number)
    server.settle()
    before = _drafts(entrant)
    values = SCENARIOS[name].attempt(attempt)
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
