"""A whole server that takes itself for a Mac's. MLX computes on the CPU, and macOS is a stand-in."""

import re
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from lungfish.build import PACKAGE
from lungfish.selftest.scratch import Program
from tests.support.mac import CRITICAL, GIB, NORMAL
from tests.support.models import tiny_model
from tests.support.server import Server, compile_sources, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="there, every other test's server is a Mac's")

# Each is added to the end of a file of the package. FOLDER holds what the test and the stand-ins share.
STAND_INS = {
    "device.py": "device_kind = lambda: 'metal'",
    "macos.py": """
is_mac = lambda: True

def _system():
    from tests.support.mac import READINGS, System

    system = System(READINGS["8 GB, swapping"])
    system.pressure = int(Path(FOLDER, "pressure").read_text())
    return system
""",
    "memory/working_set.py": "_command = lambda: ['echo', str(5 << 30)]",
    "engine/arrays.py": """
on_cpu = lambda: False
mx.device_info = lambda: {"device_name": "M", "memory_size": 8 << 30, "max_recommended_working_set_size": 5 << 30}
""",
    "supervision/awake.py": "_CAFFEINATE, _POLL_SECONDS = FOLDER + '/caffeinate', 0.01",
}


def set_pressure(folder, level):
    (folder / "draft").write_text(str(level))
    (folder / "draft").replace(folder / "pressure")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mac")


@pytest.fixture(scope="module")
def server(folder):
    compile_sources()
    package = shutil.copytree(PACKAGE, folder / "site" / "lungfish")
    for name, stand_in in STAND_INS.items():
        (package / name).write_text(f"{(package / name).read_text()}\nFOLDER = {str(folder)!r}\n{stand_in}\n")
    (folder / "caffeinate").write_text(f"#!/bin/sh\necho $$ > '{folder}/awake'\nexec sleep 300\n")
    (folder / "caffeinate").chmod(0o700)
    (folder / "awake").touch()
    set_pressure(folder, NORMAL)
    path = {"PYTHONPATH": f"{package.parent}:{Path(__file__).parents[2]}"}
    with Server(tiny_model(max_position_embeddings=1024), home=folder / "home", env=path, gated=True) as it:
        yield it


def test_it_is_kept_awake_for_as_long_as_a_request_runs(server, folder):
    request = {"prompt": "Hello", "max_tokens": 50, "stream": True}

    def caffeinate():
        pid = (folder / "awake").read_text()
        return pid.endswith("\n") and psutil.pid_exists(int(pid))

    with server.gate(reply=1), server.http.stream("POST", "/v1/completions", json=request):
        wait_until(caffeinate, "caffeinate")
    wait_until(lambda: not caffeinate(), "caffeinate to end")


def test_a_selftest_would_note_how_the_fast_path_was_timed(server, folder):
    (log := folder / "log").write_text(server.output)
    notes = Program(server.process, log).notes()
    assert any(re.match(r"timed the fast path.*batch of 1\D+\d", note) for note in notes), notes
    assert "model loaded" not in notes


def test_its_ceiling_and_its_cache_follow_the_pressure_level(server, folder):
    def ask():
        reply = server.http.post("/v1/completions", json={"prompt": [7] * 300, "max_tokens": 4, "temperature": 0})
        return reply.raise_for_status().json()["choices"][0]["text"]

    first = ask()
    status = server.wait_for(lambda it: it["cache"]["ram"]["bytes"])
    assert status["models"][0]["compute_path"].startswith("Metal")
    assert GIB < status["memory"]["ceiling"] < 2 * GIB
    set_pressure(folder, CRITICAL)
    server.wait_for(lambda it: not it["cache"]["ram"]["bytes"])
    set_pressure(folder, NORMAL)
    server.wait_for(lambda it: it["memory"]["ceiling"] > GIB)
    assert ask() == first
