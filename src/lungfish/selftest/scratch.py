"""A temporary folder and the processes that work in it, all gone at the end, however that comes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from lungfish.errors import StartupError

PATIENCE = 900.0  # For any one wait. On CUDA, MLX may compile several kernels meanwhile, at 100 s each.

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_EXIT_SECONDS = 30.0
_CHOICES = ("timed the fast path", "this model runs on", "memory is wired")
_DETAILS = ("actor", "reason", "cause", "exception", "speed_ups")
_Found = TypeVar("_Found")


class TrialError(Exception):
    """Why a trial gave nothing to judge."""


def wait_for(condition: Callable[[], _Found | None], what: str, seconds: float = PATIENCE) -> _Found:
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TrialError(f"Waited {seconds:.0f} s for {what}.")
        time.sleep(0.02)
    return found


@dataclass(frozen=True)
class Program:
    process: subprocess.Popen[bytes]
    log: Path

    def lines(self) -> list[str]:
        return self.log.read_text(errors="replace").splitlines()

    def notes(self) -> list[str]:
        """Its warnings, and how it chose its way of computing."""
        return list(filter(None, (_said(line, _CHOICES) for line in self.lines())))

    def last_words(self) -> str:
        status = self.process.returncode
        said = [text for line in self.lines() if (text := _said(line) if line.startswith("{") else line.strip())]
        ended = f"signal {-status}" if status < 0 else f"exit status {status}"
        return f"{said[-1].removeprefix('lungfish: ')} ({ended})" if said else ended


def _said(line: str, events: tuple[str, ...] = ()) -> str | None:
    """The text of a log line that is a warning, an error or one of `events`."""
    with suppress(ValueError, LookupError, TypeError):
        record = json.loads(line)
        if record["level"] in ("warning", "error") or record["event"].startswith(events):
            causes = [str(record[key]) for key in _DETAILS if record.get(key)]
            return ": ".join([record["event"], *(cause.strip().splitlines()[-1] for cause in causes)])
    return None


class Scratch:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.home = folder / "home"

    @contextmanager
    def run(self, module: str, *arguments: str, variables: Mapping[str, str]) -> Iterator[Program]:
        """Runs a module of Python. After the block, it and all its children are dead and their memory is free."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LUNGFISH_")}
        environment.pop("NOTIFY_SOCKET", None)  # It would speak for whatever service runs this command.
        environment.setdefault("CUDA_CACHE_PATH", str(self.folder / "cuda"))
        environment |= {"TMPDIR": str(self.folder), "HF_HUB_OFFLINE": "1", **variables}
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".log", delete=False) as log:
            command = [sys.executable, "-P", "-m", module, *arguments]
            process = None
            try:
                with _signals_deferred():
                    process = subprocess.Popen(
                        command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
                    )
                yield Program(process, Path(log.name))
            finally:
                if process:
                    with _signals_deferred():
                        _kill_group(process)


def _kill_group(leader: subprocess.Popen[bytes]) -> None:
    def alive(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            # A zombie has given its memory back, unless it still has other threads.
            return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        return False

    children = []
    if leader.poll() is None:
        with suppress(psutil.Error):
            children = psutil.Process(leader.pid).children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies.
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()
    with suppress(TrialError):
        wait_for(lambda: not any(map(alive, children)), "the processes to end", _EXIT_SECONDS)


@contextmanager
def scratch() -> Iterator[Scratch]:
    """Meanwhile Ctrl-C, SIGTERM and a closed terminal exit by unwinding, as the shell reports those signals."""
    with _handling(lambda number: sys.exit(128 + number)):
        try:
            folder = tempfile.TemporaryDirectory(prefix="lungfish-selftest-", ignore_cleanup_errors=True)
        except OSError as error:
            raise StartupError(f"Cannot make a scratch folder: {error.strerror}. Point TMPDIR at one.") from None
        try:
            yield Scratch(Path(folder.name))
        finally:
            with _signals_deferred():
                folder.cleanup()


@contextmanager
def _handling(handler: Callable[[int], object]) -> Iterator[None]:
    heard = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # As under nohup.
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in heard}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Not by a mask, which a child would inherit."""
    received: list[int] = []
    with _handling(received.append):
        yield
    if received:
        signal.raise_signal(received[0])
