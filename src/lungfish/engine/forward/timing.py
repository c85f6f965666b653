"""Times two ways of decoding against each other, on the device and the weights at hand."""

import time
from collections.abc import Callable

import mlx.core as mx

from lungfish.engine.forward.batch import Batch, Forward, Row
from lungfish.engine.state import Layout
from lungfish.messages.entry import BLOCK

_STREAMS = 4
_COPIES = 4  # Of a sequence's state: its own, one in a stack, and those of two steps in flight.
_ROUNDS = 3
_MOST_STEPS = 8
_ROUND_SECONDS = 0.2
_NOISE = 0.97  # A speed-up over this is no loss.


def speed_ups(
    ours: Forward, theirs: Forward, layout: Layout, pipelined: bool, limit: int, room: int
) -> dict[str, float]:
    """How many times as fast `ours` is, for one stream and for a few. They keep within `limit` tokens and `room` bytes.

    The two take turns and each counts its best round, so that neither compiling nor a busy moment decides.
    """
    sizes = [layer.size() for layer in layout.new_state().layers]
    affordable = room // (_COPIES * sum(size.fixed + BLOCK * size.per_token for size in sizes))
    found = {}
    for streams in sorted({1, max(1, min(_STREAMS, affordable))}):
        rounds = [
            [_step_seconds(it, layout, streams, pipelined, limit) for it in (ours, theirs)] for _ in range(_ROUNDS)
        ]
        our_best, their_best = map(min, zip(*rounds, strict=True))
        found[f"batch of {streams}"] = round(their_best / our_best, 2)
    return found


def loses(found: dict[str, float]) -> bool:
    return any(speed_up < _NOISE for speed_up in found.values())


def _step_seconds(forward: Forward, layout: Layout, streams: int, pipelined: bool, limit: int) -> float:
    rows = [Row(layout.new_state(), 1) for _ in range(streams)]
    for number, row in enumerate(rows):
        row.state.invent(min(BLOCK, limit) // 4 + number)  # Real sequences differ in length.
    evaluate: Callable[..., None] = mx.async_eval if pipelined else mx.eval

    def step(tokens: mx.array) -> mx.array:
        output = forward(Batch(tokens, rows))
        assert output.logits is not None
        drawn = mx.argmax(output.logits, axis=1)
        evaluate(drawn, output.state)
        for row in rows:
            row.state.commit(1)
        mx.eval(tokens)
        return drawn

    tokens = step(mx.arange(streams, dtype=mx.uint32))  # It stacks the state, which later steps do not.
    mx.eval(tokens)
    steps, began = 0, time.perf_counter()
    while steps < _MOST_STEPS and time.perf_counter() - began < _ROUND_SECONDS:
        tokens = step(tokens)
        steps += 1
    mx.eval(tokens)
    seconds = time.perf_counter() - began
    forward.separate()
    return seconds / steps
