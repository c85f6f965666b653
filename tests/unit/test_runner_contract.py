"""One script for the real runner and the simulated one, so that what the scheduler's tests show holds for both."""

from typing import get_args

import pytest

from lungfish.cache.chain import Chain
from lungfish.engine.commands import Engine
from lungfish.engine.state import State
from lungfish.messages.constraints import Constraints
from lungfish.messages.job import Job, Sampling
from lungfish.messages.runner import (
    Command,
    Drop,
    DropShared,
    Faulted,
    Forget,
    Freed,
    Halt,
    Halted,
    Hello,
    Keep,
    Lease,
    Loaded,
    Missed,
    Plan,
    Reading,
    Release,
    Report,
    Save,
    Start,
    Stepped,
    Sync,
)
from lungfish.tokens import pack, unpack
from tests.support.engine import prepared, text
from tests.support.models import EOS, tiny_model
from tests.support.simulated_runner import Runner
from tests.support.simulation import Simulation

PROMPT = text(300)
LENGTH = 20


class Real:
    def __init__(self, reuse):
        self.reports, self.saved = [], []
        self._engine = Engine(prepared(tiny_model("llama" if reuse == "anywhere" else "qwen3_5")), speculation=False)
        self._engine.save_to(self.saved.append)
        self.obey, self.admit, self.reading = self._engine.obey, self._engine.admit, self._engine.reading

    def connect(self):
        self._engine.disconnect()
        self._engine.connect(self.reports.append)

    def run(self):
        while self._engine.loop.busy:
            self._engine.loop.step()

    def run_out_of_memory(self):
        def refuse(*_args, **_options):
            raise MemoryError

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(State, "begin", refuse)
            self.run()


class Simulated:
    def __init__(self, reuse):
        world = Simulation(reuse=reuse)
        world.faulted = True  # Otherwise it takes a command about state that is gone for the scheduler's mistake.
        self._runner = runner = Runner(world, 1, "a")
        self.reports, self.saved = runner.reports, world.disk_orders
        self.obey, self.reading, self.connect = runner.obey, runner.reading, runner.hello
        self.run_out_of_memory = runner.run_out_of_memory

    def admit(self, saved):
        self._runner.arriving.append(saved[1:])
        self._runner.admit()

    def run(self):
        self._runner.run(steps=1000)


class Script:
    """Sends commands, lets the runner go as far as it may, and gives all that it reported but its steps."""

    def __init__(self, runner):
        self.runner = runner
        self.replies, self.computed, self.prefilled, self.seen = {}, {}, 0, set()

    def send(self, *commands, then=None):
        for command in commands:
            self.seen.add(type(command))
            self.runner.obey(command)
        (then or self.runner.run)()
        reports = list(self.runner.reports)
        self.runner.reports.clear()
        self.seen.update(map(type, reports))
        for step in (report for report in reports if isinstance(report, Stepped)):
            self._follow(step)
        return [report for report in reports if not isinstance(report, Stepped)]

    def _follow(self, step):
        if step.chunk:
            assert step.chunk.tokens <= 128
            self.prefilled += step.chunk.tokens
        for advance in step.advances:
            reply = self.replies[advance.attempt]
            assert not advance.tokens or advance.position == len(reply)
            reply += unpack(advance.tokens)
            self.computed[advance.attempt] = advance.computed

    def start(self, attempt, reply=(), restore=(), take=(), grammar=None):
        self.replies[attempt], self.prefilled = list(reply), 0
        sampling = Sampling(seed=0, temperature=0)
        job = Job(id="r", model="a", prompt=pack(PROMPT), max_tokens=LENGTH, stop_tokens=(EOS,), sampling=sampling)
        job = job.model_copy(update={"constraints": Constraints(grammar=grammar)})
        return self.send(Start(attempt=attempt, job=job, reply=pack(reply), restore=keys(restore), take=keys(take)))

    def lease(self, attempt, until, snapshots=(), then=None):
        lease = Lease(attempt=attempt, until=until, reserved=512, chunk=128, snapshots=snapshots)
        return self.send(Plan(leases=(lease,)), then=then)

    def holds(self):
        """What it tells a new scheduler."""
        [hello] = self.send(then=self.runner.connect)
        assert isinstance(hello, Hello)
        return set(hello.held), {parked.attempt: unpack(parked.tokens) for parked in hello.parked}


def keys(entries):
    return tuple(entry.key for entry in entries)


@pytest.mark.parametrize("reuse", ["anywhere", "checkpoints"])
@pytest.mark.parametrize("kind", [Real, Simulated])
def test_a_runner_keeps_to_the_protocol(kind, reuse):
    script = Script(runner := kind(reuse))
    prompt = Chain(pack(PROMPT))
    [block], early, late = prompt.blocks, prompt.checkpoint(270), prompt.checkpoint(290)
    assert script.holds() == (set(), {})

    # A sequence goes exactly as far as its lease. Computing its last known token gives the next.
    assert (script.start(1), script.computed) == ([], {})
    for until, tokens in ((200, 0), (299, 0), (300, 1), (305, 6)):
        assert script.lease(1, until, snapshots=(270, 290)) == []
        assert (script.computed[1], len(script.replies[1])) == (until, tokens)

    # Entries are kept and saved from a running sequence, but not from a snapshot that was given up.
    assert script.send(Keep(attempt=1, entries=(early,)), Save(entry=block, attempt=1), Save(entry=early)) == []
    assert script.send(Forget(attempt=1, position=290), Sync()) == [Freed()]
    if reuse == "checkpoints" and kind is Real:
        assert script.send(Keep(attempt=1, entries=(late,))) == [Missed(keys=keys([late]))]
    elif reuse == "checkpoints":
        with pytest.raises(AssertionError):  # The simulation fails a scheduler that asks for it.
            script.send(Keep(attempt=1, entries=(late,)))

    # A halt is answered once, and reports come in the order of their commands.
    assert script.send(Halt(attempt=1), Sync(), Halt(attempt=1)) == [Halted(attempt=1, computed=305), Freed()]
    assert (script.lease(1, 400), script.computed[1]) == ([], 305)
    sent = script.replies[1]
    end = Chain(pack(PROMPT + sent)).checkpoint(305)
    assert script.send(Release(attempt=1, keep=(block, end))) == []
    assert script.holds() == ({block, early, end}, {})

    # A resumed reply computes nothing twice, takes what it was told to, and halts by itself at its end.
    assert script.start(2, sent, restore=(block, end), take=(end,)) == []
    assert script.lease(2, 400) == [Halted(attempt=2, computed=len(PROMPT) + LENGTH - 1)]
    whole = script.replies[2]
    assert (len(whole), script.prefilled) == (LENGTH, 0)
    assert script.send(Release(attempt=2, keep=())) == []
    assert script.holds() == ({block, early}, {})

    # State that is gone is a miss, and the reply is the same.
    assert script.send(Drop(keys=keys([block, early])), Save(entry=block)) == [Missed(keys=keys([block]))]
    assert script.start(3, restore=(block, early)) == [Missed(keys=keys([block, early]))]
    assert (script.lease(3, 299), script.prefilled) == ([], 299)
    assert (script.lease(3, 302), script.replies[3]) == ([], whole[:3])

    # A new scheduler finds the sequence parked.
    assert script.holds() == (set(), {3: PROMPT + whole[:2]})
    assert (script.lease(3, 400), script.computed[3]) == ([], 302)
    assert script.send(Release(attempt=3, keep=())) == []

    # What was saved can be loaded.
    for entry, saved in zip((block, early), runner.saved, strict=True):
        assert script.send(then=lambda saved=saved: runner.admit(saved)) == [Loaded(entry=entry, usable=True)]
    assert script.start(4, restore=(block, early)) == []
    assert (script.lease(4, 299), script.prefilled) == ([], 29)

    # After a fault the sequence is gone, and so are commands that crossed the news.
    [fault] = script.lease(4, 400, then=runner.run_out_of_memory)
    assert (type(fault), fault.attempts, fault.cause) == (Faulted, (4,), "memory")
    crossed = Halt(attempt=4), Forget(attempt=4, position=290), Keep(attempt=4, entries=(late,))
    assert script.send(*crossed) == [Missed(keys=keys([late]))]
    assert script.holds() == ({block, early}, {})

    # The tables of grammars outlive their sequence and its scheduler, until they are dropped.
    assert script.start(5, grammar="start: /.+/") == []
    assert script.send(Halt(attempt=5), Release(attempt=5, keep=())) == [Halted(attempt=5, computed=0)]
    assert [hello.shared for hello in script.send(then=runner.connect)] == [{"tables"}]
    assert [hello.shared for hello in script.send(DropShared(names={"tables"}), then=runner.connect)] == [set()]

    assert isinstance(runner.reading(), Reading)
    assert script.seen | {Reading} == {*get_args(Command), *get_args(Report)}, "a new message needs a part here"
