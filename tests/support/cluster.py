"""A real `lungfish worker`, and a private network to put it on."""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import environment, wait_until

NEAR, FAR = "192.0.2.1", "192.0.2.2"
_CLONE_NEWNET = 0x40000000


class Worker:
    def __init__(self, home, *flags, inside=(), env=None, cwd=None):
        self.home = Path(home)
        self.secret_file = self.home / "cluster-secret"
        self._output = self.home.with_suffix(".log")
        self._command = [*inside, sys.executable, "-m", "lungfish", "worker", *map(str, flags)]
        self._environment = environment(home, env)
        self._cwd = cwd
        self._port = "0"

    def start(self):
        """Again on the same port, if it has run before."""
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                [*self._command, "--port", self._port],
                env=self._environment,
                cwd=self._cwd,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

        def announced():
            assert self.process.poll() is None, self.output
            return re.search(r"ready at (\S+:(\d+))", self.output)

        self.address, self._port = wait_until(announced, "the worker to start").groups()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def flags(self):
        return "--workers", self.address, "--secret-file", self.secret_file

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, kind, *_):
        self.kill()
        if kind:
            print(self.output)


class Network:
    def __init__(self, name):
        self.inside = ("ip", "netns", "exec", name)

    def cable(self, state):
        subprocess.run([*self.inside, "ip", "link", "set", "far", state], check=True)


@contextlib.contextmanager
def private_network():
    """Moves this thread, and all that it starts, to a network namespace with one cable to another and no way out."""
    if sys.platform != "linux" or not shutil.which("ip"):
        pytest.skip("needs Linux and iproute2")
    libc = ctypes.CDLL(None)
    name = f"lungfish-test-{os.getpid()}"
    with Path("/proc/thread-self/ns/net").open() as before:
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip("needs the right to make network namespaces")
        try:
            for command in (
                f"netns add {name}",
                "link set lo up",
                f"link add near type veth peer name far netns {name}",
                f"addr add {NEAR}/24 dev near",
                "link set near up",
                f"-n {name} addr add {FAR}/24 dev far",
                f"-n {name} link set far up",
                f"-n {name} link set lo up",
            ):
                subprocess.run(["ip", *command.split()], check=True)
            yield Network(name)
        finally:
            subprocess.run(["ip", "netns", "delete", name], check=False)
            assert libc.setns(before.fileno(), _CLONE_NEWNET) == 0
