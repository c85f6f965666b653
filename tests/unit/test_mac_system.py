"""Hangs, sleep, backups and ports, with stand-ins for what macOS does differently."""

import errno
import os
import plistlib
import socket
import subprocess
import sys
from unittest.mock import Mock

import psutil
import pytest
import trio

from lungfish import macos
from lungfish.cache.store import Store
from lungfish.errors import StartupError
from lungfish.link import open_link, socket_pair
from lungfish.messages.control import FromChild, Ready, ToChild
from lungfish.messages.ends import ActorName, End
from lungfish.supervision import awake, local
from lungfish.supervision.listener import listen
from lungfish.supervision.policy import SILENT_TICKS, HangDetector
from tests.support.mac import pretend_mac


async def until(condition):
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)


@pytest.mark.parametrize(("ready", "excused"), [(True, False), (False, True)])
def test_a_blocked_child_that_macos_calls_running_is_excused_only_while_it_starts(monkeypatch, ready, excused):
    pretend_mac(monkeypatch)
    monkeypatch.setattr(psutil.Process, "status", lambda _: psutil.STATUS_RUNNING)
    detector, process = HangDetector(0.001), Mock()
    monkeypatch.setattr(local, "HangDetector", lambda _: detector)

    async def watch():
        ours, theirs = socket_pair()
        async with (
            open_link(ours, ActorName(role="front"), End[ToChild, FromChild]("front", FromChild)) as link,
            open_link(theirs, ActorName(role="supervisor"), End[FromChild, ToChild]("supervisor", ToChild)) as peer,
            trio.open_nursery() as nursery,
        ):
            if ready:
                peer.send(Ready())
            nursery.start_soon(local.LocalChild(process, link, Mock(), None).watch, detector.interval)
            await until(lambda: process.kill.called or detector.silent > 50 * SILENT_TICKS)
            nursery.cancel_scope.cancel()

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as blocked:
        process.pid = blocked.pid
        trio.run(watch)
    assert process.kill.called != excused


def test_idle_sleep_is_held_off_only_while_there_is_work(monkeypatch, tmp_path):
    pretend_mac(monkeypatch)
    program, calls, looks = tmp_path / "caffeinate", tmp_path / "calls", []
    program.write_text(f"#!/bin/sh\ntrap '' TERM\necho $$ $* >> {calls}\nexec sleep 300\n")
    program.chmod(0o700)
    calls.touch()
    monkeypatch.setattr(awake, "_CAFFEINATE", str(program))
    monkeypatch.setattr(awake, "_POLL_SECONDS", 0.005)
    work = []

    async def held(count):
        work.append("request")
        await until(lambda: calls.read_text().count("\n") == count)
        pid, *arguments = calls.read_text().splitlines()[-1].split()
        assert arguments == ["-i", "-w", str(os.getpid())]
        assert psutil.pid_exists(int(pid))
        return int(pid)

    async def run():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(awake.stay_awake_while, lambda: looks.append(1) or bool(work))
            await until(lambda: len(looks) > 10)
            assert not calls.read_text()
            first = await held(1)
            work.clear()
            await until(lambda: not psutil.pid_exists(first))
            second = await held(2)
            nursery.cancel_scope.cancel()
        assert not psutil.pid_exists(second)

    trio.run(run)


def test_the_cache_is_kept_out_of_backups_even_after_it_was_deleted(monkeypatch, tmp_path):
    system, store = pretend_mac(monkeypatch), Store(tmp_path / "cache", 1000, lambda _: None)
    for _ in range(2):
        store.tidy()
        value = system.attributes.pop((bytes(tmp_path / "cache"), b"com.apple.metadata:com_apple_backup_excludeItem"))
        assert plistlib.loads(value, fmt=plistlib.FMT_BINARY) == "com.apple.backupd"
        (tmp_path / "cache").rmdir()


@pytest.mark.skipif(sys.platform != "darwin", reason="it asks the real file system")
def test_a_real_mac_has_the_attribute_that_excludes_from_backups(tmp_path):
    macos.exclude_from_backups(tmp_path)
    assert "com_apple_backup_excludeItem" in subprocess.check_output(["/usr/bin/xattr", tmp_path], text=True)


@pytest.mark.parametrize(
    ("theirs", "ours", "refused"),
    [("0.0.0.0", "127.0.0.1", True), ("127.0.0.1", "0.0.0.0", True), ("192.0.2.1", "127.0.0.1", False)],
)
def test_a_port_is_not_shared_with_a_program_whose_clients_we_would_meet(monkeypatch, theirs, ours, refused):
    class BsdSocket(socket.socket):
        """As in xnu, SO_REUSEADDR leaves only the same address in the way. Nothing is really bound."""

        def bind(self, address):
            if address == (theirs, 8686) or not self.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR):
                raise OSError(errno.EADDRINUSE, "Address already in use")

        def listen(self, _backlog):
            pass

    pretend_mac(monkeypatch)
    monkeypatch.setattr(socket, "socket", BsdSocket)
    if refused:
        with pytest.raises(StartupError, match="Port 8686 is in use"):
            listen(ours, 8686)
    else:
        listen(ours, 8686).close()
