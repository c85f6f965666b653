"""One rank of a split model in a process of its own: `python -m tests.support.rank ORDER`, which prints JSON."""

import json
import sys
from contextlib import redirect_stdout

from lungfish.engine.backends import select_backend
from lungfish.messages.shard import Shard
from lungfish.settings import ModelSpec, Settings


def run(spec, shard, home, prompts, sampling):
    spec, shard = ModelSpec(**spec), Shard(**shard)
    settings = Settings(model=spec, home=home)
    backend = select_backend(settings)

    import mlx.core as mx

    from lungfish.engine.commands import Engine
    from lungfish.engine.ranks import loading
    from lungfish.engine.ranks.lockstep import Lockstep
    from lungfish.messages.job import Job, Sampling
    from lungfish.messages.runner import Halted, Lease, Plan, Start, Stepped
    from lungfish.tokens import pack, unpack

    memory = {}
    tune = backend.tune

    def measure_and_tune(model, room):
        memory.update(loaded=mx.get_active_memory(), peak=mx.get_peak_memory())
        tune(model, room)

    backend.tune = measure_and_tune
    loaded = loading.prepare_rank(spec, shard, settings, backend, restarted=False)
    loaded.backend.report_seconds = 0  # Each rank would otherwise group its steps by its own clock.
    engine, reports = Engine(loaded, speculation=False), []
    engine.connect(reports.append)
    lockstep = Lockstep(engine, loaded.ranks)

    # Each rank has its own seed, so their replies agree only if they take the first rank's tokens.
    terms = {"id": "r", "model": "m", "max_tokens": 16, "stop_tokens": ()}
    terms["sampling"] = Sampling(seed=1 + shard.rank, **sampling)
    commands, leases = [], []
    for attempt, prompt in enumerate(prompts):
        leases.append(Lease(attempt=attempt, until=10**3, chunk=32))
        commands.append(Start(attempt=attempt, job=Job(prompt=pack(prompt), **terms), reply=b"", restore=(), take=()))
        commands.append(Plan(leases=leases))
    # Commands reach each rank at another pace.
    while commands or lockstep.busy:
        for command in commands[: 1 + 2 * shard.rank]:
            lockstep.obey(command)
        del commands[: 1 + 2 * shard.rank]
        lockstep.step()

    advances = [advance for report in reports if isinstance(report, Stepped) for advance in report.advances]
    assert sum(isinstance(report, Halted) for report in reports) == len(prompts)
    return memory | {
        "replies": [unpack(b"".join(it.tokens for it in advances if it.attempt == n)) for n in range(len(prompts))],
        "advances": [(advance.attempt, advance.computed) for advance in advances],
        "steps": loaded.forward.steps,
        "setup": loaded.setup,
    }


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = run(**json.loads(sys.argv[1]))
    print(json.dumps(result))
