"""The size of chunks, against models of what each kind of layer costs.

The figures are made up, in the range of a mid-sized Mac. None was measured.
"""

import random

import pytest

from lungfish.memory.chunks import MAX_CHUNK
from lungfish.messages.runner import Chunk
from lungfish.scheduling.chunk_time import ChunkTime, Timing, fit_chunk_time
from lungfish.scheduling.rates import Rates
from tests.support.simulation import Simulation, text

LONG = 100_000


def pairs(tokens, context):
    return tokens * (context + tokens / 2)


def full_attention(tokens, context):
    return 0.02 + 2e-3 * tokens + 1.2e-7 * pairs(tokens, context)


def windowed(tokens, context):
    return 0.02 + 2e-3 * tokens + 1.2e-7 * tokens * min(context + tokens / 2, 1024)


def recurrent(tokens, _context):
    return 0.03 + 3e-3 * tokens


def latent(tokens, context):
    """Every chunk expands the whole cache, as in the families that mlx-lm is not patched for."""
    return 0.06 + 6.8e-5 * (context + tokens) + 2.5e-3 * tokens + 1.3e-7 * pairs(tokens, context)


def experts(tokens, context):
    """A chunk reads each expert that any of its tokens chose, 8 of 256."""
    return 0.01 + 0.3 * (1 - (1 - 8 / 256) ** tokens) + 8e-4 * tokens + 4e-8 * pairs(tokens, context)


LAYERS = [full_attention, windowed, recurrent, latent, experts]


def prefill(rates, cost, start, end, beside_streams=False, seed=0):
    """Each chunk's size, context and true cost. What the rule is told is off by up to a tenth."""
    chance, chunks = random.Random(seed), []
    while start < end:
        tokens = min(rates.chunk(start, beside_streams), end - start)
        chunks.append(Timing(tokens, start, cost(tokens, start)))
        start += tokens
        seconds = chunks[-1].seconds * chance.uniform(0.9, 1.1)
        rates.prefilled(Chunk(tokens=tokens, context=start, seconds=seconds, peak=0))
    return chunks


def least_seconds(cost, start, end):
    return sum(cost(min(MAX_CHUNK, end - at), at) for at in range(start, end, MAX_CHUNK))


def total(chunks):
    return sum(chunk.seconds for chunk in chunks)


@pytest.mark.parametrize("cost", LAYERS)
@pytest.mark.parametrize(("beside_streams", "target", "slowdown"), [(False, 2.0, 1.4), (True, 0.4, 3)])
def test_a_long_prompt_is_computed_in_short_steps_without_much_waste(cost, beside_streams, target, slowdown):
    chunks = prefill(Rates(), cost, 0, LONG, beside_streams)
    assert total(chunks) <= slowdown * least_seconds(cost, 0, LONG)
    # No chunk can be quicker than the smallest.
    overruns = sorted(
        each.seconds / max(target, (2 if beside_streams else 4) * cost(32, each.context)) for each in chunks
    )
    assert overruns[len(overruns) * 9 // 10] <= 1.2
    assert overruns[-1] <= 2.5


@pytest.mark.parametrize("cost", LAYERS)
@pytest.mark.parametrize("before", ["a short prompt", "a restart", "nothing"])
def test_a_long_cache_hit_starts_with_a_small_chunk_and_soon_finds_its_size(cost, before):
    rates = Rates()
    if before == "a short prompt":
        prefill(rates, cost, 0, 3000)
    elif before == "a restart":
        rates.recall(512 / cost(512, 0))
    chunks = prefill(rates, cost, LONG, LONG + 20_000)
    assert chunks[0].seconds <= max(2.0, 1.5 * cost(32, LONG))
    assert total(chunks) <= 1.6 * least_seconds(cost, LONG, LONG + 20_000)


def test_a_fast_device_gets_the_largest_chunks_at_once_and_keeps_them():
    chunks = prefill(Rates(), lambda *chunk: full_attention(*chunk) / 100, 0, LONG)
    assert {chunk.tokens for chunk in chunks[1:-1]} == {MAX_CHUNK}


@pytest.mark.parametrize("compiles_at", [0, 256, 2048])
def test_a_chunk_that_waited_for_a_kernel_to_compile_is_soon_forgotten(compiles_at):
    waits = [100.0]

    def cost(tokens, context):
        return recurrent(tokens, context) / 10 + (waits.pop() if waits and context >= compiles_at else 0)

    chunks = prefill(Rates(), cost, 0, 20_000)
    assert not waits
    assert {chunk.tokens for chunk in chunks[6:-1]} == {MAX_CHUNK}


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1)])
def test_chunks_follow_a_device_that_changes_speed(before, after):
    rates = Rates()
    prefill(rates, lambda *chunk: before * recurrent(*chunk), 0, 20_000)
    chunks = prefill(rates, lambda *chunk: after * recurrent(*chunk), 20_000, 30_000)
    assert all(0.5 < chunk.seconds <= 2.0 for chunk in chunks[8:-1])


def test_a_chunk_that_several_prompts_shared_says_nothing_of_the_longest():
    rates = Rates()
    prefill(rates, full_attention, 0, 3000)
    before = rates.chunk(LONG, beside_streams=False)
    rates.prefilled(Chunk(tokens=2048, context=LONG, seconds=full_attention(2048, 0), peak=0, prompts=2))
    assert rates.chunk(LONG, beside_streams=False) == before


def test_a_fit_finds_all_four_costs():
    true = ChunkTime(fixed=0.1, fixed_per_context=5e-5, per_token=2e-3, per_pair=1e-7)
    timings = [Timing(tokens, at, true.seconds(tokens, at)) for tokens in (64, 512) for at in (0, 50_000)]
    assert fit_chunk_time(timings, [1] * 4) == pytest.approx(true, rel=0.01)


def test_the_scheduler_sizes_a_chunk_for_the_context_that_was_cached():
    world, seconds = Simulation(disk_cache=0), []
    world.ask(text(40_000))
    world.restart_scheduler()

    def timed(tokens, end):
        seconds.append(full_attention(tokens, end - tokens))
        return seconds[-1]

    world.chunk_seconds = timed
    world.ask(text(2000, seed=1))
    assert world.ask(text(40_000) + text(3000, seed=2)).cached >= 39_000
    assert max(seconds) < 2.5
