"""A pooling request in the scheduler, and its answer when it is slow."""

import json
import struct

import pytest
import trio
import trio.testing

from lungfish.api.pooling import EmbeddingsBody, pooled_answer
from lungfish.api.writer import KEEP_ALIVE, STATUS_PATIENCE
from lungfish.front.pooling import Pooled
from lungfish.memory.capacity import longest_context
from lungfish.messages.footprint import Footprint, InputCosts
from lungfish.messages.job import Inputs, Job, Sampling
from lungfish.scheduling.requests import Request
from lungfish.scheduling.sequence import Sequence
from lungfish.tokens import pack

FOOTPRINT = Footprint(weights=1000, kv_per_token=0, inputs=InputCosts(width=4, per_token=10, per_pair=1))


def test_memory_bounds_the_length_of_one_input():
    assert longest_context(FOOTPRINT, budget=1000 + 100 * 110, limit=512) == 100


def test_a_chunk_is_timed_by_the_context_within_one_input():
    inputs = Inputs(lengths=(500, 300), second_segments=(0, 0))
    ends = {"max_tokens": 1, "stop_tokens": frozenset()}
    job = Job(id="", model="", prompt=pack(range(800)), inputs=inputs, sampling=Sampling(seed=0), **ends)
    sequences = [Sequence(Request(job, 0), 1, FOOTPRINT, computed, 800, set(), False) for computed in (499, 500, 520)]
    assert [sequence.context for sequence in sequences] == [499, 0, 20]


def answer_after(seconds, outcome):
    async def pool():
        await trio.sleep(seconds)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def read():
        async with trio.open_nursery() as nursery:
            try:
                pieces = await pooled_answer(EmbeddingsBody.parse({"input": "a"}), pool, nursery, ConnectionError)
                return b"".join([piece async for piece in pieces])
            except Exception as error:
                return error

    return trio.run(read, clock=trio.testing.MockClock(autojump_threshold=0))


@pytest.mark.parametrize("late", [False, True])
def test_a_late_answer_keeps_its_connection_alive_and_breaks_it_to_fail(late):
    seconds = STATUS_PATIENCE + 2.5 * KEEP_ALIVE if late else STATUS_PATIENCE - 1
    answer = answer_after(seconds, Pooled("id", "m", [struct.pack("<f", 0.5)], tokens=1))
    assert answer.startswith(b"  {" if late else b"{")
    assert json.loads(answer)["data"][0]["embedding"] == [0.5]
    assert type(answer_after(seconds, KeyError())) is (ConnectionError if late else KeyError)
