"""One request's peak memory in a runner's engine, beside what the ledger would hold for it.

The engine gets no slack to spend on speed, as under a full ledger. That is when the estimate has to hold.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from lungfish.engine.commands import Engine
from lungfish.engine.loading import LoadedModel
from lungfish.engine.measure import Gauge
from lungfish.memory.capacity import step_peak, working_memory
from lungfish.messages.job import Job, Sampling
from lungfish.messages.runner import Chunk, Faulted, Lease, Plan, Report, Start, Stepped
from lungfish.messages.selftest import Peak, Precision
from lungfish.tokens import pack

_REPLY = 16
_SAMPLE_SECONDS = 0.0005


@dataclass
class _Highest:
    bytes: int = 0


def measure_request(loaded: LoadedModel, prompt: int, chunk: int) -> tuple[Peak, list[Chunk]]:
    footprint, reports = loaded.footprint, list[Report]()
    engine = Engine(loaded, speculation=loaded.gauge.settings.speculation)
    engine.connect(reports.append)
    loaded.gauge.release()
    idle, tokens = loaded.gauge.resident(), prompt + _REPLY
    job = Job(
        id="",
        model=loaded.spec.name,
        # The last token of a prompt is left to a decode step, so one more makes the last chunk a whole one.
        prompt=pack(position * 31 % min(1000, loaded.vocabulary) for position in range(prompt + 1)),
        max_tokens=_REPLY,
        stop_tokens=frozenset(),
        sampling=Sampling(seed=0),
    )
    with _watching_process() if loaded.gauge.device == "cpu" else _watching_buffers(loaded.gauge) as highest:
        engine.obey(Start(attempt=0, job=job, reply=b"", restore=(), take=frozenset()))
        # Where the prompt fills its blocks, the reply makes every KV buffer grow.
        for until in (prompt, tokens):
            engine.obey(Plan(leases=(Lease(attempt=0, reserved=until, until=until, chunk=chunk),)))
            while engine.loop.busy:
                engine.loop.step()
    if faults := [report.message for report in reports if isinstance(report, Faulted)]:
        raise RuntimeError(faults[0])

    # The most that the ledger holds under either plan.
    prefilling = step_peak(footprint, 1, prompt, footprint.prefill(chunk, prompt))
    predicted = footprint.weights + max(footprint.state(prompt) + prefilling, working_memory(footprint, tokens))
    peak = Peak(idle=idle, measured=highest.bytes, predicted=predicted, precision=_precision(loaded))
    return peak, [report.chunk for report in reports if isinstance(report, Stepped) and report.chunk]


def _precision(loaded: LoadedModel) -> Precision:
    if loaded.dtype != mx.float32:
        return "half"
    return "int8" if loaded.backend.rounds_inputs else "float32"


@contextmanager
def _watching_process() -> Iterator[_Highest]:
    """The kernel's high-water mark of the resident size."""
    highest = _Highest()
    with suppress(OSError):  # Where a sandbox forbids this, the peak of loading counts too.
        Path("/proc/self/clear_refs").write_text("5")
    yield highest
    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    highest.bytes = int(kib) * 1024


@contextmanager
def _watching_buffers(gauge: Gauge) -> Iterator[_Highest]:
    """MLX's buffers, in use or pooled. It keeps a high-water mark only of the first."""
    highest, done = _Highest(), threading.Event()

    def sample() -> None:
        # A buffer that moves between the two counters while they are read would count twice.
        held = min(gauge.resident() for _ in range(3))
        highest.bytes = max(highest.bytes, held, mx.get_peak_memory())

    def watch() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            sample()

    mx.reset_peak_memory()
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield highest
    finally:
        done.set()
        watcher.join()
    sample()
