"""What a whole round of drafts and their check costs, in plain steps: a runner's engine with no server around it.

python -m ops.benchmark.speculation.rounds MODEL_FOLDER DRAFTER_FOLDER [--depths 1 2 3] [--streams 1 8]
"""

import argparse
import time
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import mkdtemp
from unittest.mock import patch

from lungfish.engine.backends import select_backend
from lungfish.engine.speculation.payoff import Choice, Payoff
from lungfish.logs import configure_logging
from lungfish.messages.job import Job, Sampling
from lungfish.messages.runner import Lease, Plan, Release, Start
from lungfish.settings import DraftSpec, ModelSpec, Settings
from lungfish.tokens import pack

_WARM_UP = 5  # Steps.
_SLACK = 2**32  # As an idle server's ledger leaves.
_attempts = count()


def step_seconds(engine, streams: int, depth: int, context: int, steps: int) -> float:
    """The mean time of a step in which each stream drafts that deep, with all the host's work between two steps."""
    until = context + (_WARM_UP + steps + 2) * (depth + 1)
    attempts = [next(_attempts) for _ in range(streams)]
    for attempt in attempts:
        prompt = pack(100 + (7 * position + 13 * attempt) % 1000 for position in range(context))
        greedy = Sampling(seed=0, temperature=0)
        job = Job(id="", model="", prompt=prompt, max_tokens=until, stop_tokens=frozenset(), sampling=greedy)
        engine.obey(Start(attempt=attempt, job=job, reply=b"", restore=(), take=frozenset()))

    def lease(until: int) -> None:
        leases = tuple(Lease(attempt=attempt, until=until, reserved=until, chunk=2048) for attempt in attempts)
        engine.obey(Plan(leases=leases, slack=_SLACK))

    lease(context - 1)
    while engine.loop.busy:
        engine.loop.step()
    lease(until)
    choice = Choice((0,) * streams, (depth,) * streams, (1 + depth,) * streams) if depth else None
    choose = Payoff.choose

    def fixed(*arguments) -> Choice | None:
        choose(*arguments)  # Its time is part of a step.
        return choice

    with patch.object(Payoff, "choose", fixed):
        for _ in range(_WARM_UP):
            engine.loop.step()
        began = time.perf_counter()
        for _ in range(steps):
            engine.loop.step()
        seconds = time.perf_counter() - began
    for attempt in attempts:
        engine.obey(Release(attempt=attempt, keep=()))
    return seconds / steps


def load_engine(model: Path, drafter: Path, home: Path):
    spec = ModelSpec(name=model.name, path=model, draft=DraftSpec(name=drafter.name, path=drafter))
    settings = Settings(model=spec, home=home)
    configure_logging(settings, "rounds")
    backend = select_backend(settings)
    from lungfish.engine.commands import Engine
    from lungfish.engine.loading import prepare
    from lungfish.engine.speculation.loading import load_drafter

    engine = Engine(load_drafter(prepare(spec, settings, backend)), speculation=True)
    engine.connect(lambda report: None)
    return engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("drafter", type=Path)
    parser.add_argument("--depths", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--streams", type=int, nargs="+", default=[1])
    parser.add_argument("--context", type=int, default=500)
    parser.add_argument("--steps", type=int, default=100, help="in each attempt")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--home", type=Path, help="keeps compiled kernels")
    arguments = parser.parse_args()
    engine = load_engine(arguments.model, arguments.drafter, arguments.home or Path(mkdtemp()))
    print("| streams | drafts | a step (ms) | in plain steps |\n|--:|--:|--:|--:|")
    for streams in arguments.streams:
        depths = [0, *arguments.depths]
        attempts = [
            [step_seconds(engine, streams, depth, arguments.context, arguments.steps) for depth in depths]
            for _ in range(arguments.repeats)
        ]
        for number, depth in enumerate(depths):
            seconds, ratio = median(it[number] for it in attempts), median(it[number] / it[0] for it in attempts)
            print(f"| {streams} | {depth} | {1000 * seconds:.2f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
