"""A world for the real scheduler with no processes in it, so that a property test chooses every interleaving.

The runner here computes nothing, but is strict: it holds the tokens behind every piece of state, refuses a command
that a real runner could not follow, and counts its memory apart from the ledger.
"""

import random
import zlib
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from lungfish.cache.entry import ROOT
from lungfish.memory.footprint import Footprint
from lungfish.messages import control, persistence, runner, scheduler
from lungfish.messages.base import pack, unpack
from lungfish.messages.job import Job, Sampling
from lungfish.scheduling.scheduler import Scheduler
from lungfish.settings import ModelSpec, Settings

KV = 1000
WEIGHTS = 10_000_000
PLENTY = 10**9


def next_token(tokens):
    return zlib.crc32(pack(tokens)) % 1000


def undisturbed(prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def spec(name):
    return ModelSpec(name=name, path=Path(name))


@dataclass
class Live:
    job: Job
    tokens: list
    computed: int
    reserved: int
    halted: bool = False
    snapshots: set = field(default_factory=set)


class Runner:
    def __init__(self, world, index, model):
        self.world, self.index, self.model = world, index, model
        self.footprint = world.footprint
        self.commands, self.reports, self.arriving = deque(), deque(), deque()
        self.live, self.ram = {}, {}
        self.leases = ()

    def hello(self):
        self.commands.clear()
        self.reports.clear()
        self.leases = ()
        for live in self.live.values():
            live.halted = True
            live.snapshots.clear()
        self.reports.append(
            runner.Hello(
                model=self.model,
                setup=self.model,
                device="cpu",
                compute_path="simulated",
                reuse=self.world.reuse,
                context_limit=100_000,
                ceiling=self.world.ceiling,
                reading=self.reading(),
                footprint=self.footprint,
                held=tuple(entry for entry, _ in self.ram.values()),
                parked=tuple(
                    runner.Parked(attempt=n, tokens=pack(s.tokens[: s.computed])) for n, s in self.live.items()
                ),
            )
        )

    def reading(self):
        return runner.Reading(resident=0, spare=self.world.ceiling - self.world.taken_by_others)

    @property
    def memory(self):
        size = self.footprint.weights + sum(self.footprint.entry(entry) for entry, _ in self.ram.values())
        return size + sum(
            self.footprint.state(s.reserved) + len(s.snapshots) * self.footprint.snapshot for s in self.live.values()
        )

    def cut(self, live, entry):
        assert entry.end <= live.computed
        if entry.kind == "checkpoint" and self.world.reuse == "checkpoints":
            assert entry.end == live.computed or entry.end in live.snapshots
        return entry, live.tokens[: entry.end]

    def obey(self, command):
        live = self.live.get(getattr(command, "attempt", None))
        match command:
            case runner.Start():
                self.start(command)
            case runner.Plan():
                self.leases = command.leases
            case runner.Halt() if live:
                self.halt(command.attempt)
            case runner.Keep(entries=entries) if not live:
                self.reports.append(runner.Missed(keys=tuple(entry.key for entry in entries)))
            case runner.Keep(entries=entries):
                self.ram |= {entry.key: self.cut(live, entry) for entry in entries}
                live.snapshots -= {entry.end for entry in entries if entry.kind == "checkpoint"}
            case runner.Forget() if live:
                live.snapshots.discard(command.position)
            case runner.Release(keep=entries):
                assert live.halted
                self.ram |= {entry.key: self.cut(live, entry) for entry in entries}
                del self.live[command.attempt]
            case runner.Drop(keys=keys):
                for key in keys:
                    assert self.ram.pop(key, None) or self.world.faulted, "freed twice"
            case runner.Save(entry=entry):
                if held := self.ram.get(entry.key) or (live and self.cut(live, entry)):
                    self.world.disk_orders.append((self.model, *held))
                else:
                    assert self.world.faulted, "saved what it does not hold"
                    self.reports.append(runner.Missed(keys=(entry.key,)))
        self.world.check_memory()

    def start(self, start):
        tokens = unpack(start.job.prompt + start.reply)
        computed = 0
        if all(key in self.ram for key in start.restore):
            for entry, state in (self.ram[key] for key in start.restore):
                assert (entry.start, state) == (computed, tokens[: entry.end])
                computed = entry.end
            assert not computed or self.world.reuse == "anywhere" or entry.kind == "checkpoint"
        else:
            assert self.world.faulted, "restored what it does not hold"
        assert computed < len(tokens)
        for key in start.take:
            self.ram.pop(key, None)
        self.live[start.attempt] = Live(start.job, tokens, computed, computed)

    def halt(self, attempt):
        live = self.live[attempt]
        if not live.halted:
            live.halted = True
            self.reports.append(runner.Halted(attempt=attempt, computed=live.computed))

    def run(self, steps):
        while self.commands:
            self.obey(self.commands.popleft())
        while self.arriving:
            entry, state = self.arriving.popleft()
            self.ram[entry.key] = entry, state
            self.reports.append(runner.Loaded(entry=entry, usable=True))
        for _ in range(steps):
            if not self.step():
                break

    def step(self):
        advances, chunk, done = [], None, []
        for lease in self.leases:
            live = self.live.get(lease.attempt)
            if (
                not live
                or live.halted
                or live.computed >= lease.until
                or (chunk and len(live.tokens) - live.computed > 1)
            ):
                continue
            if live.job.id in self.world.poison:
                return self.world.kill_runner(self.index)
            live.reserved = max(live.reserved, lease.reserved)
            stops = [position for position in lease.snapshots if position > live.computed]
            end = min(live.computed + lease.chunk, len(live.tokens), lease.until, *stops)
            if len(live.tokens) - live.computed > 1:
                tokens = end - live.computed
                chunk = runner.Chunk(tokens=tokens, context=end, seconds=tokens / self.world.prefill_rate, peak=0)
                self.world.prefilled += tokens
            live.computed = end
            live.snapshots |= {end} & set(stops)
            advance = runner.Advance(attempt=lease.attempt, computed=end)
            if end == len(live.tokens):
                position = end - len(unpack(live.job.prompt))
                live.tokens.append(next_token(live.tokens))
                advance = advance.model_copy(update={"position": position, "tokens": pack(live.tokens[-1:])})
                done += [lease.attempt] * (position + 1 == live.job.max_tokens)
            advances.append(advance)
        if advances:
            self.world.check_memory(self.footprint.prefill(chunk.tokens, chunk.context) if chunk else 0)
            self.reports.append(runner.Stepped(advances=tuple(advances), chunk=chunk))
        for attempt in done:
            self.halt(attempt)
        return bool(advances)

    def run_out_of_memory(self):
        self.run(0)
        if attempts := tuple(attempt for attempt, live in self.live.items() if not live.halted):
            self.world.faulted = True
            self.live = {attempt: live for attempt, live in self.live.items() if live.halted}
            self.reports.append(runner.Faulted(attempts=attempts, cause="memory", message="out of memory"))


@dataclass
class Client:
    job: Job
    arrival: int
    reply: list = field(default_factory=list)
    record: scheduler.Record = field(default_factory=scheduler.Record)
    cached: int | None = None
    refusal: object = None
    left: bool = False

    @property
    def waiting(self):
        return not self.left and not self.refusal and len(self.reply) < self.job.max_tokens

    @property
    def served(self):
        return self.reply == undisturbed(unpack(self.job.prompt), self.job.max_tokens)


class Simulation:
    def __init__(self, room=PLENTY, reuse="anywhere", seed=0, **settings):
        self.settings = Settings(model=spec("a"), home=Path("home"), **settings)
        self.reuse = reuse
        self.ceiling = WEIGHTS * self.settings.replicas + room
        self.footprint = Footprint(
            weights=WEIGHTS,
            kv_per_token=KV,
            snapshot=100 * KV * (reuse == "checkpoints"),
            scratch_per_token=KV,
            scores_per_pair=1,
        )
        self.random = random.Random(seed)
        self.now = 0.0
        self.taken_by_others = self.prefilled = self.most_running = self.excused = 0
        self.faulted = False
        self.strict = True
        self.poison = set()
        self.clients, self.runners, self.files, self.rates = {}, {}, {}, {}
        self.prefill_rate = 500
        self.disk_orders, self.disk_news = deque(), deque()
        self.disk_works = True
        self._runner_indexes = iter(range(10**6))
        self.to_supervisor(control.StartModel(model=self.settings.model))
        self.restart_scheduler()
        self.settle()

    def to_front(self, message):
        client = self.clients.get(getattr(message, "id", None))
        match message:
            case scheduler.Generated(position=position, tokens=tokens):
                assert position == len(client.reply)
                assert client.cached is not None
                client.reply += unpack(tokens)
            case scheduler.Prefilled(cached=cached) if client.cached is None:
                client.cached = cached
            case scheduler.Interrupted(record=record):
                client.record = record
            case scheduler.Failed(refusal=refusal):
                client.refusal = refusal
            case scheduler.Snapshot():
                self._snapshot = message

    def to_runner(self, index, command):
        self.runners[index].commands.append(command)

    def to_persistence(self, order):
        self.disk_orders.append(order)

    def to_supervisor(self, message):
        match message:
            case control.StartModel(model=model):
                for _ in range(self.settings.replicas):
                    self._spawn(next(self._runner_indexes), model.name)
            case control.StopModel(model=name):
                self.runners = {index: each for index, each in self.runners.items() if each.model != name}
            case control.Excuse():
                self.excused += 1

    def weights_on_disk(self, _model):
        return WEIGHTS

    def recall_rate(self, setup):
        return self.rates.get(setup, 0.0)

    def remember_rate(self, setup, rate):
        self.rates[setup] = rate

    def log(self, *_args, **_facts):
        pass

    def _spawn(self, index, model):
        self.runners[index] = Runner(self, index, model)
        self.runners[index].hello()

    def _settle_core(self):
        if self.core.due:
            self.core.schedule()
        self.most_running = max(self.most_running, sum(len(replica.sequences) for replica in self.core.replicas))

    def _tell(self, message):
        self.core.from_front(message)
        self._settle_core()

    def check_memory(self, transient=0):
        """Only a lone runner follows all orders in order, so only its memory is exact at every instant."""
        if self.strict and len(self.runners) == 1:
            assert sum(each.memory for each in self.runners.values()) + transient <= self.ceiling

    def status(self):
        self._tell(scheduler.Inspect())
        return self._snapshot

    def submit(self, prompt, max_tokens=5, model="a", **marks):
        job = Job(
            id=str(len(self.clients)),
            model=model,
            prompt=pack(prompt),
            max_tokens=max_tokens,
            stop_tokens=frozenset(),
            sampling=Sampling(seed=0),
            **marks,
        )
        client = self.clients[job.id] = Client(job, len(self.clients))
        self._tell(scheduler.Open(model=spec(model)))
        self._tell(scheduler.Submit(job=job, arrival=client.arrival))
        return client

    def ask(self, *args, **kwargs):
        client = self.submit(*args, **kwargs)
        self.settle()
        assert client.served, client.refusal
        return client

    def cancel(self, client):
        client.left = True
        self._tell(scheduler.Cancel(id=client.job.id))

    def kill_runner(self, index=0):
        model = self.runners[index].model
        self.disk_orders = deque(order for order in self.disk_orders if getattr(order, "runner", None) != index)
        self.core.runner_gone(index)
        self._spawn(index, model)
        self._settle_core()

    def restart_scheduler(self):
        self.disk_news.clear()
        self.disk_orders = deque(order for order in self.disk_orders if isinstance(order, tuple))
        self.core = Scheduler(self, self.settings, tuple(map(spec, {each.model: 0 for each in self.runners.values()})))
        for each in self.runners.values():
            each.arriving.clear()
            each.hello()
        for client in self.clients.values():
            if client.waiting:
                self._tell(scheduler.Open(model=spec(client.job.model)))
                self._tell(
                    scheduler.Resubmit(
                        job=client.job, arrival=client.arrival, reply=pack(client.reply), record=client.record
                    )
                )

    def restart_persistence(self):
        self.disk_orders.clear()
        self.disk_news.clear()
        self.core.disk_gone()
        self._settle_core()
        self.core.disk_linked()

    def restart_everything(self):
        for index, each in self.runners.items():
            self._spawn(index, each.model)
        self.disk_orders.clear()
        self.restart_scheduler()

    def _serve_disk(self, order):
        match order:
            case (setup, entry, state):
                if entry.parent == ROOT or (setup, entry.parent) in self.files:
                    self.files[setup, entry.key] = entry, state
                    self.disk_news.append(persistence.Stored(setup=setup, entry=entry))
                else:
                    self.disk_news.append(persistence.NotStored(setup=setup, key=entry.key))
            case persistence.Hold(setup=setup):
                entries = tuple(entry for (owner, _), (entry, _) in self.files.items() if owner == setup)
                self.disk_news.append(persistence.Inventory(setup=setup, entries=entries))
            case persistence.Read(setup=setup, key=key) if (setup, key) not in self.files:
                self.disk_news.append(persistence.Lost(setup=setup, keys=(key,)))
            case persistence.Read(setup=setup, key=key, runner=index) if index in self.runners:
                self.runners[index].arriving.append(self.files[setup, key])
            case persistence.Delete(setup=setup, keys=keys):
                for key in keys:
                    self.files.pop((setup, key), None)

    def tick(self, steps=None):
        """Each party takes a turn of random length."""
        self.now += 0.05
        for each in list(self.runners.values()):
            each.run(self.random.choice([0, 1, 2, 40]) if steps is None else steps)
            each.reports.append(each.reading())
            for _ in range(self.random.choice([1, 5, 1000, 1000])):
                if each.reports and self.runners.get(each.index) is each:
                    self.core.from_runner(each.index, each.reports.popleft())
                    self._settle_core()
        for _ in range(self.random.choice([0, 2, 100]) * self.disk_works):
            if self.disk_orders:
                self._serve_disk(self.disk_orders.popleft())
            if self.disk_news:
                self.core.from_disk(self.disk_news.popleft())
                self._settle_core()
        self.core.schedule()

    def run_until(self, condition, steps=None):
        for _ in range(5000):
            if condition():
                return
            self.tick(steps)
        raise AssertionError(f"stuck: {self.status()}")

    def _quiet(self):
        busy = any(client.waiting for client in self.clients.values()) or not self.core.flushed
        busy |= any(each.commands or each.reports or each.arriving for each in self.runners.values())
        return not (busy or self.disk_orders or self.disk_news)

    def settle(self):
        self.run_until(self._quiet)
