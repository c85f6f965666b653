"""The truth about one request: its job and the tokens that have come. Any scheduler can go on from these."""

from collections import deque

from lungfish.messages.job import Job, Logprobs
from lungfish.messages.refusal import Broken, Refusal
from lungfish.messages.retries import Retries
from lungfish.messages.scheduler import Generated, Prefilled, Resubmit, Submit
from lungfish.tokens import count, pack, unpack

# A client this many tokens behind is paused until it has caught up.
MAX_UNREAD = 256


class Live:
    def __init__(self, job: Job, arrival: int) -> None:
        self.job = job
        self.arrival = arrival
        self.prompt_tokens = count(job.prompt)
        self.accepted = False
        self.paused = False
        self.retries = Retries()
        self.cached: int | None = None  # None until it first runs.
        self.computed = 0
        self.reply: list[int] = []
        self.unread: deque[tuple[int, Logprobs | None]] = deque()
        self.refusal: Refusal | None = None

    @property
    def complete(self) -> bool:
        return bool(self.reply) and self.job.ends_at(len(self.reply), self.reply[-1])

    @property
    def over(self) -> bool:
        """No more tokens will come."""
        return self.complete or self.refusal is not None

    @property
    def wants_pause(self) -> bool:
        return len(self.unread) >= (1 if self.paused else MAX_UNREAD)

    def submission(self) -> Submit | Resubmit:
        if not self.accepted:
            return Submit(job=self.job, arrival=self.arrival)
        return Resubmit(job=self.job, arrival=self.arrival, reply=pack(self.reply), retries=self.retries)

    def prefilled(self, message: Prefilled) -> None:
        # A resume finds the request's own work in the cache, which is no reuse.
        if self.cached is None:
            self.cached = min(message.cached, self.prompt_tokens)
        self.computed = max(self.computed, min(message.computed, self.prompt_tokens))
        self.retries = self.retries.reached(message.computed)

    def generated(self, message: Generated) -> int:
        """Takes the tokens that are new, and tells how many they were."""
        known = len(self.reply)
        if message.position > known:
            self.refusal = Broken(
                message=f"Tokens {known} to {message.position - 1} of the reply were lost inside the server. "
                "Please report this, with the server's log."
            )
            return 0
        for index, token in enumerate(unpack(message.tokens)):
            if message.position + index >= known and not self.complete:
                self.reply.append(token)
                self.unread.append((token, message.logprobs[index] if message.logprobs else None))
        self.retries = self.retries.reached(self.prompt_tokens + len(self.reply) - 1)
        return len(self.reply) - known
