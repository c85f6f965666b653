"""A run's results as JSON, a Markdown table and a plot."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ops.benchmark.scenarios import Metric

VERSION = 1


@dataclass
class Report:
    setup: dict[str, Any]
    samples: dict[Metric, dict[str, list[float]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    failed: bool = False

    def add(self, contender: str, metric: Metric, *values: float) -> None:
        self.samples.setdefault(metric, {}).setdefault(contender, []).extend(values)

    def fail(self, what: str, error: Exception) -> None:
        self.failed = True
        self.notes.append(f"{what} failed: {error}")

    @property
    def contenders(self) -> list[str]:
        names = dict.fromkeys(name for row in self.samples.values() for name in row)
        return sorted(names, key=lambda name: not name.startswith("Lungfish"))

    def table(self) -> str:
        rows = [["", *self.contenders], ["---", *["---:"] * len(self.contenders)]]
        for metric, row in self.samples.items():
            rows.append([f"{metric.label} ({metric.unit})", *(_cell(row.get(name)) for name in self.contenders)])
        lines = [f"| {' | '.join(cells)} |" for cells in rows]
        setup = "; ".join(f"{key}: {value}" for key, value in self.setup.items())
        legend = "Each cell is a median, with the range and the number of attempts if there were several."
        return "\n".join([*lines, "", f"{legend} {setup}.", "", *(f"- {note}" for note in self.notes)]) + "\n"

    def save(self, folder: Path) -> None:
        metrics = [
            asdict(metric) | {"results": {name: _summary(values) for name, values in row.items()}}
            for metric, row in self.samples.items()
        ]
        content = {"version": VERSION, "setup": self.setup, "metrics": metrics, "notes": self.notes}
        (folder / "results.json").write_text(json.dumps(content, indent=2))
        (folder / "results.md").write_text(self.table())

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        compared = {metric: row for metric, row in self.samples.items() if len(row) > 1 and metric.unit != "%"}
        compared = compared or self.samples
        rows = -(-len(compared) // 2)
        figure = Figure(figsize=(13, 0.5 + 1.7 * rows), layout="constrained")
        for number, (metric, row) in enumerate(compared.items(), 1):
            axes = figure.add_subplot(rows, 2, number)
            names = [name for name in reversed(self.contenders) if name in row]
            middles = [statistics.median(row[name]) for name in names]
            spread = [(m - min(row[name]), max(row[name]) - m) for name, m in zip(names, middles, strict=True)]
            colours = ["#1f7a6d" if name.startswith("Lungfish") else "#a6adb4" for name in names]
            bars = axes.barh(names, middles, xerr=list(zip(*spread, strict=True)), color=colours)
            axes.bar_label(bars, map(_figure, middles), padding=4)
            better = "more" if metric.more_is_better else "less"
            axes.set_title(f"{metric.label} ({metric.unit}, {better} is better)", loc="left", fontsize=9)
            axes.margins(x=0.15)
            axes.set_xticks([])
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(path, dpi=110)


def _summary(values: list[float]) -> dict[str, Any]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values), "samples": values}


def _cell(values: list[float] | None) -> str:
    if not values:
        return ""
    spread = f" ({_figure(min(values))} to {_figure(max(values))}, n={len(values)})" if len(values) > 1 else ""
    return _figure(statistics.median(values)) + spread


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"
