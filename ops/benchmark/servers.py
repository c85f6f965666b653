"""Starts and stops each contender on a free loopback port."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

from lungfish.cache.files import cache_root
from ops.benchmark.client import Failed, Stream, get, wait_until
from ops.benchmark.memory import MemoryWatch

MOST_STREAMS = 32
STOP_PATIENCE = 20


@dataclass(frozen=True)
class Bench:
    """What all contenders share."""

    backend: str
    model: Path
    folder: Path  # For logs, converted weights and Lungfish's home.


class BareLoop:
    """A context manager around the process of `ops.benchmark.bare`."""

    def __init__(self, bench: Bench, prompt: int, reply: int) -> None:
        self._log = bench.folder / "bare.log"
        arguments = map(str, (bench.model, bench.folder / "home", prompt, reply))
        command = [sys.executable, "-m", "ops.benchmark.bare", *arguments]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, bufsize=0, stdin=PIPE, stdout=PIPE, stderr=log)

    def __enter__(self) -> "BareLoop":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def rate(self, streams: int) -> float:
        return self._ask(str(streams))

    def bounds(self) -> dict[str, Any]:
        return self._ask("")

    def _ask(self, line: str) -> Any:
        try:
            self._process.stdin.write(f"{line}\n".encode())
            return json.loads(self._process.stdout.readline())
        except (BrokenPipeError, ValueError):
            raise Failed(f"the bare loop ended; see {self._log}") from None


class Server:
    """A context manager. A subclass gives the command."""

    new_home = False  # Whether it first starts with nothing compiled, checked or measured.

    def __init__(self, name: str, bench: Bench, *arguments: Any) -> None:
        self.name = name
        self.bench = bench
        self.arguments = arguments
        self._log = bench.folder / f"{name.replace(', ', '-').replace(' ', '-')}.log"

    def command(self) -> list[Any]:
        raise NotImplementedError

    def variables(self) -> dict[str, str]:
        return {}

    def __enter__(self) -> "Server":
        self.start()
        self.memory = MemoryWatch(self.bench.backend, lambda: self._process.pid)
        return self

    def __exit__(self, *_: object) -> None:
        self.memory.stop()
        self.stop()

    def stream(self, prompt: Any, max_tokens: int, **options: Any) -> Stream:
        return Stream(self.port, prompt, max_tokens, **options)

    def start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("LUNGFISH_", "LLAMA_"))}
        variables |= {"LUNGFISH_HOME": str(self.bench.folder / "home"), "HF_HUB_OFFLINE": "1"}
        variables |= self.variables()
        command = [*self.command(), *self.arguments, "--host", "127.0.0.1", "--port", self.port]
        began = time.perf_counter()
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                map(str, command), env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )
        try:
            wait_until(self._is_healthy, f"{self.name} to start")
            self.greet()
            self.start_seconds = time.perf_counter() - began
        except BaseException:
            self.stop()
            raise

    def greet(self) -> None:
        """A server may call itself healthy before it has loaded the model."""
        self.stream("Hello", 1).finish()

    def stop(self) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_PATIENCE)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Even an idle server takes some time from whatever is measured beside it."""
        os.killpg(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self._process.pid, signal.SIGCONT)

    def restart(self) -> None:
        self.stop()
        self.start()
        self.settle()

    def settle(self) -> None:
        """Waits for background work that would disturb a timing."""

    def _is_healthy(self) -> bool:
        if self._process.poll() is not None:
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise Failed(f"it exited with status {self._process.returncode}: {last_words}")
        return get(self.port, "/health") is not None


class Lungfish(Server):
    def __init__(self, name: str, bench: Bench, *arguments: Any, new_home: bool = False) -> None:
        super().__init__(name, bench, *arguments)
        self.new_home = new_home
        self._home = bench.folder / "home"

    def variables(self) -> dict[str, str]:
        return {"CUDA_CACHE_PATH": str(self._home / "kernels" / "driver")}  # NVIDIA's compiler has a cache of its own.

    def command(self) -> list[Any]:
        serve = [sys.executable, "-m", "lungfish", "serve"]
        return [*serve, "--model", self.bench.model, "--max-running-requests", MOST_STREAMS]

    def __enter__(self) -> Server:
        # Compiled kernels may outlive a run. Prompts may not, since each contender is sent the same ones.
        shutil.rmtree(self._home if self.new_home else cache_root(self._home), ignore_errors=True)
        return super().__enter__()

    def status(self) -> dict[str, Any]:
        return wait_until(lambda: get(self.port, "/status"), "/status")

    def actors(self, role: str) -> list[dict[str, Any]]:
        return [actor for actor in self.status()["actors"] if actor["role"] == role]

    def wait_for_spare(self) -> None:
        wait_until(lambda: any(spare["ready"] for spare in self.actors("spare")), "a spare runner", interval=0.2)

    def wait_for_disk(self) -> None:
        wait_until(lambda: not self.status()["cache"]["unsaved"], "the prompt cache to reach the disk")

    def settle(self) -> None:
        """Checkpoints that wait for their conversation to be idle are left to land when they do, as in real use."""
        self.wait_for_spare()
        wait_until(lambda: not self.status()["memory"]["transient"], "the writes under way to end")


class MlxLm(Server):
    def command(self) -> list[Any]:
        return [sys.executable, "-m", "mlx_lm", "server", "--model", self.bench.model]

    def variables(self) -> dict[str, str]:
        """As Lungfish sets them for itself: kernels outlive a run, and many new shapes are no error."""
        return {"MLX_PTX_CACHE_DIR": str(self.bench.folder / "mlx-kernels"), "MLX_ENABLE_CACHE_THRASHING_CHECK": "0"}


class LlamaCpp(Server):
    """Threads, flash attention and batch sizes are left at its defaults, which suit the machine."""

    def __init__(self, name: str, bench: Bench, program: Path, weights: Path, *arguments: Any) -> None:
        super().__init__(name, bench, *arguments)
        self._program, self._weights = program, weights

    def command(self) -> list[Any]:
        context = 16384 if self.bench.backend == "cpu" else 65536  # All slots share it.
        slots = ["--parallel", MOST_STREAMS, "--kv-unified", "--ctx-size", context]
        return [self._program, "--model", self._weights, "--offline", *slots]


def describe_llama_build(program: Path) -> str:
    """It names its instruction sets only in a verbose log, which would slow a timed run. With no model it exits."""
    options = ["--verbose", "--offline", "--model", os.devnull, "--host", "127.0.0.1", "--port", "0"]
    log = subprocess.run([program, *options], stdout=PIPE, stderr=STDOUT, errors="replace", timeout=60).stdout
    features = re.findall(r"(\w+) = 1 \|", "".join(re.findall(r"system_info:.*", log)))
    if not features:
        return "This llama.cpp does not name its instruction sets."
    note = f"This llama.cpp was built with {', '.join(features)}."
    if "SSE3" in features and "AVX2" not in features:
        note += " That leaves out AVX2, so a build for this processor may be several times faster."
    return note
