"""Whether finding a prompt in the cache's index slows down as the index grows. No server takes part."""

import random
import time

from lungfish.cache.chain import Chain
from lungfish.cache.index import Tier, end_of, match
from lungfish.tokens import pack
from ops.benchmark.client import Failed
from ops.benchmark.report import Report
from ops.benchmark.scenarios import LONG_PROMPT, Metric

SIZES = (2_000, 20_000)
SYSTEM_PROMPT = 1000  # Shared by every conversation, as one client's is.
LOOKUPS = 100


def measure_lookup(repeats: int, report: Report) -> None:
    indexes = {size: _index(size) for size in SIZES}
    for _ in range(repeats):
        for size, (tier, prompts) in indexes.items():
            began = time.perf_counter()
            found = {end_of(match(Chain(prompt), [tier], anywhere=True)) for prompt in prompts}
            seconds = (time.perf_counter() - began) / len(prompts)
            if found != {LONG_PROMPT}:
                report.fail("lookup", Failed(f"it found {found} tokens of {LONG_PROMPT}"))
                return
            report.add(
                "Lungfish", Metric(f"index lookup among {size:,} entries, hashing included", "µs"), seconds * 1e6
            )


def _index(size: int) -> tuple[Tier, list[bytes]]:
    """An index of conversations, and the next turns of some of them."""
    chance = random.Random(0)

    def tokens(count: int) -> bytes:
        return pack(chance.choices(range(50_000), k=count))

    tier, system, turns = Tier(), tokens(SYSTEM_PROMPT), []
    while len(tier) < size:
        conversation = system + tokens(LONG_PROMPT - SYSTEM_PROMPT)
        chain = Chain(conversation)
        for entry in (*chain.blocks, chain.checkpoint(LONG_PROMPT)):
            tier.add(entry)
        turns.append(conversation + tokens(50))
    return tier, chance.choices(turns, k=LOOKUPS)
