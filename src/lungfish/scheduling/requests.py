"""Every live request: the queue, and what the front is told as each moves on or ends."""

from bisect import insort
from collections import Counter

from lungfish.messages.refusal import Refusal
from lungfish.messages.runner import Advance
from lungfish.messages.scheduler import Failed, Generated, Interrupted, Prefilled, Resubmit
from lungfish.scheduling.request import Request
from lungfish.scheduling.sequence import Sequence
from lungfish.scheduling.starting import Started
from lungfish.scheduling.world import World
from lungfish.tokens import TOKEN_BYTES


class Requests(dict[str, Request]):
    def __init__(self, world: World) -> None:
        super().__init__()
        self.queue: list[Request] = []  # In order of arrival.
        self.totals: Counter[str] = Counter()
        self._world = world

    def enqueue(self, request: Request) -> None:
        self[request.job.id] = request
        request.yielding_since = request.squeezed_since = None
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

    def started(self, started: Started) -> None:
        sequence, request = started.sequence, started.sequence.request
        self.queue.remove(request)
        self.totals.update(
            looked_up_tokens=request.known,
            ram_tokens=sequence.computed - started.from_disk,
            disk_tokens=started.from_disk,
            recomputed_tokens=max(0, request.retries.furthest - sequence.computed),
        )
        self._tell_prefill(sequence)

    def advance(self, sequence: Sequence, advance: Advance) -> None:
        request = sequence.request
        behind = request.known - sequence.computed
        if behind > 1:
            self.totals["prefill_tokens"] += max(0, min(behind, advance.computed - sequence.computed))
        sequence.computed = advance.computed
        before, request.retries = request.retries, request.retries.reached(advance.computed)
        if before.failures != request.retries.failures:
            self._world.to_front(Interrupted(id=request.job.id, retries=request.retries))
        if not advance.tokens:
            self._tell_prefill(sequence)
            return
        assert advance.position == request.known - request.prompt_length, "a runner skipped or repeated a token"
        request.chain.extend(advance.tokens)
        self.totals["generated_tokens"] += len(advance.tokens) // TOKEN_BYTES
        if not request.ended:
            self._world.to_front(
                Generated(
                    id=request.job.id, position=advance.position, tokens=advance.tokens, logprobs=advance.logprobs
                )
            )
        if request.complete:
            self.end(request)

    def _tell_prefill(self, sequence: Sequence) -> None:
        request = sequence.request
        if not request.ended and request.known == request.prompt_length:
            self._world.to_front(Prefilled(id=request.job.id, computed=sequence.computed, cached=sequence.cached))

    def preempted(self, request: Request) -> None:
        if not request.ended:
            self.totals["preemptions"] += 1
            self._world.log("request preempted", request=request.job.id)
            self.enqueue(request)

    def interrupted(self, request: Request, refusal: Refusal) -> bool:
        """The retry rule. Tells whether the request has failed for good."""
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
