"""One streamed request to an OpenAI-style server, with the time at which each piece arrived."""

import http.client
import json
import threading
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

PATIENCE = 600
FEWEST_TOKENS = 8
CONNECTION_TRIES = 5


class Failed(Exception):
    """A server did not do what the scenario needs."""


class EndedEarly(Failed):
    """The model stopped before there was anything to time, so the scenario needs another prompt."""


def wait_until(condition: Callable[[], Any], what: str, interval: float = 0.05) -> Any:
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise Failed(f"timed out waiting for {what}")
        time.sleep(interval)
    return value


def get(port: int, path: str) -> Any:
    """The JSON of a good answer, or None."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return json.load(response) if response.status == 200 else None
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


def post(port: int, path: str, body: dict[str, Any]) -> Any:
    """The JSON of an answer that is not streamed."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    try:
        response = _post(connection, path, json.dumps(body))
        if response.status != 200:
            raise Failed(f"{path} answered {response.status}: {response.read().decode(errors='replace')}")
        return json.load(response)
    except (OSError, http.client.HTTPException) as error:
        raise Failed(f"{path} gave no answer: {error}") from error
    finally:
        connection.close()


def _post(connection: http.client.HTTPConnection, path: str, body: str) -> http.client.HTTPResponse:
    """Tries again after a reset: mlx_lm.server's backlog holds 5 connections, and up to 32 arrive at once."""
    for _ in range(CONNECTION_TRIES):
        try:
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            return connection.getresponse()
        except (ConnectionResetError, BrokenPipeError):
            connection.close()
            time.sleep(0.01)
    raise Failed(f"the connection was reset {CONNECTION_TRIES} times")


class Stream:
    """Greedy, and read in a thread from the moment that it is made. A list of messages makes it a chat."""

    def __init__(self, port: int, prompt: str | list[dict[str, str]], max_tokens: int, **options: Any) -> None:
        self.times: list[float] = []
        self.text = ""
        self.usage: dict[str, Any] = {}
        self._error: Exception | None = None
        self._dropped = False
        self._ended = 0.0
        path, field = ("/v1/completions", "prompt") if isinstance(prompt, str) else ("/v1/chat/completions", "messages")
        body = {"model": "default_model", field: prompt, "max_tokens": max_tokens, "temperature": 0, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        self._thread = threading.Thread(target=self._read, args=(port, path, json.dumps(body)), daemon=True)
        self.sent = time.perf_counter()
        self._thread.start()

    def _read(self, port: int, path: str, body: str) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
        try:
            response = _post(connection, path, body)
            if response.status != 200:
                raise Failed(f"HTTP {response.status}: {response.read(300).decode(errors='replace')}")
            for line in response:
                if self._dropped:
                    return
                if line.startswith(b"data: {"):
                    self._take(json.loads(line.removeprefix(b"data: ")))
            if not self.usage:
                raise Failed("the stream ended without its usage")
        except (Failed, OSError, http.client.HTTPException) as error:
            self._error = error
        finally:
            self._ended = time.perf_counter()
            connection.close()

    def _take(self, event: dict[str, Any]) -> None:
        if "error" in event:
            raise Failed(f"the stream ended in an error: {event['error']}")
        self.usage = event.get("usage") or self.usage
        for choice in event.get("choices", ()):
            if text := choice.get("text") or choice.get("delta", {}).get("content"):
                self.times.append(time.perf_counter())
                self.text += text

    def finish(self) -> "Stream":
        self._thread.join()
        if self._error:
            raise Failed(str(self._error))
        return self

    def drop(self) -> None:
        self._dropped = True
        self.finish()

    def wait_for_pieces(self, count: int) -> None:
        wait_until(lambda: len(self.times) >= count or not self._thread.is_alive(), "a stream", interval=0.005)
        if len(self.times) < count:
            self.finish()
            raise EndedEarly("the reply ended early")

    @property
    def first_token_seconds(self) -> float:
        """A first token with no text of its own is timed by the end of a reply that has no more."""
        return (self.times[0] if self.times else self._ended) - self.sent

    @property
    def tokens(self) -> int:
        return self.usage["completion_tokens"]

    @property
    def cached_tokens(self) -> int:
        return (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    def longest_gap(self, since: float) -> float:
        return max(later - earlier for earlier, later in pairwise(self.times) if later > since)


def decode_rate(streams: Sequence[Stream]) -> float:
    """Tokens a second over all the streams, from when the last has begun until the first of full length ends.

    That leaves out prefill. A piece may hold several tokens, so pieces are weighed by the stream's usage.
    """
    streams = [stream for stream in streams if stream.finish().times]
    longest = max((stream.tokens for stream in streams), default=0)
    if longest < FEWEST_TOKENS:
        raise EndedEarly("the reply ended early")
    start = max(stream.times[0] for stream in streams)
    end = min(stream.times[-1] for stream in streams if stream.tokens == longest)
    if end <= start:
        raise Failed("the streams never ran all at once")
    tokens = 0.0
    for stream in streams:
        pieces = sum(start < moment <= end for moment in stream.times)
        tokens += pieces * (stream.tokens - 1) / max(len(stream.times) - 1, 1)
    return tokens / (end - start)
