"""Streams read in the background, and conditions on `/status` that tell how far they are."""

import json
from concurrent.futures import ThreadPoolExecutor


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


def background(function, *arguments):
    """A future of the call, on a thread of its own."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def in_background(server, bodies):
    """Futures of `stream`."""
    return [background(stream, server, body) for body in bodies]


def replied(*lengths):
    """One request for each length, with that many tokens of reply."""
    return lambda status: sorted(request["reply_tokens"] for request in status["requests"]) == sorted(lengths)


def computed(tokens):
    return lambda status: any(request["computed_tokens"] == tokens for request in status["requests"])


def saved(condition):
    """The condition, with all that has been computed on disk."""
    return lambda status: condition(status) and not status["cache"]["unsaved"]
