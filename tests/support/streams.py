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


@contextlib.contextmanager
def runner_held(server, condition):
    """Lets the runners work in short bursts until the requests in `/status` meet a condition, and holds them there."""
    pids = [actor["pid"] for actor in server.status()["actors"] if actor["role"] == "runner"]

    def send(number):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def caught():
        send(signal.SIGCONT)
        time.sleep(0.01)
        send(signal.SIGSTOP)
        return condition(server.status()["requests"])

    try:
        wait_until(caught, "the moment to strike")
        yield lambda: send(signal.SIGCONT)
    except BaseException:
        send(signal.SIGCONT)
        raise


def decoding(count):
    return lambda requests: sum(request["reply_tokens"] > 5 for request in requests) == count


def prefilling(requests):
    return any(0 < request["computed_tokens"] < request["prompt_tokens"] - 500 for request in requests)
