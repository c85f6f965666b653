"""What is asked of the server. The lengths follow its speed, so that a CPU takes about as long as a GPU."""

import os
import signal
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice

import psutil

from lungfish.message import Json
from lungfish.messages.selftest import Reply, Scores, Speed
from lungfish.selftest.prompts import Prompts
from lungfish.selftest.scratch import TrialError
from lungfish.selftest.server import Server

_PROMPT_SECONDS, _REPLY_SECONDS = 5.0, 3.0
_SHORT = 32
_LONGEST_PROMPT = 1100  # Past a periodic checkpoint, and past the sliding windows of Gemma and gpt-oss.
_SCORED = (16, 48)  # The fewest tokens of a reply that is judged, and the most.
_TIMED = (8, 128)
_ENDLESS = 4096
_LEAST_CONTEXT = 256
_RUNS = 3
_LOAD_SECONDS, _BUSY_PERCENT = 0.3, 60
_ALTERNATIVES = 20
_BEFORE_KILL = 4
_SAVE_SECONDS = 40.0  # A last checkpoint is written after at most 25 s.

_Token = tuple[int, Scores]


@dataclass(frozen=True)
class Resumed:
    reply: Reply
    first: int  # The tokens from here on are the new runner's.
    resumes: int  # As the server counts them.
    from_disk: int  # Tokens.
    pause: float


class Trials:
    def __init__(self, server: Server, prompts: Prompts) -> None:
        self._server, self._prompts = server, prompts
        self._bias = dict.fromkeys(prompts.words, 100)
        model = server.status(lambda it: it["models"][0]["context"], "the model to load")["models"][0]
        self._context: int = model["context"]
        self.batches: bool = model["max_running_requests"] > 1
        self.path = f"{model['compute_path']}; steps: {model['steps']}; context: {self._context}"
        if self._context < _LEAST_CONTEXT:
            raise TrialError(
                f"The trials need a context of {_LEAST_CONTEXT} tokens, and the server has {self._context}. Raise "
                "LUNGFISH_CONTEXT or LUNGFISH_MEMORY_BUDGET, or choose a smaller --model."
            )
        self._time(_SHORT, 2)  # A first request may compile kernels.
        wait, rate = self._time(_SHORT, _TIMED[0])
        self._length = _within(_PROMPT_SECONDS * _SHORT / wait, 2 * _SHORT, min(_LONGEST_PROMPT, self._context // 2))
        self._scored, self._timed = (_within(_REPLY_SECONDS * rate, *bounds) for bounds in (_SCORED, _TIMED))
        self.prompt = prompts.new(self._length)

    def speed(self) -> Speed:
        """The best of a few runs."""
        loads = [psutil.cpu_percent(_LOAD_SECONDS)]  # The server is idle, so this is other programs'.
        wait = min(self._time(self._length, 2)[0] for _ in range(_RUNS - 1))
        rate = max(self._time(_SHORT, self._timed)[1] for _ in range(_RUNS))
        loads.append(psutil.cpu_percent(_LOAD_SECONDS))
        return Speed(prompt=self._length, prefill=self._length / wait, decode=rate, busy=max(loads) > _BUSY_PERCENT)

    def reply(self) -> Reply:
        """Cold the first time, and then warm."""
        return self._whole(self.prompt)

    def batched(self) -> Reply:
        """Beside a sequence of another length."""
        with closing(self._endless(self._prompts.new(2 * _SHORT))) as other:
            next(other, None)
            return self._whole(self._prompts.new(_SHORT))

    def resumed(self) -> Resumed:
        with suppress(TrialError):  # A disk that takes nothing only makes the resume slower.
            self._server.status(lambda it: not it["cache"]["unsaved"], "the disk", _SAVE_SECONDS)
        # The other trials' requests must be gone, and a process id of 0 would kill this command's own group.
        before = self._server.status(lambda it: _runner(it) and not it["requests"], "an idle runner")
        victim = _runner(before)
        with closing(self._endless(self.prompt)) as stream:
            tokens = list(islice(stream, _BEFORE_KILL))
            try:
                os.kill(victim, signal.SIGKILL)
            except ProcessLookupError:
                raise TrialError("The runner died before it could be killed.") from None
            killed = time.monotonic()
            # A quick model is many tokens ahead of its client. Once the server has noticed, it knows all the old ones.
            noticed = self._server.status(lambda it: _runner(it) != victim, "the death to be seen")
            first = max((request["reply_tokens"] for request in noticed["requests"]), default=0)
            tokens += islice(stream, max(0, first + 1 - len(tokens)))
            pause = time.monotonic() - killed
            tokens += islice(stream, self._scored - 1)
        after = self._server.status()
        return Resumed(
            self._reply(self.prompt, tokens),
            max(first, _BEFORE_KILL),
            after["counters"]["resumed_streams"] - before["counters"]["resumed_streams"],
            after["cache"]["disk"]["hit_tokens"] - before["cache"]["disk"]["hit_tokens"],
            pause,
        )

    def _time(self, prompt: int, reply: int) -> tuple[float, float]:
        """The seconds to the first token, and the tokens a second after it."""
        # A bias takes a slower way of sampling, so it is only for a model that stops early without one.
        for bias in ({}, self._bias):
            tokens = self._prompts.new(prompt)
            began, times, count = time.perf_counter(), [], 0
            for chunk in self._server.complete(tokens, reply, temperature=1, seed=0, logit_bias=bias):
                if chunk.get("usage"):
                    count = chunk["usage"]["completion_tokens"]
                elif chunk["choices"][0]["text"] or chunk["choices"][0]["finish_reason"]:
                    times.append(time.perf_counter())
            if count > reply // 2 and len(times) > 1:
                return times[0] - began, (count - 1) / (times[-1] - times[0])
        raise TrialError(f"A reply that was to have {reply} tokens ended after {count}.")

    def _chunks(self, prompt: Sequence[int], length: int) -> Generator[Json]:
        return self._server.complete(prompt, length, temperature=0, logprobs=_ALTERNATIVES, logit_bias=self._bias)

    def _whole(self, prompt: tuple[int, ...]) -> Reply:
        *chunks, last = self._chunks(prompt, self._scored)
        tokens = [token for chunk in chunks for token in self._tokens(chunk)]
        if len(tokens) != self._scored:
            raise TrialError(f"A reply that was to have {self._scored} tokens had {len(tokens)}.")
        return self._reply(prompt, tokens, last["usage"]["prompt_tokens_details"]["cached_tokens"])

    def _endless(self, prompt: tuple[int, ...]) -> Generator[_Token]:
        with closing(self._chunks(prompt, min(_ENDLESS, self._context - len(prompt)))) as chunks:
            for chunk in chunks:
                yield from self._tokens(chunk)

    def _tokens(self, chunk: Json) -> Iterable[_Token]:
        ids = self._prompts.ids
        for scored in filter(None, (choice["logprobs"] for choice in chunk["choices"])):
            for text, own, top in zip(scored["tokens"], scored["token_logprobs"], scored["top_logprobs"], strict=True):
                if ids.get(text) not in self._prompts.words:
                    raise TrialError("The server chose a token that the request ruled out, as logits of NaN make it.")
                yield ids[text], {ids[other]: score for other, score in (top | {text: own}).items() if other in ids}

    def _reply(self, prompt: tuple[int, ...], tokens: list[_Token], cached: int = 0) -> Reply:
        chosen, scores = tuple(token for token, _ in tokens), tuple(scores for _, scores in tokens)
        return Reply(prompt=prompt, allowed=self._prompts.words, tokens=chosen, scores=scores, cached=cached)


def _runner(status: Json) -> int:
    """Its process id, or 0 between two."""
    return next((actor["pid"] or 0 for actor in status["actors"] if actor["role"] == "runner"), 0)


def _within(value: float, least: int, most: int) -> int:
    return max(least, min(most, int(value)))
