"""Streams read in the background, and a way to catch the server in the middle of them."""

import contextlib
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.server import wait_until


def stream(server, body):
    """The text and usage of a streamed completion, which must end well."""
    text, usage, last = "", None, None
    request = {"stream": True, "stream_options": {"include_usage": True}} | body
    with server.http.stream("POST", "/v1/completions", json=request) as response:
        assert response.status_code == 200, response.read()
        for last in (line[6:] for line in response.iter_lines() if line.startswith("data: ")):
            if last != "[DONE]":
                event = json.loads(last)
                assert "error" not in event, event
                text += "".join(choice["text"] for choice in event["choices"])
                usage = event.get("usage") or usage
    assert last == "[DONE]"
    return text, usage["prompt_tokens"], usage["completion_tokens"]


def in_background(server, bodies):
    """Futures of `stream`."""
    pool = ThreadPoolExecutor(len(bodies))
    futures = [pool.submit(stream, server, body) for body in bodies]
    pool.shutdown(wait=False)
    return futures


class Hold:
    """Keeps the runners stopped but for short bursts, so that a test can strike at a moment of its choice."""

    def __init__(self, server):
        self._server = server
        self._pids = [actor["pid"] for actor in server.status()["actors"] if actor["role"] == "runner"]

    def __enter__(self):
        self._send(signal.SIGSTOP)
        return self

    def __exit__(self, *_):
        self._send(signal.SIGCONT)

    def start(self, bodies):
        """Futures of streams that all set out together."""
        waiting = len(self._server.status()["requests"]) + len(bodies)
        futures = in_background(self._server, bodies)
        wait_until(lambda: len(self._server.status()["requests"]) >= waiting, "the requests to be accepted")
        return futures

    def until(self, condition):
        """Gives the first `/status` that meets the condition."""

        def caught():
            self._send(signal.SIGCONT)
            time.sleep(0.01)
            self._send(signal.SIGSTOP)
            return condition(status := self._server.status()) and status

        return wait_until(caught, "the moment to strike")

    def freeze(self):
        """Leaves the runners stopped for good."""
        self._pids = []

    def _send(self, number):
        for pid in self._pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def decoding(count):
    return lambda status: sum(request["reply_tokens"] > 5 for request in status["requests"]) == count


def prefilling(status):
    return any(0 < request["computed_tokens"] < request["prompt_tokens"] - 500 for request in status["requests"])
