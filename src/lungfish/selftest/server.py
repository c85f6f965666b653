"""The server under test, as any client sees it."""

import json
import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import httpx2

from lungfish.message import Json
from lungfish.selftest.scratch import PATIENCE, Program, Scratch, TrialError, wait_for

# A model's own defaults would change what is sampled, and what that costs.
_PLAIN = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class Server:
    def __init__(self, program: Program, http: httpx2.Client) -> None:
        self.program = program
        self._http = http

    def status(
        self, condition: Callable[[Json], object] = bool, what: str = "the server's status", seconds: float = PATIENCE
    ) -> Json:
        """The first that meets the condition and has the scheduler's part, which is missing while that restarts."""

        def whole() -> Json | None:
            with self._reaching():
                status: Json = self._http.get("/status").raise_for_status().json()
            return status if "models" in status and condition(status) else None

        return wait_for(whole, what, seconds)

    def complete(self, prompt: Sequence[int], max_tokens: int, **fields: Any) -> Generator[Json]:
        """The chunks of a streamed completion, of which the last has the usage."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, "stream_options": {"include_usage": True}}
        deadline = time.monotonic() + PATIENCE
        with self._reaching(), self._http.stream("POST", "/v1/completions", json=body | _PLAIN | fields) as response:
            for line in response.iter_lines():
                if time.monotonic() > deadline:
                    raise TrialError(f"A reply was not finished after {PATIENCE:.0f} s.")
                if line == "data: [DONE]":
                    return
                # A refusal is plain JSON.
                if (data := line.removeprefix("data: ")).startswith("{"):
                    if "error" in (chunk := json.loads(data)):
                        raise TrialError(f"A request failed: {chunk['error']['message']}")
                    yield chunk
        raise TrialError(f"A reply broke off, with HTTP status {response.status_code}.")

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx2.HTTPError as error:
            if self.program.process.poll() is not None:
                raise TrialError(f"The server stopped: {self.program.last_words()}") from None
            raise TrialError(f"The connection to the server failed: {type(error).__name__}.") from None


@contextmanager
def serving(scratch: Scratch, variables: Mapping[str, str], key: str | None) -> Iterator[Server]:
    def announced() -> re.Match[str] | None:
        if program.process.poll() is not None:
            raise TrialError(f"The server did not start: {program.last_words()}")
        return re.search(r"ready at (http://\S+) ", "\n".join(program.lines()))

    with scratch.run("lungfish", "serve", variables=variables) as program:
        url = wait_for(announced, "the server to start")[1]
        with httpx2.Client(base_url=url, headers={"x-api-key": key or ""}, timeout=PATIENCE, trust_env=False) as http:
            yield Server(program, http)
