"""What is measured. A scenario makes one attempt on a running server, and returns a value for each of its metrics."""

import json
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median

from ops.benchmark.client import EndedEarly, Failed, Stream, decode_rate, wait_until
from ops.benchmark.servers import BareLoop, Lungfish, Server
from ops.benchmark.texts import Texts, copied_share

SHORT_PROMPT = 16
LONG_PROMPT = 4000
EDITED_FILE = 400
TURNS = 20
PAIRS = 20
DEEP_REPLIES = 4  # After a very long prompt, a reply is this many times as long.
CHANCE_PREFIX = 8  # Tokens with which two passages may happen to begin alike.
ARRIVAL_GAP = 0.005  # Seconds. A connection that finds a small backlog full is held up for a second.
MIB = 2**20
SAMPLING = {"temperature": 0.6, "top_k": 20}  # As Qwen's own settings have it.


@dataclass(frozen=True)
class Sizes:
    """In tokens."""

    prefill: int
    new_length: int
    reply: int
    intruder: int
    first_request: int
    very_long: int
    system: int
    turn: int


CPU_SIZES = Sizes(
    prefill=512, new_length=100, reply=64, intruder=2000, first_request=2000, very_long=4000, system=600, turn=80
)
GPU_SIZES = Sizes(
    prefill=2048, new_length=700, reply=128, intruder=8000, first_request=12000, very_long=32000, system=4000, turn=400
)


@dataclass(frozen=True)
class Metric:
    label: str
    unit: str

    @property
    def more_is_better(self) -> bool:
        return self.unit.endswith("/s")


@dataclass(frozen=True)
class Attempt:
    server: Server
    texts: Texts
    sizes: Sizes
    number: int


Values = dict[Metric, float]
START = Metric("start to first answer", "s")
FIRST_START = Metric("first start to first answer, with nothing compiled", "s")


def prefill(a: Attempt) -> Values:
    stream = _cold(a.server.stream(a.texts.prose(a.sizes.prefill), 1))
    rate = (stream.usage["prompt_tokens"] - stream.cached_tokens) / stream.first_token_seconds
    return {Metric(f"prefill, {a.sizes.prefill:,} tokens", "tok/s"): rate}


def first_token(a: Attempt) -> Values:
    length = a.sizes.new_length * (100 + 13 * a.number) // 100
    seconds = _cold(a.server.stream(a.texts.prose(length), 1)).first_token_seconds
    return {Metric(f"first token, new lengths from {a.sizes.new_length:,}", "ms"): seconds * 1000}


def first_request(a: Attempt) -> Values:
    """As long as the one with which Claude Code opens."""
    seconds = _cold(a.server.stream(a.texts.code(a.sizes.first_request), 1)).first_token_seconds
    return {Metric(f"first token, {a.sizes.first_request:,} tokens", "s"): seconds}


def deep(a: Attempt) -> Values:
    stream = a.server.stream(a.texts.code(a.sizes.very_long), DEEP_REPLIES * a.sizes.reply)
    return {Metric(f"decode after {a.sizes.very_long:,} tokens, 1 stream", "tok/s"): decode_rate([stream])}


def decode(count: int, a: Attempt, sampled: bool = False) -> Values:
    return {decode_metric(count, sampled): decode_rate(short_streams(count, a, sampled))}


def short_streams(count: int, a: Attempt, sampled: bool = False) -> list[Stream]:
    streams = []
    for prompt in a.texts.openings(count, SHORT_PROMPT):
        streams.append(a.server.stream(prompt, a.sizes.reply, **(SAMPLING if sampled else {})))
        time.sleep(ARRIVAL_GAP)
    return streams


def decode_metric(count: int, sampled: bool = False) -> Metric:
    streams = "1 stream" if count == 1 else f"{count} streams"
    return Metric(f"decode, {streams}" + ", sampled" * sampled, "tok/s")


def overhead(a: Attempt) -> Values:
    """The server and the bare loop take turns, so that a host whose speed drifts treats both alike."""
    values = {}
    with BareLoop(a.server.bench, SHORT_PROMPT, a.sizes.reply) as bare:
        for count in (1, 8):
            shares = []
            for _ in range(PAIRS):
                with suppress(EndedEarly):
                    served = decode(count, a)[decode_metric(count)]
                    a.server.settle()
                    with a.server.frozen():
                        shares.append(served / bare.rate(count))
            if not shares:
                raise EndedEarly("every reply ended early")
            values[Metric(f"{decode_metric(count).label}, against the bare loop", "%")] = 100 * median(shares)
    return values


def edit(a: Attempt) -> Values:
    source = a.texts.code(EDITED_FILE)
    opening = "\n".join(source.splitlines()[:3]).replace("self", "this")
    prompt = f"Before:\n```python\n{source}\n```\n\nAfter renaming `self` to `this`:\n```python\n{opening}"
    stream = a.server.stream(prompt, EDITED_FILE // 2)
    return {
        Metric("decode, an edit", "tok/s"): decode_rate([stream]),
        Metric("share of the edit that copies its prompt", "%"): 100 * copied_share(prompt, stream.text),
    }


def long_prompt(a: Attempt) -> Values:
    stream = _cold(a.server.stream(a.texts.prose(LONG_PROMPT), 2 * a.sizes.reply, **_endless(a.server)))
    return {
        Metric(f"first token, {LONG_PROMPT:,} tokens, cold", "ms"): stream.first_token_seconds * 1000,
        Metric(f"decode after {LONG_PROMPT:,} tokens", "tok/s"): decode_rate([stream]),
    }


def mixed(a: Attempt) -> Values:
    shorts = [a.texts.prose(SHORT_PROMPT) for _ in range(3)]
    idle = a.server.memory.sample()
    streams = [a.server.stream(a.texts.code(a.sizes.very_long), a.sizes.reply, **_endless(a.server))]
    streams[0].wait_for_pieces(1)
    streams += [a.server.stream(prompt, a.sizes.reply) for prompt in shorts]
    label = f"one stream of {a.sizes.very_long:,} tokens and three short"
    values = {Metric(f"decode, {label}", "tok/s"): decode_rate(streams)}
    if a.number == 0:  # Later attempts reuse memory that the server has kept.
        values[Metric(f"memory added by {label}", "MiB")] = a.server.memory.growth_since(idle) / MIB
    return values


def gap(a: Attempt) -> Values:
    prompts = a.texts.prose(SHORT_PROMPT), a.texts.prose(a.sizes.intruder)
    running = a.server.stream(prompts[0], LONG_PROMPT, **_endless(a.server))
    running.wait_for_pieces(4)
    intruder = _cold(a.server.stream(prompts[1], 1))
    running.wait_for_pieces(len(running.times) + 1)
    running.drop()
    label = f"longest gap in a stream while {a.sizes.intruder:,} tokens arrive"
    return {Metric(label, "ms"): running.longest_gap(intruder.sent) * 1000}


def agent(restarts: bool, a: Attempt) -> Values:
    """Each turn adds the last reply and a piece of a file. The time that the server is down is not counted."""
    messages = [{"role": "system", "content": a.texts.prose(a.sizes.system)}]
    seconds, written = 0.0, _written(a.server)
    for turn in range(TURNS):
        if restarts and turn == TURNS // 2:
            a.server.restart()
        messages.append({"role": "user", "content": f"What does this do?\n\n{a.texts.code(a.sizes.turn)}"})
        stream = a.server.stream(messages, a.sizes.reply // 4).finish()
        seconds += time.perf_counter() - stream.sent
        messages.append({"role": "assistant", "content": stream.text})
    values = {Metric(f"{TURNS} agent turns" + (", restarted halfway" if restarts else ""), "s"): seconds}
    if isinstance(a.server, Lungfish) and not restarts:  # A restart starts the count again.
        values[Metric(f"written to disk by {TURNS} agent turns", "MiB")] = (_written(a.server) - written) / MIB
    return values


def _written(server: Server) -> int:
    if not isinstance(server, Lungfish):
        return 0
    server.wait_for_disk()
    return server.status()["cache"]["written_bytes"]


def restart(a: Attempt) -> Values:
    prompt = a.texts.prose(LONG_PROMPT)
    _cold(a.server.stream(prompt, 1))
    a.server.restart()
    seconds = a.server.stream(prompt, 1).finish().first_token_seconds
    return {Metric(f"first token, {LONG_PROMPT:,} tokens, after a restart", "ms"): seconds * 1000}


def start(a: Attempt) -> Values:
    a.server.restart()
    return {START: a.server.start_seconds}


def kill(a: Attempt) -> Values:
    server = a.server
    assert isinstance(server, Lungfish)
    prompt = a.texts.prose(LONG_PROMPT)
    server.stream(prompt, 1).finish()
    server.wait_for_disk()
    stream = server.stream(prompt, LONG_PROMPT // 4, **_endless(server))
    stream.wait_for_pieces(8)
    victim = server.actors("runner")[0]["pid"]
    killed = time.perf_counter()
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: any(r["ready"] and r["pid"] != victim for r in server.actors("runner")), "a new runner")
    replaced = time.perf_counter()
    stream.wait_for_pieces(len(stream.times) + 1)
    stream.drop()
    return {
        Metric(f"pause after a runner kill, {LONG_PROMPT:,} tokens", "ms"): stream.longest_gap(killed) * 1000,
        Metric("of which until the new runner is ready", "ms"): (replaced - killed) * 1000,
    }


def _cold(stream: Stream) -> Stream:
    # A long passage may also begin just where one of the short prompts did.
    if stream.finish().cached_tokens > max(CHANCE_PREFIX, stream.usage["prompt_tokens"] // 100):
        raise Failed(f"{stream.cached_tokens} tokens of a new prompt came from a cache")
    return stream


def _endless(server: Server) -> dict[str, dict[str, int]]:
    """Bans the end of text, for a stream that has to outlast something. A bias costs time, so others go without."""
    config = json.loads((server.bench.model / "config.json").read_text())
    ends = config.get("eos_token_id", [])
    return {"logit_bias": {str(token): -100 for token in (ends if isinstance(ends, list) else [ends])}}


@dataclass(frozen=True)
class Scenario:
    attempt: Callable[[Attempt], Values]
    heavy: bool = False  # Thousands of tokens, which take MLX as it comes many minutes on a CPU.
    own: bool = False  # Of something that only Lungfish has.
    rehearsed: bool = False  # On a GPU the first attempt compiles kernels for its shapes, and is not counted.


# In the order in which they run. Memory is measured first, and restarts come last since they cool a server.
SCENARIOS = {
    "mixed": Scenario(mixed, heavy=True),
    "prefill": Scenario(prefill, rehearsed=True),
    "first-token": Scenario(first_token),
    "decode-1": Scenario(partial(decode, 1), rehearsed=True),
    "decode-8": Scenario(partial(decode, 8), rehearsed=True),
    "decode-32": Scenario(partial(decode, 32), heavy=True, rehearsed=True),
    "sampled-1": Scenario(partial(decode, 1, sampled=True), rehearsed=True),
    "sampled-8": Scenario(partial(decode, 8, sampled=True), rehearsed=True),
    "first-request": Scenario(first_request, heavy=True),
    "deep": Scenario(deep, heavy=True),
    "overhead": Scenario(overhead, own=True),
    "edit": Scenario(edit, heavy=True, rehearsed=True),
    "long": Scenario(long_prompt, heavy=True),
    "gap": Scenario(gap, heavy=True),
    "agent": Scenario(partial(agent, False), heavy=True),
    "kill": Scenario(kill, own=True),
    "start": Scenario(start, own=True),
    "restart": Scenario(restart, own=True),
    "agent-restart": Scenario(partial(agent, True), heavy=True),
}
