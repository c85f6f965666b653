"""A world for the real scheduler with no processes in it, so that a property test chooses every interleaving."""

import itertools
import random
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from lungfish.memory.geometry import StartNeeds
from lungfish.messages import control, persistence, scheduler
from lungfish.messages.constraints import Constraints
from lungfish.messages.entry import ROOT
from lungfish.messages.footprint import Footprint
from lungfish.messages.job import Job, Sampling
from lungfish.messages.refusal import Broken
from lungfish.messages.retries import Retries
from lungfish.scheduling.scheduler import Scheduler
from lungfish.settings import ModelSpec, Settings
from lungfish.tokens import pack, unpack
from tests.support.simulated_runner import Runner, undisturbed

KV = 1000
WEIGHTS = 10_000_000
TABLES = 500 * KV
PLENTY = 10**9
GRAMMAR = Constraints(grammar="start: /.+/")


def text(length, seed=0):
    return random.Random(seed).choices(range(1000), k=length)


def spec(name):
    return ModelSpec(name=name, path=Path(name))


@dataclass
class Client:
    job: Job
    arrival: int
    reply: list = field(default_factory=list)
    scored: list = field(default_factory=list)  # The simulated runner gives a token's position as its score.
    retries: Retries = field(default_factory=Retries)
    cached: int | None = None
    refusal: object = None
    left: bool = False
    paused: bool = False
    submitted: bool = False

    @property
    def waiting(self):
        return not self.left and not self.refusal and len(self.reply) < self.job.max_tokens

    @property
    def served(self):
        return self.reply == undisturbed(unpack(self.job.prompt), self.job.max_tokens)


class Simulation:
    """With `budgeted`, a fixed budget sets the ceiling. Without, it is the machine's memory, seen only in readings."""

    def __init__(self, room=PLENTY, reuse="anywhere", seed=0, budgeted=True, load_seconds=0.0, **settings):
        self.budgeted, self.load_seconds = budgeted, load_seconds
        self.settings = Settings(model=spec("a"), home=Path("home"), **settings)
        self.reuse = reuse
        self.ceiling = WEIGHTS * self.settings.replicas + room
        self.footprint = Footprint(
            weights=WEIGHTS,
            kv_per_token=KV,
            snapshot=100 * KV * (reuse == "checkpoints"),
            scratch_per_token=KV,
            scores_per_pair=1,
            tables=TABLES,
            matcher=10 * KV,
            logits=2 * KV,
        )
        self.random = random.Random(seed)
        self.now = 0.0
        self.taken_by_others = self.prefilled = self.most_running = self.excused = 0
        self.written = 0
        self.stamp, self.file_bytes = None, WEIGHTS  # Of the files on disk.
        self.faulted = self._restarted_among_several = False
        self.poison, self.damaged, self.opened = set(), set(), set()
        self.clients, self.runners, self.files, self.rates = {}, {}, {}, {}
        self.launched, self.shares = [], {}
        self.prefill_rate = 500
        self.drafter, self.drafts = None, {}  # What runners report: in a Hello, and with each token of a reply.
        self.start_needs = None  # Unless it is set, a start takes only the weights.
        self.disk_orders, self.disk_news = deque(), deque()
        self.disk_works, self.disk_full = True, False
        self._runner_indexes = itertools.count()
        self._snapshot = None
        self.to_supervisor(control.StartModel(model=self.settings.model))
        self.restart_scheduler(restarted=False)
        self.run_until(lambda: self.opened)
        self.settle()

    @property
    def memory(self):
        return sum(each.memory for each in self.runners.values())

    def to_front(self, message):
        client = self.clients.get(getattr(message, "id", None))
        match message:
            case scheduler.Generated(position=position, tokens=tokens):
                assert position == len(client.reply)
                assert client.cached is not None
                assert client.scored == list(range(1, len(unpack(client.job.prompt)))) * client.job.scores_prompt
                client.reply += unpack(tokens)
            case scheduler.Prefilled(cached=cached, logprobs=logprobs):
                client.cached = cached if client.cached is None else client.cached
                client.scored += [each.chosen for each in logprobs]
            case scheduler.Interrupted(retries=retries):
                client.retries = retries
            case scheduler.Failed(refusal=refusal):
                client.refusal = refusal
            case scheduler.Opened(model=name):
                self.opened.add(name)
            case scheduler.NotOpened(model=name, message=why):
                self.opened.discard(name)
                for each in self.waiting:
                    if each.job.model == name:
                        each.refusal = Broken(message=why)
            case scheduler.Status():
                self._snapshot = message

    def to_runner(self, index, command):
        self.runners[index].commands.append(command)
        self.runners[index].ordered += 1

    def to_persistence(self, order):
        if isinstance(order, persistence.Read):
            self.runners[order.runner].asked_after[order.key] = self.runners[order.runner].ordered
        self.disk_orders.append(order)

    def to_supervisor(self, message):
        match message:
            case control.StartModel(model=model, share=share) if model.name not in self.models:
                self.launched.append(model.name)
                self.shares[model.name] = share
                for _ in range(self.settings.replicas):
                    self._spawn(next(self._runner_indexes), model.name)
            case control.StopModel(model=name):
                self.runners = {index: each for index, each in self.runners.items() if each.model != name}
            case control.ResetBackoff():
                self.excused += 1

    def weights_on_disk(self, _model):
        return self.file_bytes

    def rough_start(self, model):
        return self.start_needs or StartNeeds(self.weights_on_disk(model), self.weights_on_disk(model))

    def chunk_seconds(self, tokens, _end):
        return tokens / self.prefill_rate

    def recall_rate(self, setup):
        return self.rates.get(setup, 0.0)

    def remember_rate(self, setup, rate):
        self.rates[setup] = rate

    def log(self, *_args, **_facts):
        pass

    def _spawn(self, index, model):
        self.runners[index] = Runner(self, index, model)

    @property
    def models(self):
        return sorted({each.model for each in self.runners.values()})

    @property
    def waiting(self):
        return [client for client in self.clients.values() if client.waiting]

    def _settle_core(self, surely=True):
        """The actor reads whatever messages are at hand before it runs a round."""
        if self.core.due and (surely or self.random.random() < 0.5):
            self.core.schedule()
        running = sum(len(replica.sequences) for replica in self.core.models.replicas)
        self.most_running = max(self.most_running, running)

    def _tell(self, message):
        self.core.from_front(message)
        self._settle_core()

    def check_memory(self, transient=0):
        """A restarted scheduler gives out memory once one runner has greeted it, and cannot know what others hold."""
        if len(self.runners) == 1 or not self._restarted_among_several:
            assert self.memory + transient <= self.ceiling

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
        self._admit()
        return client

    def _admit(self):
        """As in the front, a request can be admitted only once its model's capacity is known."""
        for client in self.waiting:
            if not client.submitted and client.job.model in self.opened:
                client.submitted = True
                self._tell(scheduler.Submit(job=client.job, arrival=client.arrival))

    def pause(self, client, paused=True):
        client.paused = paused
        self._tell(scheduler.Pause(id=client.job.id, paused=paused))

    def keep_alive(self, seconds, model="a"):
        self._tell(scheduler.KeepAlive(model=model, seconds=seconds))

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

    def restart_scheduler(self, restarted=True):
        self._restarted_among_several |= restarted and len(self.runners) > 1
        self.disk_news.clear()
        self.disk_orders = deque(order for order in self.disk_orders if isinstance(order, tuple))
        running = control.Running(models=tuple(map(spec, self.models)), restarted=restarted)
        self.core = Scheduler(self, self.settings, running)
        for each in self.runners.values():
            if each.up_at is None:
                each.hello()
        for client in self.waiting:
            self._tell(scheduler.Open(model=spec(client.job.model)))
            if client.submitted:
                known = {"reply": pack(client.reply), "retries": client.retries, "scored": len(client.scored)}
                self._tell(scheduler.Resubmit(job=client.job, arrival=client.arrival, **known))
                self.pause(client, client.paused)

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
                if not self.disk_full and (entry.parent == ROOT or (setup, entry.parent) in self.files):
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
                self.check_memory()
            case persistence.Delete(setup=setup, keys=keys):
                for key in keys:
                    self.files.pop((setup, key), None)

    def tick(self, steps=None):
        """Each party takes a turn of random length."""
        self.now += 0.05
        self._admit()
        for each in list(self.runners.values()):
            if self.runners.get(each.index) is each:
                self._turn_of(each, self.random.choice([0, 1, 2, 40]) if steps is None else steps)
        for _ in range(self.random.choice([0, 2, 100]) * self.disk_works):
            if self.disk_orders:
                self._serve_disk(self.disk_orders.popleft())
            if self.disk_news:
                self.core.from_disk(self.disk_news.popleft())
                self._settle_core(surely=False)
        self.core.due = True
        self._settle_core()

    def _turn_of(self, each, steps):
        if each.up_at is not None:
            if self.now < each.up_at:
                return
            if each.model in self.damaged:
                self.to_supervisor(control.StopModel(model=each.model))
                self.core.model_failed(each.model, "damaged")
                return
            each.hello()
        each.run(steps)
        each.reports.append(each.reading())
        for _ in range(self.random.choice([1, 5, 1000, 1000])):
            if each.reports and self.runners.get(each.index) is each:
                self.core.from_runner(each.index, each.reports.popleft())
                self._settle_core(surely=False)

    def run_for(self, seconds, steps=None):
        end = self.now + seconds
        self.run_until(lambda: self.now >= end, steps)

    def run_until(self, condition, steps=None):
        for _ in range(5000):
            if condition():
                return
            self.tick(steps)
        raise AssertionError(f"stuck: {self.status()}")

    def _quiet(self):
        busy = self.waiting or not self.core.flushed
        busy = busy or any(
            it.commands or it.reports or it.arriving or it.up_at is not None for it in self.runners.values()
        )
        return not (busy or self.disk_orders or self.disk_news)

    def settle(self):
        self.run_until(self._quiet)
        # A refused request pins its prefix, and spares its model, until the round after.
        self.core.schedule()
        self.run_until(self._quiet)
