"""How the server starts, stops and gives up."""

import os
import shutil
import signal
import socket
import sys

import psutil
import pytest

from lungfish.errors import EXIT_CONFIGURATION, EXIT_TEMPORARY
from tests.support.models import tiny_model
from tests.support.pressure import MIB, OtherPrograms
from tests.support.server import PATIENCE, Server, wait_until
from tests.support.streams import in_background, replied


def all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, processes))


def test_ctrl_c_lets_a_reply_finish_and_exits_0(tmp_path):
    with Server(tiny_model(), "--drain-timeout", PATIENCE, home=tmp_path, gated=True) as server:
        children = server.children()
        with server.gate(reply=10):
            [reply] = in_background(server, [{"prompt": "a", "max_tokens": 100}])
            server.wait_for(replied(10))
            os.killpg(server.process.pid, signal.SIGINT)
            wait_until(lambda: "stopping" in server.output, "the signal to be heard")
        assert reply.result()[2] == 100
        assert server.process.wait(PATIENCE) == 0
        wait_until(lambda: all_gone(children), "the children to go")
        assert "Traceback" not in server.output


def test_systemd_hears_each_state_and_sigterm_cuts_an_endless_reply(socket_folder):
    folder = socket_folder
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(folder / "notify"))
        manager.settimeout(PATIENCE)

        def hear(state):
            while (heard := manager.recv(100)) != state:
                assert heard == b"WATCHDOG=1"

        variables = {"NOTIFY_SOCKET": str(folder / "notify"), "WATCHDOG_USEC": "6000000"}
        server = Server(tiny_model(), "--drain-timeout", 0.2, home=folder / "home", env=variables, gated=True)
        try:
            hear(b"READY=1")
            assert "ready at" in server.output
            hear(b"WATCHDOG=1")
            with server, server.gate(reply=10):
                [endless] = in_background(server, [{"prompt": "a", "max_tokens": 100}])
                server.wait_for(replied(10))
                server.process.terminate()
                hear(b"STOPPING=1")
                with pytest.raises(AssertionError, match="error"):
                    endless.result()
                assert server.process.wait(PATIENCE) == 0
        finally:
            server.kill_all()


def test_a_spare_becomes_the_runner_and_no_child_outlives_a_killed_supervisor(tmp_path):
    with Server(tiny_model(), home=tmp_path) as server:
        [spare] = wait_until(lambda: [each for each in server.status()["actors"] if each["role"] == "spare"], "a spare")
        server.signal("runner")
        wait_until(lambda: server.actor("runner")["pid"] == spare["pid"], "the spare to take over")
        children = server.children()
        if sys.platform == "linux":  # Only its kernel ends a frozen child with its parent.
            server.signal("admission", signal.SIGSTOP)
        server.process.kill()
        wait_until(lambda: all_gone(children), "the children to go")


def test_restarts_leave_no_descriptors_behind(tmp_path):
    with Server(tiny_model(), home=tmp_path) as server:
        supervisor = psutil.Process(server.process.pid)
        wait_until(lambda: "spare" in {actor["role"] for actor in server.status()["actors"]}, "a spare")
        before = supervisor.num_fds()
        for _ in range(3):
            pid = server.signal("persistence")
            wait_until(lambda pid=pid: (now := server.actor("persistence"))["pid"] != pid and now["ready"], "a restart")
        wait_until(lambda: supervisor.num_fds() <= before, "the descriptors to be closed", timeout=10)


def test_a_crash_loop_ends_the_server_with_its_cause(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    with Server(model, "--disk-cache", 0, home=tmp_path / "home") as server:
        (model / "tokenizer.json").write_text("{")
        server.signal("admission")
        assert server.process.wait(PATIENCE) == 1
        [last_words] = server.logged("giving up")
        assert "admission died 8 times" in last_words["cause"]
        assert "tokenizer" in last_words["cause"]


def test_a_port_in_use_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        server = Server(tiny_model(), "--port", port, home=tmp_path)
        [line] = server.failure().splitlines()
    assert f"Port {port} is in use" in line
    assert server.process.returncode == EXIT_CONFIGURATION


@pytest.mark.skipif(sys.platform != "linux", reason="the other programs are set against a resident size")
def test_memory_that_other_programs_hold_at_the_start_is_worth_another_try(tmp_path):
    programs = OtherPrograms(tmp_path)
    programs.leave(20 * MIB)
    server = Server(tiny_model(), home=tmp_path / "home", env=programs.env)
    assert "Close other programs" in server.failure()
    assert server.process.returncode == EXIT_TEMPORARY
