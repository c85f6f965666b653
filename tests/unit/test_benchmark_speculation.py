from types import SimpleNamespace

import pytest

from ops.benchmark.client import Failed
from ops.benchmark.report import Report
from ops.benchmark.runs import Effort
from ops.benchmark.scenarios import CPU_SIZES, Metric
from ops.benchmark.speculation.__main__ import parse_arguments
from ops.benchmark.speculation.turns import Entrant, measure_in_turns
from ops.benchmark.texts import Texts
from tests.support.models import tiny_model


class PacedServer:
    """Replies at each of `rates` in turn, or with one token where that is 0. It fails when it has none left."""

    def __init__(self, name, rates, events):
        self.name, self.bench = name, SimpleNamespace(model=tiny_model())
        self._rates, self._events = rates, events
        self._counters = {"drafted_tokens": 1000, "accepted_tokens": 0}

    def start(self):
        self._fail_if_spent()

    def _fail_if_spent(self):
        if not self._rates:
            raise Failed("out of order")

    def stop(self):
        self._events.append(f"stop {self.name}")

    def settle(self):
        pass

    def status(self):
        return {"counters": dict(self._counters)}

    def stream(self, prompt, max_tokens):
        self._fail_if_spent()
        self._events.append(self.name)
        self._counters["drafted_tokens"] += 40
        self._counters["accepted_tokens"] += 30
        times = [token / rate for token in range(max_tokens)] if (rate := self._rates.pop(0)) else [0]
        reply = SimpleNamespace(times=times, tokens=len(times), text="", finish=lambda: reply)
        return reply


def run(plain, drafting, **traits):
    events, report = [], Report({})
    entrants = [
        Entrant(PacedServer("plain", plain, events), ["prose"]),
        Entrant(PacedServer("drafting", drafting, events), ["prose"], **traits),
    ]
    measure_in_turns(entrants, Effort(CPU_SIZES, repeats=2, allowance=float("inf")), report)
    return report, events


def test_servers_take_turns_after_a_warm_up_and_are_compared_within_a_round():
    report, events = run([1, 10, 20], [1, 15, 40], counts_drafts=True)
    assert events == ["plain", "drafting", "drafting", "plain", "plain", "drafting", "stop drafting", "stop plain"]
    assert report.samples[Metric("prose", "tok/s")]["plain"] == pytest.approx([10, 20])
    assert report.samples[Metric("prose: speed-up", "times")] == {"drafting": pytest.approx([1.5, 2])}
    assert report.samples[Metric("prose: accepted", "%")] == {"drafting": [75, 75]}


def test_a_round_in_which_one_reply_ends_early_counts_for_no_server():
    report, _ = run([0, 0, 10, 10], [1, 99, 20, 20])
    assert report.samples[Metric("prose", "tok/s")]["drafting"] == pytest.approx([20, 20])


def test_a_server_that_fails_is_named_and_the_others_go_on():
    report, _ = run([1, 10, 20], [1])
    assert report.samples[Metric("prose", "tok/s")] == {"plain": pytest.approx([10, 20])}
    assert report.notes == ["prose on drafting failed: out of order"]


@pytest.mark.parametrize("optional", [False, True])
def test_a_server_that_does_not_start_fails_the_run_unless_it_is_optional(optional):
    report, events = run([1, 1, 1], [], optional=optional)
    assert (report.failed, bool(report.samples)) == (not optional, optional)
    assert "out of order" in report.notes[0]
    assert events[-1] == "stop plain"


def test_no_two_streams_have_prompts_that_end_alike():
    assert len({prompt[-1] for prompt in Texts(tiny_model(), "seed").openings(32, 16)}) == 32  # Tokens are bytes.


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--acceptance", "0.8"], "needs --shape"),
        (["--shape", "Qwen3.5-9B", "--draft", "small"], "give the --acceptance"),
        (["--reply", "4"], "at least 16"),
    ],
)
def test_options_that_cannot_be_measured_are_refused(words, complaint, capsys):
    with pytest.raises(SystemExit):
        parse_arguments(words)
    assert complaint in capsys.readouterr().err
