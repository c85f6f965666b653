"""Drives a real engine in this process, as a scheduler would, and holds it to the protocol."""

import gc
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import QuantizedKVCache
from mlx_lm.utils import load_adapters, load_model

from lungfish.engine.backends import Backend
from lungfish.engine.backends.cpu import native, tuning
from lungfish.engine.backends.cpu.program import CpuProgram
from lungfish.engine.commands import Engine
from lungfish.engine.forward import timing
from lungfish.engine.loading import prepare
from lungfish.engine.sampling import sample_on_host
from lungfish.engine.speculation.loading import load_drafter
from lungfish.messages.job import Job, Sampling
from lungfish.messages.runner import Faulted, Halted, Lease, Plan, Start, Stepped
from lungfish.settings import DraftSpec, ModelSpec, Settings
from lungfish.tokens import pack, unpack
from tests.support.models import EOS

_HOMES = tempfile.TemporaryDirectory()


class PlainBackend(Backend):
    """mlx-lm's code on MLX as it comes."""

    device = "cpu"
    compute_path = "plain"

    def __init__(self, pipelined=True):
        self.pipelined = pipelined


class TunedBackend(PlainBackend):
    """The CPU's own step. Unlike the real back end it leaves mlx-lm as it is, to be the reference."""

    compute_path = "tuned"

    def tune(self, model, room_bytes):
        tuning.tune(model, fastest_kernels())

    def program(self, decoder):
        return CpuProgram(decoder, fastest_kernels())

    def sample(self, *arguments):
        return sample_on_host(*arguments)


class MlxOpsBackend(PlainBackend):
    """The fast path on MLX's own ops, which is what a Mac runs."""

    compute_path = "MLX's ops"
    mlx_ops = True


@cache
def fastest_kernels():
    if not native.usable_builds() or mx.default_device().type != mx.cpu:
        pytest.skip("the kernels serve MLX's Linux CPU build")
    return native.load(next(iter(native.usable_builds())), threads=1)


@cache
def prepared(path, backend=PlainBackend, draft=None, **spec):
    spec = ModelSpec(name="tiny", path=path, draft=draft and DraftSpec(name="drafter", path=draft), **spec)
    with patch.object(timing, "speed_ups", return_value={}):  # No clock decides what a test runs on.
        settings = Settings(model=spec, home=Path(tempfile.mkdtemp(dir=_HOMES.name)))
        return load_drafter(prepare(spec, settings, backend()))


def text(length, seed=0):
    return np.random.default_rng([seed, length]).integers(32, 127, length).tolist()


def mlx_lm_greedy(path, prompts, length, adapter=None, kv_bits=None):
    model, _ = load_model(path)
    if adapter:
        load_adapters(model, str(adapter)).eval()

    def reply(prompt):
        # mlx-lm's own option quantises only after a chunk has attended to its keys.
        caches = kv_bits and [QuantizedKVCache(32, kv_bits) for _ in model.layers]
        return [token for token, _ in generate_step(mx.array(prompt), model, max_tokens=length, prompt_cache=caches)]

    return list(map(reply, prompts))


@dataclass
class Reply:
    attempt: int
    prompt: list
    tokens: list
    logprobs: list = field(default_factory=list)
    computed: int = 0
    until: int = 0
    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    end: Halted | Faulted | None = None


class Driver:
    def __init__(
        self,
        path,
        *,
        backend=PlainBackend,
        pipelined=True,
        speculation=False,
        chunk=32,
        lease=20,
        snapshots=(),
        report_seconds=0,
        **spec,
    ):
        self.loaded = replace(prepared(path, backend, **spec), backend=backend(pipelined))
        self.loaded.backend.report_seconds = report_seconds
        self.engine = Engine(self.loaded, speculation)
        self.replies = {}
        self.reports = []
        self._attempts = count(1)
        self._lease, self._terms = lease, {"chunk": chunk, "snapshots": snapshots}
        self.engine.connect(self.hear)

    def start(self, prompt, length=12, *, reply=(), restore=(), stop=(EOS,), constraints=None, **sampling):
        sampling = Sampling(**{"seed": 1, "temperature": 0} | sampling)
        job = Job(id="r", model="tiny", prompt=pack(prompt), max_tokens=length, stop_tokens=stop, sampling=sampling)
        job = job.model_copy(update={"constraints": constraints}) if constraints else job
        return self.start_job(job, reply, restore)

    def start_job(self, job, reply=(), restore=()):
        attempt = next(self._attempts)
        self.replies[attempt] = Reply(attempt, unpack(job.prompt), list(reply))
        self.engine.obey(Start(attempt=attempt, job=job, reply=pack(reply), restore=restore, take=frozenset()))
        return self.replies[attempt]

    def generate(self, prompt, length=12, **options):
        reply = self.start(prompt, length, **options)
        self.finish()
        assert isinstance(reply.end, Halted), reply.end
        return reply.tokens

    def plan(self, **until):
        live = [reply for reply in self.replies.values() if not reply.end]
        for reply in live:
            reply.until = until.get("until", len(reply.prompt) + len(reply.tokens) + self._lease)
        leases = [Lease(attempt=reply.attempt, until=reply.until, **self._terms) for reply in live]
        self.engine.obey(Plan(leases=leases))

    def step(self, steps=1):
        for _ in range(steps):
            self.plan()
            self.engine.loop.step()

    def finish(self):
        while not all(reply.end for reply in self.replies.values()):
            self.plan()
            assert self.engine.loop.busy
            self.engine.loop.step()

    def hear(self, report):
        self.reports.append(report)
        match report:
            case Stepped(advances=advances):
                for advance in advances:
                    self._advance(self.replies[advance.attempt], advance)
            case Halted(attempt=attempt):
                reply = self.replies[attempt]
                assert not reply.end
                assert reply.computed <= report.computed <= len(reply.prompt) + len(reply.tokens)
                reply.end = report
            case Faulted(attempts=attempts):
                for attempt in attempts:
                    self.replies[attempt].end = report

    @staticmethod
    def _advance(reply, advance):
        assert not reply.end
        if advance.tokens:
            assert advance.position == len(reply.tokens)
            reply.tokens += unpack(advance.tokens)
            reply.logprobs += advance.logprobs
            reply.steps += 1
            reply.drafted += advance.drafted
            reply.accepted += advance.accepted
        assert reply.computed <= advance.computed < len(reply.prompt) + len(reply.tokens)
        assert advance.computed <= reply.until
        reply.computed = advance.computed


def live_bytes():
    """What MLX holds, without the arrays that earlier tests left for the collector."""
    gc.collect()
    return mx.get_active_memory()
