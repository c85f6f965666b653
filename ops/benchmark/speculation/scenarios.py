"""What is measured with and without a drafter."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ops.benchmark.client import decode_rate
from ops.benchmark.scenarios import DEEP_REPLIES, SAMPLING, Attempt, Metric, Values, decode, deep, short_streams
from ops.benchmark.texts import Texts, copied_share

REQUESTS = {
    "prose": (
        "Explain in a few paragraphs why the sea is salty and rivers are not.",
        "Write a long story about a baker who finds a map in a sack of flour.",
        "Describe in detail how a city should get ready for a heat wave.",
        "Write an essay on how the printing press changed Europe.",
        "Write a long letter that persuades a friend to take up gardening.",
    ),
    "code": (
        "Write a Python class for a cache that drops its least recently used entry, with tests.",
        "Write a JavaScript program that fetches a list of URLs and retries those that fail.",
        "Write a C program that counts the lines, words and bytes of a file.",
        "Write a Python program that finds the shortest path through a maze.",
        "Write a Java class for a bank account, with deposits, withdrawals and transfers.",
    ),
}
NEIGHBOURS = 7
# The least length keeps random weights from closing the string at once.
STORY = {"type": "object", "properties": {"story": {"type": "string", "minLength": 64}}, "required": ["story"]}
GRAMMAR = {"response_format": {"type": "json_schema", "json_schema": {"name": "story", "schema": STORY}}}


def chat(kind: str, a: Attempt, sampled: bool = False) -> Values:
    request = REQUESTS[kind][a.number % len(REQUESTS[kind])]
    options = SAMPLING | {"seed": a.number} if sampled else {}
    stream = a.server.stream([{"role": "user", "content": request}], a.sizes.reply, **options)
    label = kind + ", sampled" * sampled
    return {
        Metric(label, "tok/s"): decode_rate([stream]),
        Metric(f"{label}: share that copies its prompt", "%"): 100 * copied_share(request, stream.text),
    }


def after_long_prompt(a: Attempt) -> Values:
    """Every attempt has the same prompt, so that only the warm-up waits for its prefill."""
    sizes = replace(a.sizes, reply=a.sizes.reply // DEEP_REPLIES)
    return deep(replace(a, texts=Texts(a.server.bench.model, "deep"), sizes=sizes))


def grammar(a: Attempt) -> Values:
    constrained, free = (_rate_beside(a, options) for options in (GRAMMAR, {}))
    label = f"{NEIGHBOURS} streams beside one under a grammar"
    return {
        Metric(label, "tok/s"): constrained,
        Metric(f"{label}: against beside a free one", "%"): 100 * constrained / free,
    }


def _rate_beside(a: Attempt, options: dict[str, object]) -> float:
    other = a.server.stream([{"role": "user", "content": REQUESTS["prose"][1]}], 8 * a.sizes.reply, **options)
    texts = Texts(a.server.bench.model, f"grammar {a.number}")  # The same beside either stream.
    try:
        other.wait_for_pieces(1)
        rate = decode_rate(short_streams(NEIGHBOURS, replace(a, texts=texts)))
        other.wait_for_pieces(len(other.times) + 1)  # It has run all the while.
    finally:
        other.drop()
    return rate


@dataclass(frozen=True)
class Scenario:
    attempt: Callable[[Attempt], Values]  # Its first value is the rate that is compared.
    batched: bool = False
    own: bool = False  # Not for the peers.


CHATS = {
    kind + "-sampled" * sampled: Scenario(partial(chat, kind, sampled=sampled))
    for sampled in (False, True)
    for kind in REQUESTS
}
LOADS = {
    "decode-1": Scenario(partial(decode, 1)),
    "sampled-1": Scenario(partial(decode, 1, sampled=True)),
    **{f"decode-{count}": Scenario(partial(decode, count), batched=True) for count in (2, 4, 8, 32)},
    "grammar": Scenario(grammar, batched=True, own=True),
    "deep": Scenario(after_long_prompt),
}
SCENARIOS = CHATS | LOADS
