"""Gathers the tokens of quick steps into fewer reports.

Each report wakes the scheduler, the front and a client, which on a small machine take their time from the model.
"""

import time
from collections.abc import Callable, Iterable

from lungfish.messages.runner import Advance, Report, Stepped
from lungfish.tokens import count

_MOST_TOKENS = 16  # Well inside the margin by which a lease is renewed.


class Reporter:
    def __init__(self, report: Callable[[Report], None], seconds: float) -> None:
        self._report = report
        self._seconds = seconds
        self._held: dict[int, Advance] = {}
        self._flushed = 0.0

    def send(self, report: Report) -> None:
        """Sends it now, after the tokens that came before it."""
        self.flush()
        self._report(report)

    def gather(self, advances: Iterable[Advance]) -> None:
        for advance in advances:
            earlier = self._held.get(advance.attempt)
            self._held[advance.attempt] = _joined(earlier, advance) if earlier else advance
        # A reply's first token never waits.
        urgent = any(not each.position or count(each.tokens) >= _MOST_TOKENS for each in self._held.values())
        if urgent or time.monotonic() - self._flushed >= self._seconds:
            self.flush()

    def flush(self) -> None:
        if self._held:
            self._report(Stepped(advances=tuple(self._held.values())))
            self._held.clear()
            self._flushed = time.monotonic()


def _joined(earlier: Advance, later: Advance) -> Advance:
    return Advance(
        attempt=later.attempt,
        computed=later.computed,
        position=earlier.position,
        tokens=earlier.tokens + later.tokens,
        logprobs=earlier.logprobs + later.logprobs,
        drafted=earlier.drafted + later.drafted,
        accepted=earlier.accepted + later.accepted,
    )
