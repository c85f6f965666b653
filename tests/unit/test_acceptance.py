"""From the drafts that runners count to what people and programs are shown."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lungfish.cli.status import _sections
from lungfish.metrics import Metrics
from lungfish.selftest.report import drafts, drafts_rows
from lungfish.settings import DraftSpec, ModelSpec
from tests.support.heads import checkpoint_files, folder_of
from tests.support.simulation import Simulation, text


@pytest.fixture(scope="module")
def status():
    """Model `a` has a drafter, whose runner was replaced between two replies. Model `b` has not drafted."""
    world = Simulation()
    world.ask(text(10), 5, model="b")
    world.drafter, world.drafts = "small", {"drafted": 4, "accepted": 3}
    for seed in range(2):
        world.kill_runner(next(index for index, runner in world.runners.items() if runner.model == "a"))
        world.ask(text(10, seed), 5)
    return world.status()


def test_status_counts_drafts_for_each_model_across_its_runners(status):
    shown = {it.name: (it.drafter, it.drafted_tokens, it.accepted_tokens, it.acceptance) for it in status.models}
    assert shown == {"a": ("small", 40, 30, 0.75), "b": (None, 0, 0, None)}
    assert (status.counters.drafted_tokens, status.counters.accepted_tokens) == (40, 30)


def test_metrics_count_them_by_model(status):
    families = text_string_to_metric_families(Metrics().render(status, ()).decode())
    seen = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert (seen["lungfish_drafted_tokens_total", "a"], seen["lungfish_accepted_tokens_total", "a"]) == (40, 30)
    assert seen["lungfish_drafted_tokens_total", "b"] == 0


def test_the_terminal_has_a_line_for_each_model_that_drafts(status):
    lines = "\n".join(_sections("URL", status.model_dump() | Metrics().summary() | {"actors": []})).splitlines()
    [line] = [line for line in lines if line.startswith("Drafts")]
    assert line.endswith("a by small and prompt lookup: 30 of 40 tokens accepted (75%)")


def test_selftest_describes_only_a_drafter_that_ran_and_never_by_name(status, tmp_path):
    folder = folder_of(tmp_path / "private", checkpoint_files("mtp.fc"))
    spec = ModelSpec(name="private", path=folder, draft=DraftSpec(name="private", path=folder))
    ran, dropped = (dict(drafts_rows(drafts(spec, model.model_dump()))) for model in status.models)
    assert ran == {"drafter": "an MTP head, 3.9 KiB", "accepted": "75% of 40 drafted tokens, prompt lookup's included"}
    assert dropped == {"drafter": "none", "accepted": "nothing was drafted"}
