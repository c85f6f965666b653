from prometheus_client.parser import text_string_to_metric_families

from lungfish.messages.control import ActorStatus
from lungfish.metrics import Metrics


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


def samples(metrics, actors=()):
    families = text_string_to_metric_families(metrics.render(None, actors).decode())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_tokens_that_arrive_together_share_their_wait():
    metrics = Metrics(clock := Clock())
    meter = metrics.meter(name := 'a "model"\n')
    for clock.now, count in ((101, 0), (102, 1), (103, 4)):
        meter.tokens(count)

    seen = samples(metrics)
    assert (seen["lungfish_first_token_seconds_sum", name], seen["lungfish_first_token_seconds_count", name]) == (2, 1)
    assert (seen["lungfish_inter_token_seconds_sum", name], seen["lungfish_inter_token_seconds_count", name]) == (1, 4)
    assert metrics.summary()["latency"]["inter_token"] == {"p50": 0.25, "p95": 0.25}


def test_throughput_covers_the_last_seconds_only():
    metrics = Metrics(clock := Clock())
    meter = metrics.meter("m")
    for clock.now in range(101, 120):
        meter.tokens(30)
    assert metrics.summary()["tokens_per_second"] == 30
    clock.now += 10
    assert metrics.summary()["tokens_per_second"] == 0


def test_restarts_and_refusals_are_reported_while_the_scheduler_is_down():
    metrics = Metrics()
    metrics.refused("queue_full")
    seen = samples(metrics, [ActorStatus(role="runner", pid=None, restarts=count, ready=False) for count in (1, 2)])
    assert seen["lungfish_restarts_total", "runner"] == 3
    assert seen["lungfish_refusals_total", "queue_full"] == 1
    assert seen["lungfish_serving",] == 0


def test_restarts_still_count_after_their_model_is_stopped():
    metrics, totals = Metrics(), []
    for roster in ({"a": 2, "b": 1}, {"a": 2}, {"a": 2, "b": 1}):
        actors = [ActorStatus(role="runner", pid=1, restarts=n, ready=True, model=name) for name, n in roster.items()]
        totals.append(samples(metrics, actors)["lungfish_restarts_total", "runner"])
    assert totals == [3, 3, 4]
