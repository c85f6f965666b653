"""Chooses between a tensor and a pipeline split, among those that mlx-lm's model code allows."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import trio
from pydantic import TypeAdapter

from lungfish.errors import StartupError
from lungfish.messages.shard import Split, Unworkable, Verdict, Workable


async def probe_splits(config: dict[str, Any], ranks: Iterable[int], adapted: bool) -> list[Verdict]:
    """Asks a subprocess, since MLX once imported would hold memory in this one for good."""
    done = await trio.run_process(
        [sys.executable, "-P", "-m", "lungfish.engine.ranks.split_probe"],
        stdin=json.dumps({"config": config, "ranks": sorted(set(ranks)), "adapted": adapted}).encode(),
        capture_stdout=True,
        capture_stderr=True,
        check=False,
    )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise StartupError(f"Cannot place this model: {cause}. Choose another, or run `lungfish doctor`.")
    return [TypeAdapter(Verdict).validate_json(line) for line in done.stdout.splitlines()]


def best_split(verdicts: Sequence[Verdict], ranks: int, wanted: Split | None = None) -> Workable | None:
    """By tensor where that works, since then all ranks compute at once."""
    workable = [each for each in verdicts if isinstance(each, Workable) and each.ranks == ranks]
    allowed = [each for each in workable if wanted in (None, each.split)]
    return min(allowed, key=lambda each: each.split != "tensor", default=None)


def require_split(model: str, verdicts: Sequence[Verdict], ranks: int, wanted: Split | None) -> Split:
    if found := best_split(verdicts, ranks, wanted):
        return found.split
    reasons = [
        f"by {each.split}, {each.reason}"
        for each in verdicts
        if isinstance(each, Unworkable) and each.ranks == ranks and wanted in (None, each.split)
    ]
    others = [each for count in sorted({each.ranks for each in verdicts}) if (each := best_split(verdicts, count))]
    options = [f"--shards {each.ranks}" + (f" --split {each.split}" if wanted else "") for each in others]
    raise StartupError(
        f"{model} cannot be split over {ranks} ranks: {'; '.join(reasons)}. "
        f"What would work: {', '.join([*options, f'--replicas {ranks}'])}."
    )
