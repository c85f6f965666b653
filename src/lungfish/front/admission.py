"""Questions for admission, which are asked again until some process has answered them."""

from dataclasses import dataclass, field

import trio

from lungfish.link import Link
from lungfish.messages.admission import Answer, Question, Refused
from lungfish.messages.refusal import Broken

MAX_FAILURES = 3
# Bounds what the link holds, and how many requests a death can be blamed on.
_MAX_ASKED = 16

_FATAL = Broken(
    message=f"Preparing this request's prompt stopped the admission process {MAX_FAILURES} times. "
    "Simplify its schemas or shorten it; the server's log has the cause."
)


@dataclass
class _Pending:
    question: Question
    failures: int = 0
    answer: Answer | None = None
    answered: trio.Event = field(default_factory=trio.Event)

    @property
    def suspect(self) -> bool:
        """Its next try is its last, so it goes alone."""
        return self.failures == MAX_FAILURES - 1

    def settle(self, answer: Answer) -> None:
        self.answer = answer
        self.answered.set()


class AdmissionClient:
    def __init__(self) -> None:
        self._link: Link[Question, Answer] | None = None
        self._started = False
        self._waiting: dict[str, _Pending] = {}  # Unanswered, in order of arrival.
        self._asked: dict[str, _Pending] = {}  # Sent on this link. Its client may have left since.

    @property
    def ready(self) -> bool:
        return self._started and self._link is not None

    def set_started(self, started: bool) -> None:
        """Questions wait while admission starts, so that a death before it could read them is not blamed on them."""
        self._started = started
        self._send()

    async def ask(self, question: Question) -> Answer:
        pending = self._waiting[question.id] = _Pending(question)
        try:
            self._send()
            await pending.answered.wait()
        finally:
            self._waiting.pop(question.id, None)
            self._send()
        assert pending.answer is not None
        return pending.answer

    async def attach(self, link: Link[Question, Answer]) -> None:
        self._link = link
        self._send()
        async for answer in link:
            self._settle(self._asked.pop(answer.id), answer)
            self._send()
        self._link = None
        asked, self._asked = self._asked, {}
        for id, pending in asked.items():
            pending.failures += 1
            if pending.failures == MAX_FAILURES:
                self._settle(pending, Refused(id=id, refusal=_FATAL))

    def _settle(self, pending: _Pending, answer: Answer) -> None:
        self._waiting.pop(answer.id, None)
        pending.settle(answer)

    def _send(self) -> None:
        if self._link is None or not self._started:
            return
        for id, pending in self._waiting.items():
            if id in self._asked:
                continue
            alone = pending.suspect or any(other.suspect for other in self._asked.values())
            if len(self._asked) >= (1 if alone else _MAX_ASKED):
                return
            self._asked[id] = pending
            self._link.send(pending.question)
