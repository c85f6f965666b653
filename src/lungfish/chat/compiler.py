"""Tries grammars in a child process, whose program is this file.

On some schemas llguidance overflows its stack or never returns. Here that costs one refusal, and no actor.
"""

import atexit
import json
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import chain

CPU_SECONDS = 5.0  # For one grammar. Those of real schemas take milliseconds.

_STACK = 4 << 20  # Less than a runner's, so that what compiles here compiles there.
_MEMORY = 1 << 30
_TRIAL_BYTES = 64


class _Compiler:
    """The child is started on first use, and leaves when its input is closed, as by this process's death."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        atexit.register(self._discard)

    def fault(self, grammar: str) -> str | None:
        """Why a reply cannot be held to the grammar, if it cannot."""
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self._discard()
                pipe, program = subprocess.PIPE, [sys.executable, "-P", __file__]
                self._child = subprocess.Popen(program, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            child = self._child
            assert child.stdin and child.stdout  # noqa: PT018
            with suppress(BrokenPipeError):
                child.stdin.write(json.dumps([grammar, CPU_SECONDS]).encode() + b"\n")
                child.stdin.flush()
            if answer := child.stdout.readline():
                return str(json.loads(answer)) or None
            if (status := child.wait()) >= 0:
                raise RuntimeError(f"the process that compiles grammars ended with status {status}")
            return "it takes too long" if status == -signal.SIGPROF else "it is too large, or its references too deep"

    def _discard(self) -> None:
        if self._child:
            self._child.kill()
            self._child.communicate()
            self._child = None


fault = _Compiler().fault


def _try(grammar: str) -> str:
    """Also writes the start of a reply, since llguidance meets some of its limits only then."""
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    for _ in range(_TRIAL_BYTES):
        allowed = matcher.compute_logit_bias()
        if matcher.is_stopped():
            break
        preferred = b'"' if allowed[ord("\\")] else b'{["'  # Out of strings, and into objects.
        matcher.consume_token(next(byte for byte in chain(preferred, range(len(allowed))) if allowed[byte]))
    return matcher.get_error()


def _serve() -> None:
    for line in sys.stdin:
        grammar, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        print(json.dumps(_try(grammar)), flush=True)


if __name__ == "__main__":
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY)):
        with suppress(ValueError, OSError):
            resource.setrlimit(limit, (most, most))
    threading.stack_size(_STACK)
    server = threading.Thread(target=_serve)
    server.start()
    server.join()
