"""The program that tries grammars. It answers each line of input with llguidance's error, or an empty string.

It leaves when its input is closed, as by its parent's death.
"""

import json
import resource
import signal
import sys
import threading
from contextlib import suppress
from itertools import chain

from llguidance import LLMatcher, LLTokenizer

_STACK = 4 << 20  # Less than a runner's, so that what compiles here compiles there.
_MEMORY = 1 << 30
_TRIAL_BYTES = 64


def _try(tokenizer: LLTokenizer, grammar: str) -> str:
    """Also writes the start of a reply, since llguidance meets some of its limits only then."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    for _ in range(_TRIAL_BYTES):
        allowed = matcher.compute_logit_bias()
        if matcher.is_stopped():
            break
        preferred = b'"' if allowed[ord("\\")] else b'{["'  # Out of strings, and into objects.
        matcher.consume_token(next(byte for byte in chain(preferred, range(len(allowed))) if allowed[byte]))
    return matcher.get_error()


def _serve() -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        grammar, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        error = _try(tokenizer, grammar)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(error), flush=True)


if __name__ == "__main__":
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY)):
        with suppress(ValueError, OSError):
            resource.setrlimit(limit, (most, most))
    threading.stack_size(_STACK)
    server = threading.Thread(target=_serve)
    server.start()
    server.join()
