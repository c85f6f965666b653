"""The memory rules for Metal. Unless a test says otherwise, macOS and Metal are stand-ins."""

import json
import platform
import re
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from structlog.testing import capture_logs

from lungfish import macos
from lungfish.cli.flags import Flags
from lungfish.engine import measure
from lungfish.engine.measure import Gauge
from lungfish.errors import StartupError, TooEarlyError
from lungfish.memory import ceiling, working_set
from lungfish.memory.ceiling import Claim, floor, mac_ceiling
from lungfish.memory.geometry import context_within, rough_footprint
from lungfish.memory.ledger import Ledger, Usage
from lungfish.memory.pool import mac_pool
from lungfish.settings import ModelSpec, Settings
from tests.support.mac import CRITICAL, GIB, NORMAL, PAGE, READINGS, WARNING, pretend_mac

CALM = [name for name, reading in READINGS.items() if reading.pressure == NORMAL]


class Runner:
    """A real gauge on a pretended Mac, whose working set is two thirds of its memory."""

    def __init__(self, monkeypatch, reading, release="15.5", **settings):
        self._monkeypatch, self.system = monkeypatch, pretend_mac(monkeypatch, reading)
        total = READINGS[reading].gib * GIB
        self.working_set, self.resident, self.wired = total * 2 // 3, 0, []
        info = {"memory_size": total, "max_recommended_working_set_size": self.working_set}
        monkeypatch.setattr(mx, "device_info", lambda: info)
        monkeypatch.setattr(mx, "set_wired_limit", self.wired.append)
        monkeypatch.setattr(mx, "set_cache_limit", lambda _: None)
        monkeypatch.setattr(platform, "mac_ver", lambda: (release, (), "arm64"))
        monkeypatch.setattr(measure, "on_cpu", lambda: False)
        monkeypatch.setattr(measure, "device_kind", lambda: "metal")
        monkeypatch.setattr(measure, "held_by_mlx", lambda: self.resident)
        self.gauge = Gauge(Settings(model=ModelSpec(name="m", path=Path("m")), home=Path("home"), **settings))

    def load(self, weights):
        """Gives the warnings."""
        self._weights = int(weights)
        self._monkeypatch.setattr(measure, "weights_size", lambda *_: self._weights)
        with capture_logs() as logs:
            self.gauge.make_room(self.gauge.settings.model)
        self.resident, self.held = self._weights, 0
        return " ".join(line["event"] for line in logs if line["log_level"] == "warning")

    def reading(self):
        self._monkeypatch.setattr(measure, "held_by_mlx", lambda: self.resident)
        return self.gauge.reading()

    def usage(self):
        """With `resident` and `held`, it is an account in a ledger."""
        return Usage(weights=self._weights, cache=self.resident - self._weights)


def room_beside_weights(*runners):
    """What the scheduler's ledger makes of their readings."""
    ledger = Ledger(None, 0)
    for index, runner in enumerate(runners):
        ledger.open(index, runner, runner.gauge.limit, freeing=False)
    for runner in runners:
        ledger.read(runner.reading())
    return ledger.limit - ledger.usage().weights


def test_the_kernels_figures_are_read_from_their_places(monkeypatch):
    pretend_mac(monkeypatch, "8 GB, swapping")
    pages = (5770, 48624, 108026, 5557, 134689)
    assert macos.read_memory() == (8 * GIB, *(PAGE * count for count in pages), "warning")


@pytest.mark.skipif(sys.platform != "darwin", reason="it asks the real kernel")
def test_a_real_macs_figures_agree_with_vm_stat():
    printed = subprocess.check_output("vm_stat", text=True)
    memory, page = macos.read_memory(), int(re.search(r"page size of (\d+)", printed)[1])
    for size, label in [(memory.file_backed, "File-backed pages"), (memory.anonymous, "Anonymous pages")]:
        assert size == pytest.approx(page * int(re.search(rf"{label}: +(\d+)", printed)[1]), abs=memory.total / 10)
    assert memory.total == mx.device_info()["memory_size"]


@pytest.mark.parametrize("reading", CALM)
def test_weights_that_fit_the_machine_are_loaded_at_normal_pressure_with_room_for_requests(monkeypatch, reading):
    runner = Runner(monkeypatch, reading)
    runner.load(0.9 * runner.working_set)
    assert runner.gauge.room() == runner.working_set - runner.resident


def test_a_busy_16_gb_mac_serves_its_default_model_with_a_context_for_an_agent(monkeypatch):
    config = json.loads((Path(__file__).parents[2] / "ops/shapes/Qwen3.5-9B.json").read_text())
    runner = Runner(monkeypatch, "16 GB, busy")
    runner.load(5.95e9)
    limit = runner.resident + room_beside_weights(runner)
    assert context_within(config, rough_footprint(config, runner.resident), limit) > 65536


def test_weights_beyond_the_working_set_are_refused_for_good(monkeypatch):
    with pytest.raises(StartupError, match="the GPU's working set allows") as error:
        Runner(monkeypatch, "64 GB, idle").load(44 * GIB)
    assert not isinstance(error.value, TooEarlyError)


@pytest.mark.parametrize("reading", [name for name in READINGS if "idle" not in name])
def test_under_pressure_weights_that_need_others_memory_are_refused_for_now(monkeypatch, reading):
    runner = Runner(monkeypatch, reading)
    runner.system.show(READINGS[reading], WARNING)
    with pytest.raises(TooEarlyError, match="Close other programs"):
        runner.load(runner.working_set / 2)


def test_a_loaded_model_gives_up_room_at_a_warning_and_all_of_it_when_pressure_is_critical(monkeypatch):
    runner, room = Runner(monkeypatch, "8 GB, idle"), {}
    runner.load(3 * GIB)
    for pressure in (NORMAL, WARNING, CRITICAL):
        runner.system.show(READINGS["8 GB, swapping"], pressure)
        room[pressure] = room_beside_weights(runner)
    assert room[NORMAL] > room[WARNING] == floor(8 * GIB) > 0 > room[CRITICAL]


def test_an_idle_model_does_not_let_another_keep_its_cache_under_a_warning(monkeypatch):
    idle, busy = Runner(monkeypatch, "8 GB, idle"), Runner(monkeypatch, "8 GB, idle")
    for runner in (idle, busy):
        runner.load(GIB)
    busy.resident += GIB * 3 // 4
    busy.system.show(READINGS["8 GB, swapping"], WARNING)
    assert room_beside_weights(idle, busy) < GIB


@pytest.mark.parametrize("reading", [name for name in READINGS if "idle" in name])
def test_the_file_cache_counts_as_free(monkeypatch, reading):
    pretend_mac(monkeypatch, reading)
    memory = macos.read_memory()
    assert 0.65 * memory.total < mac_pool(memory).available < memory.total - memory.wired


@pytest.mark.parametrize("kind", ["wired", "anonymous"])
def test_our_own_buffers_are_not_taken_for_memory_that_could_be_compressed(monkeypatch, kind):
    pretend_mac(monkeypatch, "64 GB, idle")
    before, ours = macos.read_memory(), 20 * GIB
    after = before._replace(free=before.free - ours, **{kind: getattr(before, kind) + ours})
    spare = [
        mac_ceiling(memory, None, 48 * GIB, held, Claim(GIB)).spare for memory, held in [(before, 0), (after, ours)]
    ]
    assert spare[0] - spare[1] == pytest.approx(ours, abs=before.wired / 2 + 1)


def test_mlx_is_asked_for_the_working_set_once_and_again_when_the_limit_changes(monkeypatch, tmp_path):
    system, answer = pretend_mac(monkeypatch, "32 GB, idle"), tmp_path / "answer"
    monkeypatch.setattr(ceiling, "device_kind", lambda: "metal")
    monkeypatch.setattr(working_set, "_command", lambda: ["cat", answer])

    def limit(said):
        answer.write_text(str(said))
        return Flags(home=tmp_path).machine().ceiling.limit

    assert limit("MLX is broken") == 32 * GIB * 2 // 3
    assert [limit(25 * GIB), limit(GIB)] == [25 * GIB] * 2
    system.wired_limit_mb = 28 * 1024
    assert limit(28 * GIB) == 28 * GIB
    (tmp_path / "working-set").write_bytes(b"\xff")
    assert limit(27 * GIB) == 27 * GIB


@pytest.mark.skipif(sys.platform != "darwin", reason="it asks the real Metal")
def test_a_real_macs_working_set_is_the_one_that_a_runner_finds():
    assert working_set.working_set(0, None) == mx.device_info()["max_recommended_working_set_size"]


@pytest.mark.parametrize(
    ("asked", "system_limit_mb", "wires"),
    [(None, 0, False), (None, 8000, False), (None, 14000, True), (False, 14000, False), (True, 0, True)],
)
def test_memory_is_wired_if_asked_or_if_the_user_has_raised_the_limit(monkeypatch, asked, system_limit_mb, wires):
    runner = Runner(monkeypatch, "16 GB, idle", wire=asked, memory_budget=10 * GIB)
    runner.system.wired_limit_mb = system_limit_mb
    warnings = runner.load(9 * GIB)
    assert runner.wired == [10 * GIB] * wires
    assert ("try --wire" in warnings) != wires


def test_unwired_weights_well_inside_the_working_set_get_no_warning(monkeypatch):
    assert not Runner(monkeypatch, "16 GB, idle").load(6 * GIB)


def test_macos_14_is_told_that_it_cannot_wire(monkeypatch):
    runner = Runner(monkeypatch, "16 GB, idle", release="14.7", wire=True)
    warnings = runner.load(9 * GIB)
    assert not runner.wired
    assert "needs macOS 15" in warnings
    assert "try --wire" not in warnings


def test_wiring_is_set_by_its_flag_its_variable_or_its_key(monkeypatch, tmp_path):
    def wire(*arguments):
        return Flags.parse(["--home", str(tmp_path), *arguments]).settings(ModelSpec(name="m", path=tmp_path)).wire

    assert wire() is None
    (tmp_path / "models.toml").write_text("[serve]\nwire = false")
    assert wire() is False
    monkeypatch.setenv("LUNGFISH_WIRE", "1")
    assert (wire(), wire("--no-wire")) == (True, False)
