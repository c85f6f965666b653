"""Sends a CPU server more work than its memory holds, and watches its runner from outside.

    python -m ops.memory_pressure

Ten requests of 2,500 tokens, at 32 KiB of KV a token, need 780 MiB. The budget is 600 MiB, Python included.
It exits 1 if a reply differs from its unpressured text, the runner restarts or passes the budget, or a prompt that
can never run gets the wrong refusal.
"""

import sys
import tempfile
import time
from pathlib import Path

from tests.support.pressure import MIB, completion, heavy_model, resident_sizes
from tests.support.server import Server
from tests.support.streams import in_background, stream

BUDGET = 600 * MIB
REQUESTS = [completion(2500, seed, reply=64) for seed in range(10)]
REFUSALS = {40_000: 503, 70_000: 400}


def check(holds: bool, what: str) -> bool:
    print("ok  " if holds else "FAIL", what, flush=True)
    return holds


def refused(server: Server, tokens: int, status: int) -> bool:
    started = time.monotonic()
    response = server.http.post("/v1/completions", json=completion(tokens, seed=0))
    seconds = time.monotonic() - started
    return check(response.status_code == status, f"{tokens:,} tokens: {response.status_code} in {seconds:.2f} s")


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        with Server(heavy_model(), "--prompt-cache", 0, "--disk-cache", 0, home=Path(scratch, "calm")) as server:
            calm = [stream(server, body) for body in REQUESTS]
        flags = "--memory-budget", BUDGET, "--context", 60_000
        with Server(heavy_model(), *flags, home=Path(scratch, "pressed")) as server:
            results = [refused(server, tokens, status) for tokens, status in REFUSALS.items()]
            with resident_sizes(server.actor("runner")["pid"]) as sizes:
                # The second round meets a RAM tier that is full of the first, and loads the rest from disk.
                for name in ("cold", "cached"):
                    same = sum(
                        it.result() == text for it, text in zip(in_background(server, REQUESTS), calm, strict=True)
                    )
                    results.append(check(same == len(calm), f"{name}: {same} of {len(calm)} replies are unchanged"))
            restarts = server.actor("runner")["restarts"]
            results.append(check(restarts == 0, f"{restarts} restarts"))
            results.append(check(max(sizes) <= BUDGET, f"peak {max(sizes) / MIB:.0f} MiB in {len(sizes):,} samples"))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
