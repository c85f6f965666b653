"""A real `lungfish serve` in its own process group, on a free loopback port."""

import compileall
import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

from lungfish.build import PACKAGE

PATIENCE = 120
# Without -P, this folder's http.py would hide the standard library's.
_GATED = ("-P", str(Path(__file__).with_name("gated.py")))


def wait_until(condition, what="a condition", timeout=PATIENCE):
    """Polls until `condition()` is true, and returns its value."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"timed out waiting for {what}"
        time.sleep(min(0.02 + waited / 20, 0.1))  # Each look takes time from the server that is waited for.
    return value


@functools.cache
def compile_sources():
    """As pip would. Each server's children run from a copy of the package, and would otherwise compile it afresh."""
    for folder in (PACKAGE, PACKAGE / "actors"):
        compileall.compile_dir(folder, quiet=2)


def environment(home, changes=None):
    """A None among the changes removes a variable."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("LUNGFISH_")}
    variables |= {"LUNGFISH_HOME": str(home), "LUNGFISH_LOG_FORMAT": "json", "HF_HUB_OFFLINE": "1"}
    # Every actor would otherwise compile its sources afresh.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    variables |= {"MLX_DISABLE_COMPILE": "1", "OPENBLAS_NUM_THREADS": "1"} | (changes or {})
    return {name: value for name, value in variables.items() if value is not None}


class Server:
    """Use it in a `with`. `env` changes its variables. Only one that is `gated` has a `gate`."""

    def __init__(self, model, *flags, home, env=None, api_key=None, gated=False):
        compile_sources()
        self.home = Path(home)
        self.home.mkdir(parents=True, exist_ok=True)
        self._output = self.home.parent / f"{self.home.name}-{time.monotonic_ns()}.log"
        self._headers = {"x-api-key": api_key} if api_key else {}
        command, variables = ("-m", "lungfish"), {"LUNGFISH_API_KEY": api_key} | (env or {})
        if gated:
            self._gate = self._output.with_suffix(".gate")
            self._set_gate({"reply": 2**31, "computed": 2**31})
            command, variables["GATE_FILE"] = _GATED, str(self._gate)
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, *command, "serve", "--model", str(model), "--port", "0", *map(str, flags)],
                env=environment(self.home, variables),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            self.url = wait_until(self._announced, "the server to start")[1]
            self.http = httpx.Client(base_url=self.url, headers=self._headers, timeout=PATIENCE, trust_env=False)
            self.wait_healthy()
        except BaseException:
            self.kill_all()
            print(self.output)
            raise
        return self

    def __exit__(self, kind, *_):
        self.http.close()
        self.kill_all()
        if kind:
            print(self.output)

    def _announced(self):
        assert self.process.poll() is None, "the server exited"
        return re.search(r"ready at (http://\S+)", self.output)

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def logged(self, event=None):
        lines = [json.loads(line) for line in self.output.splitlines(keepends=True) if re.fullmatch(r"\{.*\}\n", line)]
        return [line for line in lines if event in (None, line["event"])]

    def failure(self):
        """The output of a server that is expected not to start."""
        try:
            assert self.process.wait(PATIENCE) != 0
        finally:
            self.kill_all()
        return self.output

    def wait_healthy(self):
        wait_until(lambda: self.http.get("/health").status_code == 200, "a healthy server")

    def status(self):
        return self.http.get("/status").raise_for_status().json()

    def actor(self, role, nth=0):
        return [actor for actor in self.status()["actors"] if actor["role"] == role][nth]

    def wait_for(self, condition):
        """The first `/status` that meets the condition."""
        return wait_until(lambda: condition(status := self.status()) and status, "a certain status")

    @contextlib.contextmanager
    def gate(self, **limits):
        """Meanwhile each sequence stops with `reply` tokens of reply, or with `computed` tokens. All else goes on."""
        outer = json.loads(self._gate.read_text())
        self._set_gate(outer | limits)
        try:
            yield
        finally:
            self._set_gate(outer)

    def _set_gate(self, limits):
        draft = self._gate.with_suffix(".draft")
        draft.write_text(json.dumps(limits))
        draft.replace(self._gate)

    def signal(self, role, number=signal.SIGKILL, nth=0):
        pid = wait_until(lambda: self.actor(role, nth)["pid"], f"a {role}")
        os.kill(pid, number)
        return pid

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self):
        """Stops it as a service manager would, and returns the exit status."""
        self.process.terminate()
        return self.process.wait(PATIENCE)

    def kill_all(self):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
