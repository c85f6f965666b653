"""`lungfish restart` and SIGHUP, on real servers whose install and settings change under them."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import threading
import time

import psutil
import pytest

from lungfish.build import PACKAGE
from lungfish.model_files import weights_size
from lungfish.supervision.handover import command_socket, folder_of
from tests.support.cli import complaint, lungfish
from tests.support.http import COMPLETIONS, connect, raw_request
from tests.support.models import tiny_model
from tests.support.server import PATIENCE, Server, compile_sources, wait_until
from tests.support.streams import background, in_background, replied, stream

LONG = {"prompt": "a long story " * 50, "max_tokens": 100, "temperature": 0}
SHORT = {"prompt": "hi", "max_tokens": 2}


class Install:
    """A package of a server's own, to upgrade."""

    def __init__(self, folder):
        compile_sources()
        self.package = shutil.copytree(PACKAGE, folder / "site" / "lungfish")
        self.env = {"PYTHONPATH": str(self.package.parent)}
        self._marks = folder / "marks"
        self._marks.mkdir()

    def upgrade(self):
        """To a build whose processes leave a mark, and whose messages the one before cannot read."""
        with (self.package / "actors/__init__.py").open("a") as file:
            file.write(f"import os\nopen(f'{self._marks}/{{os.getpid()}}', 'w').close()\n")
        control = self.package / "messages/control.py"
        heartbeat = "class Heartbeat(Message):\n"
        assert heartbeat in control.read_text()
        control.write_text(control.read_text().replace(heartbeat, heartbeat + "    added: int = 1\n"))

    @property
    def upgraded(self):
        return {int(mark.name) for mark in self._marks.iterdir()}

    @contextlib.contextmanager
    def half_written(self):
        file = self.package / "api/routes.py"
        whole = file.read_text()
        file.write_text(whole + "def (")
        yield
        file.write_text(whole)


class Systemd:
    def __init__(self, listener):
        self._listener = listener
        self.env = {"NOTIFY_SOCKET": listener.getsockname()}

    def hear(self, count):
        return [self._listener.recv(100).split()[0].decode() for _ in range(count)]


@pytest.fixture
def systemd(socket_folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(socket_folder / "notify"))
        listener.settimeout(PATIENCE)
        yield Systemd(listener)


def restart(server):
    return lungfish(server.home.parent, "restart", "--home", server.home)


def pids(server):
    return {actor["pid"] for actor in server.status()["actors"]}


def wait_for_log(server, event, count=1):
    wait_until(lambda: len(server.logged(event)) >= count, event)


def answer(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


@contextlib.contextmanager
def steady_requests(server):
    """Clients that never retry: two on one connection each, and one that connects each time. Gives their statuses."""
    done, statuses = threading.Event(), []

    def ask(connection):
        connection.sendall(raw_request(COMPLETIONS, SHORT))
        statuses.append(answer(connection)[0])

    def kept_alive():
        with connect(server.url) as connection:
            while not done.wait(0.02):
                ask(connection)

    def connecting():
        while not done.wait(0.02):
            with connect(server.url) as connection:
                ask(connection)

    clients = [background(client) for client in (kept_alive, kept_alive, connecting)]
    try:
        yield statuses
    finally:
        done.set()
    for client in clients:
        client.result()


def test_a_restart_onto_a_changed_install_fails_no_request_and_leaves_no_old_child(tmp_path, systemd):
    install = Install(tmp_path)
    variables = install.env | systemd.env
    flags = ("--drain-timeout", 0, "--allow-host", "first", "--allow-host", "second")
    with Server(tiny_model(), *flags, home=tmp_path / "home", env=variables, gated=True) as server:
        supervisor, old = psutil.Process(server.process.pid), server.children()
        install.upgrade()
        (server.home / "models.toml").write_text('[serve]\ndisk_cache = "1GB"\nallow_origin = ["app://new"]')
        request = raw_request(COMPLETIONS, SHORT)
        with steady_requests(server) as statuses, connect(server.url) as idle, connect(server.url) as half_read:
            with server.gate(reply=10):
                [long] = in_background(server, [LONG])
                server.wait_for(lambda status: 10 in [each["reply_tokens"] for each in status["requests"]])
                command = background(restart, server)
                wait_for_log(server, "restarting once the live replies have finished")
                os.killpg(server.process.pid, signal.SIGHUP)
                served = len(statuses)
                wait_until(lambda: len(statuses) > served + 10, "requests to be served beside the long reply")
                half_read.sendall(request[:20])
            assert long.result()[2] == 100
            wait_for_log(server, "new requests wait for the restart")
            half_read.sendall(request[20:])
            assert answer(half_read)[0] == 200
            idle.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            # Signals through the exec, until the new build has a child.
            while not install.upgraded & {each.pid for each in supervisor.children()}:
                os.killpg(server.process.pid, signal.SIGHUP)
                time.sleep(0.02)
            assert command.result().returncode == 0, command.result().stderr
            assert answer(idle)[0] == 200
            served = len(statuses)
            wait_until(lambda: len(statuses) > served + 10, "requests to be served by the new build")
        assert set(statuses) == {200}
        status = server.wait_for(lambda status: all(actor["ready"] for actor in status["actors"]))
        assert server.process.pid in pids(server)
        assert {actor["pid"] for actor in status["actors"]} <= install.upgraded
        assert not any(each.is_running() for each in old)  # Nor a zombie.
        assert [each.status for each in supervisor.net_connections()] == [psutil.CONN_LISTEN]
        assert len(list(folder_of(server.home, supervisor.pid).glob("*/lungfish"))) == 1
        assert systemd.hear(3) == ["READY=1", "RELOADING=1", "READY=1"]
        assert status["cache"]["disk"]["limit"] == 10**9
        assert server.http.get("/health", headers={"host": "first", "origin": "app://new"}).status_code == 200
        usage = server.http.post(COMPLETIONS, json=LONG).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= 512
        assert len(server.logged("serving again")) == 1
        assert not [line for line in server.logged() if line["level"] == "error" or line["event"] == "actor died"]
        assert "resource_tracker" not in server.output


def test_a_crash_after_an_upgrade_leads_to_one_restart_once_the_install_is_whole(tmp_path):
    install = Install(tmp_path)
    with Server(tiny_model(), home=tmp_path / "home", env=install.env, gated=True) as server:
        expected = stream(server, LONG)
        install.upgrade()
        with server.gate(reply=10):
            [long] = in_background(server, [LONG])
            server.wait_for(replied(10))
            with install.half_written():
                server.signal("scheduler")
                wait_for_log(server, "not restarting")
                killed = server.signal("persistence")
                wait_until(lambda: (now := server.actor("persistence"))["pid"] != killed and now["ready"], "another")
                assert len(server.logged("restart requested")) == 1
                assert "SyntaxError" in server.logged("not restarting")[0]["cause"]
            server.signal("runner")
            wait_for_log(server, "restarting once the live replies have finished")
            assert not pids(server) & install.upgraded
        assert long.result() == expected
        wait_for_log(server, "serving again")
        assert server.actor("runner")["pid"] in install.upgraded
        assert len(server.logged("actor died")) == 3


@pytest.fixture
def short_queue(tmp_path, systemd):
    flags = ("--max-running-requests", 1, "--max-queued-requests", 1, "--drain-timeout", PATIENCE)
    with Server(tiny_model(), *flags, home=tmp_path / "home", env=systemd.env, gated=True) as server:
        assert systemd.hear(1) == ["READY=1"]
        yield server


def test_refused_restarts_a_backlog_and_a_stop_in_the_middle_of_a_restart(short_queue, systemd):
    server, config = short_queue, short_queue.home / "models.toml"
    children = pids(server)
    config.write_text(f"[serve]\nmemory_budget = {weights_size(tiny_model()) + 1}")
    assert "goes on as it was. By an estimate" in complaint(restart(server))
    assert systemd.hear(2) == ["RELOADING=1", "READY=1"]
    assert children <= pids(server)  # A spare may have joined them.

    config.write_text('[serve]\nmemory_budget = "4MiB"\nreplicas = 16')
    assert "goes on as it was. --replicas 16 puts" in complaint(restart(server))
    assert systemd.hear(2) == ["RELOADING=1", "READY=1"]

    # A mistake that is made after the check, while more requests gather than the queue holds.
    config.unlink()
    with server.gate(reply=10):
        [long] = in_background(server, [LONG])
        server.wait_for(replied(10))
        command = background(restart, server)
        wait_for_log(server, "restarting once the live replies have finished")
        config.write_text("[serve]\nprot = 1")
    wait_for_log(server, "new requests wait for the restart")
    backlog = in_background(server, [SHORT] * 12)
    assert "serve.prot is not a key" in complaint(command.result())
    assert [each.result()[2] for each in (long, *backlog)] == [100] + [2] * 12
    assert systemd.hear(2) == ["RELOADING=1", "READY=1"]

    config.unlink()
    with server.gate(reply=10):
        [long] = in_background(server, [LONG])
        server.wait_for(replied(10))
        server.process.send_signal(signal.SIGHUP)
        assert systemd.hear(1) == ["RELOADING=1"]
        command = command_socket(server.home, server.process.pid)
        wait_for_log(server, "restarting once the live replies have finished", 2)
        server.process.terminate()
        assert systemd.hear(1) == ["STOPPING=1"]
    assert long.result()[2] == 100
    assert server.process.wait(PATIENCE) == 0
    with command:
        assert b"was stopped" in command.recv(100)
    assert not list((server.home / "running").iterdir())
    assert "Traceback" not in server.output
