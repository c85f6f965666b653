"""The parts of a restart that need no model loaded. `tests/chaos/test_restart.py` has the whole."""

import contextlib
import http.server
import json
import os
import pty
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import trio
import trio.testing
from structlog.testing import capture_logs

from lungfish import build
from lungfish.api import server
from lungfish.cli.restart import restart
from lungfish.cli.running import publishing
from lungfish.errors import StartupError
from lungfish.front.backlog import Backlog
from lungfish.model_files import weights_size
from lungfish.settings import ModelSpec, Settings
from lungfish.supervision import restart as restarting
from lungfish.supervision.code_copy import running_from_copy
from lungfish.supervision.handover import (
    CHECK_COMMAND,
    CURRENT_VARIABLE,
    HANDOVER_VARIABLE,
    Current,
    Handover,
    command_socket,
    folder_of,
)
from tests.support.cli import complaint, lungfish
from tests.support.http import COMPLETIONS
from tests.support.models import tiny_model
from tests.unit.test_front import accept, say, with_rig


def test_a_handover_is_read_as_the_first_build_wrote_it_and_as_a_later_one_may(monkeypatch):
    first = '{"listener":3,"connections":[4],"command_listener":5,"commands":[6],"terminal":true,"nohup":false}'
    for text in (first, json.dumps(json.loads(first) | {"added": 1})):
        monkeypatch.setenv(HANDOVER_VARIABLE, text)
        assert Handover.take(HANDOVER_VARIABLE) == Handover(3, [4], 5, [6], terminal=True, nohup=False)
        assert HANDOVER_VARIABLE not in os.environ


@pytest.mark.parametrize(
    ("table", "expected"),
    [("port = 9", "cannot move to 127.0.0.1 port 9"), ('model = "org/absent"', "a restart downloads nothing")],
)
def test_the_check_refuses_another_address_and_a_download_even_under_launchd(tmp_path, table, expected):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/models.toml").write_text(f"[serve]\n{table}")
    current = {CURRENT_VARIABLE: Current("127.0.0.1", 8686, "/m", None, 1, 1).encode(), "LUNGFISH_SERVICE": "launchd"}
    with socket.create_server(("127.0.0.1", 0)) as hub:
        online = {"HF_HUB_OFFLINE": None, "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        assert expected in complaint(lungfish(tmp_path, CHECK_COMMAND, **current, **online))
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()


def test_the_check_refuses_a_model_that_a_runner_could_not_open(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    current = {CURRENT_VARIABLE: Current("127.0.0.1", 8686, "/m", None, 1, 1).encode()}
    assert "Cannot load the model" in complaint(lungfish(tmp_path, CHECK_COMMAND, "--model", model, **current))


@pytest.fixture
def restarter(tmp_path):
    return restarting.Restarter(Settings(model=ModelSpec(name="m", path=tmp_path), home=tmp_path), os.environ, None)


def test_a_check_that_hangs_fails(restarter, monkeypatch):
    monkeypatch.setattr(restarting, "CHECK_SECONDS", 0.1)
    monkeypatch.setattr(restarting, "_command_line", lambda _: ["sleep", "1000"])
    assert "did not finish its check" in trio.run(restarter.check)


def test_a_child_with_another_mlx_asks_for_a_restart_even_without_a_death(restarter, monkeypatch):
    async def asks():
        await restarter.follow_install(after_death=False)
        with trio.move_on_after(0.05):
            await restarter.asked()
            return True
        return False

    build.versions()
    assert not trio.run(asks)
    version = build.version
    monkeypatch.setattr(build, "version", lambda name: "99" if name == "mlx" else version(name))
    assert trio.run(asks)


@pytest.fixture
def other_server():
    class Status(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n{}")

    with http.server.HTTPServer(("127.0.0.1", 0), Status) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}"
        listening.shutdown()


def test_the_command_leaves_alone_an_older_server_and_one_that_was_not_named(tmp_path, other_server):
    with publishing(tmp_path, None) as publish:
        publish(other_server)  # With the id of this process, which a SIGHUP would end.
        with pytest.raises(StartupError, match="older version"):
            restart(home=tmp_path)
        publish("http://127.0.0.1:9")
        folder_of(tmp_path, os.getpid()).mkdir(parents=True)
        with command_socket(tmp_path, os.getpid(), listen=True), pytest.raises(StartupError, match="is not running"):
            restart(url=other_server, home=tmp_path)


@pytest.mark.parametrize("long", [False, True])
def test_the_command_reaches_a_home_with_a_long_path_or_from_a_folder_that_is_gone(tmp_path, monkeypatch, long):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # macOS's own is too long already.
        home = Path(short, "h" * (200 if long else 1))
        folder_of(home, 1).mkdir(parents=True)
        monkeypatch.chdir(tmp_path)
        if not long:
            tmp_path.rmdir()
        with command_socket(home, 1, listen=True) as listener, command_socket(home, 1) as command:
            with listener.accept()[0] as accepted:
                accepted.send(b"heard")
            assert command.recv(10) == b"heard"


@pytest.fixture
def copying(tmp_path, monkeypatch):
    """Runs from a copy, and gives that copy."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))

    @contextlib.contextmanager
    def copying():
        with running_from_copy(tmp_path):
            yield Path(sys.path[0], "lungfish")

    return copying


def test_servers_with_one_process_id_keep_their_own_copies_and_clear_those_left_behind(tmp_path, copying):
    left = [folder_of(tmp_path, pid) / "copy" for pid in (os.getpid(), 2**30)]
    for folder in left:
        folder.mkdir(parents=True)
    with copying() as first:
        assert not any(folder.exists() for folder in left)
        with copying() as second:  # As in another container.
            assert build.hash_sources(second) == build.build_id()
        assert not second.exists()
        assert build.hash_sources(first) == build.build_id()
    assert not list((tmp_path / "running").iterdir())


def test_a_copy_that_fails_is_removed_and_the_server_goes_on(tmp_path, copying):
    before, limits = list(sys.path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.ExitStack() as stack, capture_logs() as logged:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            stack.enter_context(copying())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert sys.path == before
        assert not list(folder_of(tmp_path, os.getpid()).iterdir())
    assert logged[0]["event"].startswith("no copy of the code")


IN_A_TERMINAL = """
import os, signal, sys
from lungfish.supervision.terminal import Terminal

os.open(sys.argv[1], os.O_RDWR)  # A session leader's first terminal becomes its own.
signal.signal(signal.SIGHUP, getattr(signal, sys.argv[2]))
terminal = Terminal(None)
print("started", flush=True)
for _ in sys.stdin:
    print("restart" if terminal.hang_up() else "nothing", flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, opening a terminal does not make it the process's")
@pytest.mark.parametrize(("at_start", "answer", "status"), [("SIG_DFL", "", 129), ("SIG_IGN", "nothing\n", 0)])
def test_sighup_asks_for_a_restart_until_the_terminal_closes(at_start, answer, status):
    master, slave = pty.openpty()
    command = [sys.executable, "-c", IN_A_TERMINAL, os.ttyname(slave), at_start]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    with subprocess.Popen(command, **pipes, start_new_session=True) as process:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert process.stdout.readline() == "started\n"
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "restart\n"
        os.close(slave)
        os.close(master)
        assert (process.communicate("\n")[0], process.returncode) == (answer, status)


@with_rig
async def test_a_request_sent_behind_a_live_reply_is_handed_over_unread(rig):
    rig.admit_everything()
    async with rig.scheduler() as link, trio.open_nursery() as nursery:
        client = await rig.post_without_reading(COMPLETIONS, tokens=1)
        id, kept = await accept(link), []
        for connection in rig.server._connections:
            await connection.hand_over(kept.append)
        nursery.start_soon(rig.server.hand_over, kept.append)
        await client.send_all(b"GET /next")
        await trio.sleep(0.05)
        assert not kept
        say(link, id, 0, "a")
        assert (await client.receive_some()).startswith(b"HTTP/1.1 200")
        while not kept:  # noqa: ASYNC110
            await trio.sleep(0.01)
    with socket.socket(fileno=kept[0]) as connection:
        assert connection.recv(100) == b"GET /next"


@with_rig
async def test_a_client_that_never_reads_does_not_hold_a_restart(rig):
    rig.patch(server, "STALL_TIMEOUT", 0.1)
    rig.admit_everything()
    async with rig.scheduler() as link:
        await rig.post_without_reading(COMPLETIONS, tokens=10**6, stream=True)
        say(link, await accept(link), 0, "a" * 10**5)
        for connection in rig.server._connections:
            connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        kept = []
        await rig.server.hand_over(kept.append)
        assert not kept


def test_a_backlog_is_paced_however_late_it_is_read_and_later_requests_are_not():
    async def most_at_once(backlog):
        inside, counts = set(), []

        async def request(number):
            async with backlog.turn(places=2):
                inside.add(number)
                counts.append(len(inside))
                await trio.sleep(10)
                inside.remove(number)

        async with trio.open_nursery() as nursery:
            for number in range(5):
                nursery.start_soon(request, number)
        return max(counts)

    async def main():
        backlog = Backlog()
        backlog.open()
        await trio.sleep(60)
        return await most_at_once(backlog), await most_at_once(backlog)

    assert trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0)) == (2, 5)


def test_the_check_refuses_larger_weights_in_the_same_folder(tmp_path):
    budget = weights_size(tiny_model()) + 1
    running = Current("127.0.0.1", 8686, str(tiny_model()), budget, 1, 1, weights=1)
    flags = ("--model", tiny_model(), "--memory-budget", budget)
    assert "would not fit" in complaint(
        lungfish(tmp_path, CHECK_COMMAND, *flags, **{CURRENT_VARIABLE: running.encode()})
    )
