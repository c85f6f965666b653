"""Tries grammars in child processes, and remembers the verdicts.

On some schemas llguidance overflows its stack or never returns. Here that costs one refusal, and no actor.
"""

import atexit
import hashlib
import json
import signal
import socket
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil
import structlog

from lungfish.chat.cancellation import check_cancelled
from lungfish.messages.admission import AdmissionError
from lungfish.messages.refusal import Broken
from lungfish.messages.retries import MAX_FAILURES

log = structlog.get_logger()

CHILDREN = 2  # A request uses one at a time, so its slow schema leaves the other to the rest.
CPU_SECONDS = 5.0  # For one grammar. Those of real schemas take milliseconds.
IDLE_TICKS = 30  # A child that uses no CPU time for this many is hung. Ticks stop while a laptop sleeps.
REMEMBERED = 1 << 15  # Verdicts, each of at most a few hundred bytes.

_TICK = 0.1
_PROGRAM = Path(__file__).with_name("compiler_child.py")
# How a stack overflow or a failed allocation ends a process.
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT)
# Plain words for those of llguidance's errors that describe its internals.
_MEANINGS = {
    "NoExtension": "no value satisfies it, as when a reference leads only back to itself",
    "Current row has": "it has too many optional properties or alternatives in one place",
    "coerce_one_of": "a value might match several alternatives of a oneOf, so use anyOf",
}
_LOST = Broken(
    message=f"The process that compiles schemas was killed or hung {MAX_FAILURES} times on this request. "
    "Check that the machine has memory to spare, or simplify the schemas."
)


class _Child:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_TICK)
        with theirs:
            program, end = [sys.executable, "-P", str(_PROGRAM)], theirs.fileno()
            self._process = psutil.Popen(program, stdin=end, stdout=end, stderr=subprocess.DEVNULL)

    def ask(self, line: bytes, abandoned: threading.Event) -> bytes | None:
        """None if it dies, hangs or is abandoned. Its own timer ends it if it computes for too long."""
        unsent, answer, idle, used = memoryview(line), bytearray(), 0, 0.0
        while not answer.endswith(b"\n"):
            try:
                if unsent:
                    unsent = unsent[self._socket.send(unsent) :]
                elif received := self._socket.recv(1 << 16):
                    answer += received
                else:
                    return None
            except TimeoutError:
                before, used = used, self._cpu_seconds()
                idle = 0 if used > before else idle + 1
                if idle >= IDLE_TICKS or abandoned.is_set():
                    return None
            except OSError:
                return None
        return bytes(answer)

    def end(self) -> int:
        """Returns its exit status."""
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        self._socket.close()
        return int(self._process.wait() or 0)

    def _cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            times = self._process.cpu_times()
            return times.user + times.system
        return 0.0


class Compiler:
    """Any number of threads may use it. They take turns a grammar at a time, and a remembered one waits for none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._verdicts: OrderedDict[bytes, str] = OrderedDict()
        self._turns = ThreadPoolExecutor(CHILDREN)
        self._idle: list[_Child] = []  # One is started only when none is idle.

    def fault(self, grammar: str) -> str:
        """Why a reply cannot be held to the grammar. Empty if it can."""
        check_cancelled()
        line = json.dumps([grammar, CPU_SECONDS]).encode() + b"\n"
        key = hashlib.sha256(line).digest()
        if (verdict := self._recall(key)) is not None:
            return verdict
        abandoned = threading.Event()
        turn = self._turns.submit(self._judge, key, line, abandoned)
        try:
            while wait([turn], _TICK).not_done:
                check_cancelled()
            return turn.result()
        finally:
            turn.cancel()
            abandoned.set()

    def close(self) -> None:
        self._turns.shutdown()
        while self._idle:
            self._idle.pop().end()

    def _recall(self, key: bytes) -> str | None:
        with self._lock:
            if key in self._verdicts:
                self._verdicts.move_to_end(key)
            return self._verdicts.get(key)

    def _judge(self, key: bytes, line: bytes, abandoned: threading.Event) -> str:
        if (verdict := self._recall(key)) is None:  # Another request may have brought the same grammar meanwhile.
            verdict = self._try(line, abandoned)
            with self._lock:
                self._verdicts[key] = verdict
                if len(self._verdicts) > REMEMBERED:
                    self._verdicts.popitem(last=False)
        return verdict

    def _try(self, line: bytes, abandoned: threading.Event) -> str:
        """A grammar is blamed only for running out of time, or for crashing a second child too."""
        with self._lock:
            child = self._idle.pop() if self._idle else None
        crashed = False
        for _ in range(MAX_FAILURES):
            child = child or _Child()
            if answer := child.ask(line, abandoned):
                with self._lock:
                    self._idle.append(child)
                return _cause(json.loads(answer))
            status, child = child.end(), None
            if abandoned.is_set():
                raise CancelledError
            if -status == signal.SIGPROF:
                return "it takes too long"
            if -status in _CRASHES and crashed:
                return "it is too large, or its references too deep"
            crashed |= -status in _CRASHES
            log.warning("the grammar compiler died or hung", status=status)
        raise AdmissionError(_LOST)


def _cause(error: str) -> str:
    """The first line, less its place in the grammar. What is wrong with a pattern stands in a later one."""
    if not error:
        return ""
    first, *rest = error.splitlines()
    if known := next((meaning for words, meaning in _MEANINGS.items() if words in first), None):
        return known
    details = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    return " ".join([first.rpartition("): ")[2] or first, *details])[:300] or "llguidance gives no reason"


_shared = Compiler()
atexit.register(_shared.close)
fault = _shared.fault
