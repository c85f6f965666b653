"""`/metrics`: what the front observes, and the scheduler's `Status`, as Prometheus reads them."""

import time
from collections import Counter as Tally
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from lungfish.messages.control import ActorStatus
from lungfish.messages.status import Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# From a cache hit on a GPU to a long prefill on a CPU.
_FIRST_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300, 600)
_INTER_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10, 60)
_RATE_SECONDS = 5
_RECENT = 1024  # Observations behind the percentiles of `summary`.


class Metrics:
    """What the front itself sees. It starts again from zero with the front."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._first_token = _Latency(
            "first_token", "From a request's arrival to its first token.", _FIRST_TOKEN_BUCKETS
        )
        self._inter_token = _Latency("inter_token", "From one token of a reply to the next.", _INTER_TOKEN_BUCKETS)
        self._requests = Counter(
            "lungfish_requests", "Requests for a reply, vectors or scores.", ["model"], registry=None
        )
        self._inputs = Counter("lungfish_inputs", "Texts sent to be embedded or reranked.", ["model"], registry=None)
        self._mended = Counter("lungfish_mended_calls", "Tool calls read despite a slip.", ["model"], registry=None)
        self._malformed = Counter(
            "lungfish_malformed_calls", "Tool calls that were malformed or cut off.", ["model"], registry=None
        )
        self._refusals: Tally[str] = Tally()
        self._rate = _Rate()
        self._restarts = _Restarts()

    def meter(self, model: str) -> "ReplyMeter":
        """Call it when a request for a reply arrives."""
        self._requests.labels(model).inc()
        calls = self._mended.labels(model), self._malformed.labels(model)
        return ReplyMeter(model, self._clock, self._first_token, self._inter_token, self._rate, *calls)

    def pooling(self, model: str, inputs: int) -> None:
        """Call it when a request to a pooling model arrives."""
        self._requests.labels(model).inc()
        self._inputs.labels(model).inc(inputs)

    def refused(self, reason: str) -> None:
        self._refusals[reason] += 1

    def summary(self) -> dict[str, Any]:
        """The front's part of `/status`."""
        latency = {"first_token": self._first_token.percentiles(), "inter_token": self._inter_token.percentiles()}
        return {"latency": latency, "tokens_per_second": self._rate.at(self._clock()), "refusals": dict(self._refusals)}

    def render(self, status: Status | None, actors: Sequence[ActorStatus]) -> bytes:
        families = [
            *self._requests.collect(),
            *self._inputs.collect(),
            *self._mended.collect(),
            *self._malformed.collect(),
            *self._first_token.histogram.collect(),
            *self._inter_token.histogram.collect(),
            _family("refusals_total", "Requests turned away or ended early.", self._refusals, "reason"),
            _family("restarts_total", "Actors started again after a death.", self._restarts.by_role(actors), "role"),
            _family("actors_ready", "Actors that are up and ready.", _ready_by_role(actors), "role"),
            _family("serving", "1 while a request can be served.", status is not None and status.serving),
            *(_scheduler_families(status) if status else ()),
        ]
        for family in families:
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
        return generate_latest(_Scrape(families))


class _Latency:
    def __init__(self, name: str, text: str, buckets: Sequence[float]) -> None:
        self.histogram = Histogram(f"lungfish_{name}_seconds", text, ["model"], buckets=buckets, registry=None)
        self._recent: deque[float] = deque(maxlen=_RECENT)

    def observe(self, model: str, seconds: float, times: int) -> None:
        histogram = self.histogram.labels(model)
        for _ in range(times):
            histogram.observe(seconds)
            self._recent.append(seconds)

    def percentiles(self) -> dict[str, float | None]:
        ordered = sorted(self._recent)
        return {f"p{rank}": ordered[len(ordered) * rank // 100] if ordered else None for rank in (50, 95)}


class _Rate:
    """Tokens a second, over the last few whole seconds."""

    def __init__(self) -> None:
        self._by_second: deque[list[int]] = deque(maxlen=_RATE_SECONDS + 1)

    def add(self, now: float, tokens: int) -> None:
        if not self._by_second or self._by_second[-1][0] != int(now):
            self._by_second.append([int(now), 0])
        self._by_second[-1][1] += tokens

    def at(self, now: float) -> float:
        recent = sum(tokens for second, tokens in self._by_second if 0 < int(now) - second <= _RATE_SECONDS)
        return recent / _RATE_SECONDS


class _Restarts:
    """A stopped model's runners leave the actor list, but a Prometheus counter must never fall."""

    def __init__(self) -> None:
        self._listed: Tally[tuple[str, str | None]] = Tally()
        self._totals: Tally[str] = Tally()

    def by_role(self, actors: Sequence[ActorStatus]) -> Mapping[str, int]:
        before, self._listed = self._listed, Tally()
        for actor in actors:
            self._listed[actor.role, actor.model] += actor.restarts
        for (role, model), count in self._listed.items():
            self._totals[role] += max(0, count - before[role, model])
        return self._totals


@dataclass
class ReplyMeter:
    _model: str
    _clock: Callable[[], float]
    _first_token: _Latency
    _inter_token: _Latency
    _rate: _Rate
    _mended: Counter
    _malformed: Counter

    def __post_init__(self) -> None:
        self.first_token: float | None = None  # Seconds from its arrival.
        self._arrived = self._last = self._clock()

    def elapsed(self) -> float:
        return self._clock() - self._arrived

    def call_ended(self, complete: bool, mended: bool) -> None:
        self._mended.inc(mended)
        self._malformed.inc(not complete)

    def tokens(self, count: int) -> None:
        """Call it as new tokens arrive. Those that arrive together share the wait."""
        if count < 1:
            return
        now = self._clock()
        self._rate.add(now, count)
        if self.first_token is None:
            self.first_token = now - self._arrived
            self._first_token.observe(self._model, self.first_token, 1)
        else:
            self._inter_token.observe(self._model, (now - self._last) / count, count)
        self._last = now


@dataclass
class _Scrape:
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _family(name: str, text: str, values: float | Mapping[str, float], label: str = "") -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    if not isinstance(values, Mapping):
        return kind(f"lungfish_{name}", text, values)
    family = kind(f"lungfish_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _ready_by_role(actors: Sequence[ActorStatus]) -> Mapping[str, int]:
    ready: Tally[str] = Tally()
    for actor in actors:
        ready[actor.role] += actor.ready
    return ready


def _scheduler_families(status: Status) -> Iterator[Metric]:
    counters = status.counters
    yield _family("prefill_tokens_total", "Prompt tokens computed.", counters.prefill_tokens)
    yield _family("generated_tokens_total", "Reply tokens generated.", counters.generated_tokens)
    yield _family("recomputed_tokens_total", "Tokens whose lost state was computed again.", counters.recomputed_tokens)
    yield _family("preemptions_total", "Sequences set aside for lack of memory.", counters.preemptions)
    yield _family("resumed_streams_total", "Replies that went on after a death.", counters.resumed_streams)
    yield _family("running_requests", "Requests that hold a slot.", status.running)
    yield _family("queued_requests", "Requests that wait for a slot or for memory.", status.queued)
    loaded = {model.name: model.state == "ready" for model in status.models}
    yield _family("model_loaded", "1 while a model has a ready runner.", loaded, "model")
    drafted = {model.name: model.drafted_tokens for model in status.models}
    yield _family("drafted_tokens_total", "Tokens that were drafted and checked.", drafted, "model")
    accepted = {model.name: model.accepted_tokens for model in status.models}
    yield _family("accepted_tokens_total", "Drafted tokens that were right.", accepted, "model")

    yield _family("memory_ceiling_bytes", "What all runners together may hold.", status.memory.ceiling)
    yield _family("memory_bytes", "The ledger.", status.memory.model_dump(exclude={"ceiling"}), "use")

    yield _family("cache_written_bytes_total", "Bytes written to the disk tier.", status.cache.written_bytes)
    tiers = {"ram": status.cache.ram, "disk": status.cache.disk}
    for name, text, field in (
        ("cache_hit_tokens_total", "Prompt tokens that the cache gave.", "hit_tokens"),
        ("cache_hit_ratio", "The share of all looked-up tokens that the cache gave.", "hit_rate"),
        ("cache_bytes", "What the prompt cache holds.", "bytes"),
        ("cache_entries", "Blocks and checkpoints in the prompt cache.", "entries"),
    ):
        yield _family(name, text, {label: getattr(tier, field) for label, tier in tiers.items()}, "tier")
