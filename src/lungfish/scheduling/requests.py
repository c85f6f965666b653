"""Every live request: its tokens, its place in the queue, and what the front is told as it moves on or ends."""

from bisect import insort
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

from lungfish.cache.chain import Chain
from lungfish.memory.chunks import MAX_CHUNK
from lungfish.messages.job import Job
from lungfish.messages.refusal import Refusal
from lungfish.messages.retries import Retries
from lungfish.messages.runner import Advance
from lungfish.messages.scheduler import Failed, Generated, Interrupted, Prefilled, Resubmit, Results
from lungfish.scheduling.chunk_size import round_chunk
from lungfish.scheduling.world import World
from lungfish.tokens import TOKEN_BYTES, count, unpack


class Wait(Enum):
    """Why a request cannot start yet."""

    SLOT = auto()
    MEMORY = auto()
    CACHE = auto()  # Entries are being loaded or saved.
    FREED = auto()  # Another runner has yet to report its room free.
    PREFIX = auto()  # Another sequence is computing its prefix.


@dataclass(eq=False)
class Request:
    job: Job
    arrival: int
    retries: Retries = field(default_factory=Retries)
    chunk_limit: int = MAX_CHUNK
    cached: int = 0  # Prompt tokens that its last start took from the cache.
    matched: int = field(init=False)  # Tokens that its next start is expected to. Their images then cost nothing.
    paused: bool = False
    ended: bool = False
    chain: Chain = field(init=False)
    _waiting_since: dict[Wait, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.chain = Chain(self.job.keyed_prompt(), self.job.system_end)
        self.matched = self.prompt_length

    @property
    def prompt_length(self) -> int:
        return count(self.job.prompt)

    @property
    def known(self) -> int:
        return len(self.chain)

    @property
    def reply(self) -> bytes:
        return bytes(self.chain.tokens[len(self.job.prompt) :])

    @property
    def last_position(self) -> int:
        """The most tokens that it can need computed: the last of a reply is never fed back."""
        return self.prompt_length + self.job.max_tokens - 1

    @property
    def complete(self) -> bool:
        [last] = unpack(bytes(self.chain.tokens[-TOKEN_BYTES:]))
        return self.job.ends_at(self.known - self.prompt_length, last)

    def expect_cached(self, tokens: int) -> None:
        self.matched = tokens

    def pause(self, paused: bool) -> None:
        self.paused = paused

    def waited(self, reason: Wait, now: float) -> float:
        """The seconds since this was first asked for that reason. They count anew after a start."""
        return now - self._waiting_since.setdefault(reason, now)

    def stop_waiting(self, reason: Wait) -> None:
        self._waiting_since.pop(reason, None)

    def shrink_chunks(self, too_large: int) -> None:
        self.chunk_limit = round_chunk(min(too_large, self.chunk_limit) / 4)


class Requests(dict[str, Request]):
    def __init__(self, world: World) -> None:
        super().__init__()
        self.queue: list[Request] = []  # In order of arrival.
        self.totals: Counter[str] = Counter()
        self.drafted: Counter[str] = Counter()  # Tokens, by model.
        self.accepted: Counter[str] = Counter()
        self._world = world

    def enqueue(self, request: Request) -> None:
        self[request.job.id] = request
        request._waiting_since.clear()
        insort(self.queue, request, key=lambda each: each.arrival)

    def resume(self, resubmit: Resubmit) -> None:
        request = Request(resubmit.job, resubmit.arrival, resubmit.retries)
        request.chain.extend(resubmit.reply)
        self.totals["resumed_streams"] += 1
        self.enqueue(request)

    def end(self, request: Request, refusal: Refusal | None = None) -> None:
        """Forgets a request. A sequence that it still has is halted by the next round."""
        if request.ended:
            return
        request.ended = True
        del self[request.job.id]
        if request in self.queue:
            self.queue.remove(request)
        if refusal:
            self._world.log("request failed", warning=True, request=request.job.id, cause=refusal.kind)
            self._world.to_front(Failed(id=request.job.id, refusal=refusal))

    def started(self, request: Request, computed: int, from_disk: int) -> None:
        self.queue.remove(request)
        request.cached = min(computed, request.prompt_length)
        self.totals.update(
            looked_up_tokens=0 if request.job.inputs else request.known,
            ram_tokens=computed - from_disk,
            disk_tokens=from_disk,
            recomputed_tokens=max(0, request.retries.furthest - computed),
        )
        self._tell_prefill(request, computed)

    def advance(self, request: Request, computed_before: int, advance: Advance) -> None:
        if request.known - computed_before > 1 or request.job.inputs:
            self.totals["prefill_tokens"] += max(0, min(request.known, advance.computed) - computed_before)
        if advance.drafted:
            self.drafted[request.job.model] += advance.drafted
            self.accepted[request.job.model] += advance.accepted
            self.totals.update(drafted_tokens=advance.drafted, accepted_tokens=advance.accepted)
        failures = request.retries.failures
        request.retries = request.retries.reached(advance.computed)
        if request.retries.failures != failures:
            self._world.to_front(Interrupted(id=request.job.id, retries=request.retries))
        if advance.results and not request.ended:
            self._world.to_front(Results(id=request.job.id, values=advance.results))
            self.end(request)
        if not advance.tokens:
            self._tell_prefill(request, advance.computed)
            return
        assert advance.position == request.known - request.prompt_length, "a runner skipped or repeated a token"
        request.chain.extend(advance.tokens)
        self.totals["generated_tokens"] += count(advance.tokens)
        if not request.ended:
            self._world.to_front(
                Generated(
                    id=request.job.id, position=advance.position, tokens=advance.tokens, logprobs=advance.logprobs
                )
            )
        if request.complete:
            self.end(request)

    def _tell_prefill(self, request: Request, computed: int) -> None:
        if not request.ended and request.known == request.prompt_length:
            self._world.to_front(Prefilled(id=request.job.id, computed=computed, cached=request.cached))

    def preempted(self, request: Request) -> None:
        if not request.ended:
            self.totals["preemptions"] += 1
            self._world.log("request preempted", request=request.job.id)
            self.enqueue(request)

    def interrupted(self, request: Request, refusal: Refusal) -> bool:
        """Requeues it, or ends it with `refusal` if it has no try left. Tells whether it was ended."""
        if request.ended:
            return False
        request.retries = request.retries.failed()
        if request.retries.exhausted:
            self.end(request, refusal)
            return True
        self.totals["resumed_streams"] += 1
        self._world.log("request requeued", request=request.job.id, failures=request.retries.failures)
        self._world.to_front(Interrupted(id=request.job.id, retries=request.retries))
        self.enqueue(request)
        return False
