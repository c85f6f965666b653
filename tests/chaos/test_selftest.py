"""`lungfish selftest` as a person runs it, on a sound install and on a faulty one."""

import getpass
import json
import shutil
import signal
import subprocess
from functools import partial

import psutil
import pytest

from lungfish.build import PACKAGE
from tests.support.cli import command, complaint, lungfish, variables
from tests.support.hub import Hub
from tests.support.models import tiny_model
from tests.support.selftest import half_precision_model
from tests.support.server import PATIENCE, compile_sources, wait_until

# Each is added to the end of a file of the package.
FAULTS = {
    "engine/state/kinds.py": """
_fill = FullKV.fill
FullKV.fill = lambda self, parts, spare: _fill(self, [[-array for array in part] for part in parts], spare)
""",
    "engine/loop.py": """
_step, _leak = Loop.step, []

def _leaky(self):
    _leak[:] = _leak or [mx.contiguous(mx.ones(2**24))]
    mx.eval(_leak)
    _step(self)

Loop.step = _leaky
""",
}


@pytest.fixture
def temporary(tmp_path):
    """The command's TMPDIR, in which no file may stay and no process go on."""
    compile_sources()
    (folder := tmp_path / "temporary").mkdir()
    yield folder
    assert list(folder.iterdir()) == []
    assert working_in(folder) == []


def working_in(folder):
    everyone = psutil.process_iter(["environ"])
    return [it for it in everyone if (it.info["environ"] or {}).get("TMPDIR", "").startswith(f"{folder}/")]


def test_a_sound_server_passes_with_the_users_settings_and_nothing_private_is_reported(tmp_path, temporary):
    model = half_precision_model(tmp_path / f"{getpass.getuser()}s model", "qwen3_5_moe")
    (model / "chat_template.jinja").write_text("{% broken")
    (model / "mended.jinja").write_text("{% for it in messages %}{{ it.content }}{% endfor %}")
    (home := tmp_path / "home").mkdir()
    (home / "models.toml").write_text(
        '[serve]\nmodel = "private"\nspeculation = false\nreplicas = 2\n'
        f'[models.private]\npath = "{model}"\ncontext = 900\nchat_template = "{model}/mended.jinja"'
    )
    own = {"LUNGFISH_API_KEY": "s3cret", "LUNGFISH_PROMPT_CACHE": 0, "LUNGFISH_LOG_FILE": tmp_path / "log"}
    result = lungfish(tmp_path, "selftest", "--json", TMPDIR=temporary, LUNGFISH_HEARTBEAT=2, **own)
    report = json.loads(result.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    # Its speed depends on what else the machine is doing.
    assert [name for name, check in checks.items() if check["passed"] or name == "speed"] == [
        *("server", "logits", "cache", "resume", "memory", "speed")
    ], result.stdout
    assert result.returncode == (0 if checks["speed"]["passed"] else 1)
    assert "tok/s against" in checks["speed"]["detail"]
    assert not any("died" in note for note in report["notes"])
    assert "in a batch" in checks["logits"]["detail"]
    assert "context: 900" in checks["server"]["detail"]
    assert report["settings"] == "context=900, speculation=False, heartbeat=2.0"
    assert (report["drafter"], report["drafted_tokens"], report["acceptance"]) == (None, 0, None)
    assert not any(word in result.stdout for word in ("s3cret", "private", str(tmp_path), f"{getpass.getuser()}s"))
    assert {path.name for path in (*tmp_path.iterdir(), *home.iterdir())} == {
        *(model.name, "home", "temporary", "models.toml")
    }


def test_wrong_restored_state_and_a_leak_fail_their_checks(tmp_path, temporary):
    package = shutil.copytree(PACKAGE, tmp_path / "site" / "lungfish")
    for name, fault in FAULTS.items():
        (package / name).write_text((package / name).read_text() + fault)
    result = lungfish(tmp_path, "selftest", "--model", tiny_model(), TMPDIR=temporary, PYTHONPATH=package.parent)
    rows = [line.split(maxsplit=2) for line in result.stdout.splitlines() if line.startswith(("ok", "FAILED"))]
    found = {name: (outcome, detail) for outcome, name, detail in rows}
    assert result.returncode == 1
    assert found["server"][0] == found["logits"][0] == "ok", result.stdout
    for name, measured in (("cache", "off by"), ("resume", "off by"), ("memory", "predicted")):
        assert (found[name][0], measured in found[name][1]) == ("FAILED", True), result.stdout


def test_a_server_that_cannot_start_is_reported_with_its_cause_and_without_its_path(tmp_path, temporary):
    model = shutil.copytree(tiny_model(), tmp_path / "my model")
    shutil.copy(tiny_model(num_hidden_layers=3) / "config.json", model)
    result = lungfish(tmp_path, "selftest", "--model", model, "--no-kernels", TMPDIR=temporary)
    assert result.returncode == 1
    assert "settings  kernels=False" in result.stdout
    assert "FAILED  server  The server did not start: Cannot load the model in <model> (" in result.stdout
    assert "\nok" not in result.stdout


def test_ctrl_c_leaves_nothing_behind(tmp_path, temporary):
    arguments = command("selftest", "--model", tiny_model())
    # A suite that a script runs in the background ignores SIGINT, and its children would too.
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    environment = variables(tmp_path, TMPDIR=temporary)
    with subprocess.Popen(arguments, env=environment, stderr=subprocess.PIPE, preexec_fn=heeding) as process:
        try:
            wait_until(lambda: len(working_in(temporary)) > 3, "the server's actors")
        finally:
            process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 130


def test_it_asks_the_hub_for_nothing(tmp_path):
    with Hub() as hub:
        result = lungfish(tmp_path, "selftest", "--model", "org/name", **hub.variables)
    assert hub.requests == []
    assert "downloads nothing. Run `lungfish pull org/name`" in complaint(result)
