"""Puts one contender through its scenarios."""

import sys
import time
from dataclasses import dataclass

from ops.benchmark.client import EndedEarly, Failed
from ops.benchmark.contenders import Contender
from ops.benchmark.report import Report
from ops.benchmark.scenarios import (
    FIRST_START,
    MIB,
    SCENARIOS,
    SHORT_PROMPT,
    START,
    Attempt,
    Metric,
    Sizes,
    decode_metric,
)
from ops.benchmark.servers import BareLoop, Bench, Lungfish, Server
from ops.benchmark.texts import Texts

SPARE_ATTEMPTS = 5  # For prompts at which the model stops at once.


@dataclass(frozen=True)
class Effort:
    sizes: Sizes
    repeats: int
    allowance: float  # Seconds. A scenario is not repeated if that would take it past them.

    def is_spent(self, attempts: int, seconds: float) -> bool:
        return attempts == self.repeats or seconds + seconds / attempts > self.allowance


def measure(contender: Contender, effort: Effort, report: Report) -> None:
    server = contender.server
    try:
        with server:
            report.add(server.name, FIRST_START if server.new_home else START, server.start_seconds)
            if isinstance(server, Lungfish):
                report.setup[f"steps of {server.name}"] = server.status()["models"][0]["steps"]
            server.stream(Texts(server.bench.model, "warm-up").prose(SHORT_PROMPT), 8).finish()
            for name in contender.scenarios:
                try:
                    _repeat(name, server, effort, report)
                except Failed as error:
                    report.fail(f"{name} on {server.name}", error)
            report.add(server.name, Metric("peak memory, over its scenarios", "MiB"), server.memory.peak() / MIB)
    except Failed as error:
        report.fail(server.name, error)


def _repeat(name: str, server: Server, effort: Effort, report: Report) -> None:
    scenario = SCENARIOS[name]
    rehearsals = scenario.rehearsed and server.bench.backend != "cpu"
    counted, spent = 0, 0.0
    for number in range(rehearsals + effort.repeats + SPARE_ATTEMPTS):
        server.settle()
        began = time.perf_counter()
        try:
            values = scenario.attempt(
                Attempt(server, Texts(server.bench.model, f"{name} {number}"), effort.sizes, number)
            )
        except EndedEarly:
            continue
        if number < rehearsals:
            continue
        counted, spent = counted + 1, spent + time.perf_counter() - began
        for metric, value in values.items():
            report.add(server.name, metric, value)
            print(f"{server.name}: {metric.label}: {value:,.1f} {metric.unit}", file=sys.stderr)
        if effort.is_spent(counted, spent):
            return
    if not counted:
        raise Failed("every reply ended early")


def measure_bounds(bench: Bench, effort: Effort, report: Report) -> None:
    try:
        with BareLoop(bench, SHORT_PROMPT, effort.sizes.reply) as bare:
            for streams in (1, 8):
                bare.rate(streams)  # The first use of a shape is slow.
                report.add("bare loop", decode_metric(streams), *(bare.rate(streams) for _ in range(effort.repeats)))
            bounds = bare.bounds()
    except Failed as error:
        report.fail("bare", error)
        return
    report.setup["compute path"] = bounds["compute_path"]
    report.notes.append(
        f"Memory was read at {bounds['bandwidth'] / 1e9:,.0f} GB/s, which limits one stream to {bounds['limit']:,.0f} "
        "tok/s without speculation."
    )
