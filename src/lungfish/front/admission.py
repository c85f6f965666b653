"""Questions for admission, which are asked again until some process has answered them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TypeVar

import trio

from lungfish.front.stream import RefusedError
from lungfish.link import Link
from lungfish.messages.admission import Answer, AnyQuestion, Lane, Refused, ToAdmission, Withdraw, lane_of
from lungfish.messages.control import ActorList
from lungfish.messages.refusal import Broken
from lungfish.messages.retries import MAX_FAILURES, Retries

_Expected = TypeVar("_Expected", bound=Answer)

# In each lane. Bounds what the link holds, and what a death can be blamed on.
_MAX_ASKED = 16

_FATAL = Broken(
    message=f"Preparing this request's prompt stopped the admission process {MAX_FAILURES} times. "
    "Simplify its schemas or shorten it; the server's log has the cause."
)


@dataclass
class _Pending:
    question: AnyQuestion
    lane: Lane
    retries: Retries = field(default_factory=Retries)
    answer: Answer | None = None
    answered: trio.Event = field(default_factory=trio.Event)


class AdmissionClient:
    def __init__(self) -> None:
        self._link: Link[ToAdmission, Answer] | None = None
        self._started = False
        self.failure: str | None = None  # Why admission cannot start.
        self._waiting: dict[str, _Pending] = {}  # Unanswered, in order of arrival.
        self._asked: dict[str, _Pending] = {}  # Sent on this link. Its client may have left since.

    @property
    def ready(self) -> bool:
        return self._started and self._link is not None

    def follow(self, listed: ActorList) -> None:
        """Questions wait while admission starts, so that a death before it could read them is not blamed on them."""
        actor = next((actor for actor in listed.actors if actor.role == "admission"), None)
        self._started, self.failure = (actor.ready, actor.failure) if actor else (False, None)
        self._send()

    async def ask(self, question: AnyQuestion, expected: type[_Expected]) -> _Expected:
        pending = self._waiting[question.id] = _Pending(question, lane_of(question))
        try:
            self._send()
            await pending.answered.wait()
        finally:
            self._waiting.pop(question.id, None)
            if self._link is not None and question.id in self._asked:
                self._link.send(Withdraw(id=question.id))
            self._send()
        if isinstance(pending.answer, Refused):
            raise RefusedError(pending.answer.refusal)
        assert isinstance(pending.answer, expected)
        return pending.answer

    async def attach(self, link: Link[ToAdmission, Answer]) -> None:
        self._link = link
        self._send()
        async for answer in link:
            self._settle(self._asked.pop(answer.id), answer)
            self._send()
        self._link = None
        asked, self._asked = self._asked, {}
        for id, pending in asked.items():
            pending.retries = pending.retries.failed()
            if pending.retries.exhausted:
                self._settle(pending, Refused(id=id, refusal=_FATAL))

    def _settle(self, pending: _Pending, answer: Answer) -> None:
        self._waiting.pop(answer.id, None)
        pending.answer = answer
        pending.answered.set()

    def _send(self) -> None:
        if self.failure:
            for id, pending in list(self._waiting.items()):
                self._settle(pending, Refused(id=id, refusal=Broken(message=self.failure)))
        if self._link is None or not self._started:
            return
        asked = Counter(pending.lane for pending in self._asked.values())
        for id, pending in self._waiting.items():
            if id in self._asked or asked[pending.lane] >= _MAX_ASKED:
                continue
            alone = pending.retries.alone or any(other.retries.alone for other in self._asked.values())
            if alone and self._asked:
                return
            asked[pending.lane] += 1
            self._asked[id] = pending
            self._link.send(pending.question)
