"""Embeds and reranks passages through a Lungfish server, taking turns with sentence-transformers on the CPU."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

from lungfish.device import device_kind
from ops.benchmark.client import Failed, post
from ops.benchmark.machine import describe_machine, executable
from ops.benchmark.report import Report
from ops.benchmark.scenarios import Metric
from ops.benchmark.servers import Bench, Lungfish
from ops.benchmark.texts import Texts

PEER = "sentence-transformers"
QUERY = "How does a with statement handle an exception?"
SHORTEST, LONGEST = 16, 240  # Tokens. all-MiniLM-L6-v2 reads up to 256.
WARM_UP = 32  # Passages.
TOLERANCE = 1e-3

Peer = Callable[[list[Any], int], dict[str, Any]]  # From inputs and a batch size, to sentence_peer's answer.


def embed(port: int, passages: list[str]) -> list[Any]:
    answer = post(port, "/v1/embeddings", {"input": passages, "encoding_format": "base64"})  # As OpenAI's SDK asks.
    return [np.frombuffer(b64decode(item["embedding"]), "<f4") for item in answer["data"]]


def rerank(port: int, passages: list[str]) -> list[Any]:
    results = post(port, "/v1/rerank", {"query": QUERY, "documents": passages})["results"]
    return [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]


@dataclass(frozen=True)
class Task:
    name: str
    model: str
    request: Callable[[int, list[str]], list[Any]]
    peer_input: Callable[[str], Any]


TASKS = (
    Task("embed", "sentence-transformers/all-MiniLM-L6-v2", embed, lambda passage: passage),
    Task("rerank", "cross-encoder/ms-marco-MiniLM-L6-v2", rerank, lambda passage: [QUERY, passage]),
)


class PoolingServer(Lungfish):
    def __init__(self, bench: Bench, task: Task) -> None:
        super().__init__("Lungfish", bench)
        self._task = task

    def greet(self) -> None:
        self._task.request(self.port, ["Hello"])


@contextmanager
def running_peer(python: Path, task: Task, bench: Bench) -> Iterator[Peer]:
    log = bench.folder / f"{PEER}.log"
    command = [python, "-m", "ops.benchmark.sentence_peer", task.name, bench.model]
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with log.open("w") as errors:
        process = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=variables, stderr=errors, **pipes)

    def ask(inputs: list[Any], batch_size: int) -> dict[str, Any]:
        try:
            process.stdin.write(json.dumps({"inputs": inputs, "batch_size": batch_size}).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())
        except (BrokenPipeError, ValueError):
            raise Failed(f"{PEER} ended; see {log}") from None

    try:
        yield ask
    finally:
        process.kill()
        process.communicate()


def passages_for(model: Path, count: int) -> list[str]:
    texts, lengths = Texts(model, "passages"), random.Random(0)
    return [texts.paragraph(lengths.randint(SHORTEST, LONGEST)) for _ in range(count)]


def measure(task: Task, bench: Bench, arguments: argparse.Namespace, report: Report) -> None:
    passages = passages_for(bench.model, arguments.passages)
    inputs = [task.peer_input(passage) for passage in passages]
    metric = Metric(f"{task.name} {len(passages):,} passages", "passages/s")

    def note(contender: str, seconds: float) -> None:
        report.add(contender, metric, len(passages) / seconds)
        print(f"{contender}: {metric.label}: {seconds:.2f} s", file=sys.stderr)

    with running_peer(arguments.peer_python, task, bench) as peer:
        report.setup["peer"] = peer(inputs[:WARM_UP], WARM_UP)["setup"]
        sizes = arguments.batch_sizes
        batch_size = min(sizes, key=lambda size: peer(inputs, size)["seconds"]) if len(sizes) > 1 else sizes[0]
        with PoolingServer(bench, task) as server:
            task.request(server.port, passages[:WARM_UP])
            for _ in range(arguments.repeats):
                server.settle()
                began = time.perf_counter()
                ours = task.request(server.port, passages)
                note(server.name, time.perf_counter() - began)
                with server.frozen():
                    theirs = peer(inputs, batch_size)
                note(PEER, theirs["seconds"])
    difference = np.abs(np.array(ours) - theirs["results"]).max()
    report.notes.append(
        f"{task.name}: the results differ by at most {difference:.1e}. The peer ran in batches of {batch_size}."
    )
    if not difference <= TOLERANCE:
        raise Failed(f"the results differ by more than {TOLERANCE}")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def parse_arguments(options: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m ops.benchmark.embeddings", description=__doc__)
    add, names = parser.add_argument, [task.name for task in TASKS]
    add("--peer-python", type=executable, required=True, metavar="PATH", help=f"a Python that has {PEER}")
    add("--tasks", nargs="+", choices=names, default=names, help="default: both")
    for task in TASKS:
        add(f"--{task.name}-model", default=task.model, help="a folder or a Hub id (default: %(default)s)")
    add("--passages", type=positive, default=1000, help="in one request (default: %(default)s)")
    add("--repeats", type=positive, default=3, help="turns that each takes (default: %(default)s)")
    add("--batch-sizes", nargs="+", type=positive, default=[8, 16, 32, 64], help="the peer gets its fastest of these")
    add("--out", type=Path, default=Path("build/embeddings"), help="for results and logs (default: %(default)s)")
    return parser.parse_args(options)


def main() -> int:
    arguments = parse_arguments(sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `timeout` leaves no server behind.
    backend, work = device_kind(), (arguments.out / "work").resolve()
    work.mkdir(parents=True, exist_ok=True)
    report = Report({"machine": describe_machine(backend), "versions": f"mlx {version('mlx')}"})
    for task in (task for task in TASKS if task.name in arguments.tasks):
        name = report.setup[task.name] = getattr(arguments, f"{task.name}_model")
        if not (model := Path(name).resolve()).is_dir():
            model = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model*.safetensors"]))
        try:
            measure(task, Bench(backend, model, work), arguments, report)
        except Failed as error:
            report.fail(task.name, error)
    report.save(arguments.out)
    print(report.table())
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
