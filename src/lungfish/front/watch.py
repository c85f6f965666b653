"""The one place where a request's life is logged and measured."""

import time

import structlog

from lungfish.front.live import Live
from lungfish.metrics import Metrics

log = structlog.get_logger()


class Watch:
    """Made when a request arrives."""

    def __init__(self, id: str, model: str, metrics: Metrics) -> None:
        self._log = log.bind(request=id, model=model)
        self._timer = metrics.timer(model)
        self._arrived = time.monotonic()
        self._first_token: float | None = None

    def accepted(self, live: Live) -> None:
        self._log.debug("accepted", prompt_tokens=live.prompt_tokens, max_tokens=live.job.max_tokens)

    def tokens(self, count: int) -> None:
        if self._first_token is None:
            self._first_token = self._age()
        self._timer.tokens(count)

    def ended(self, live: Live, reason: str, reply_tokens: int) -> None:
        self._log.info(
            "replied",
            reason=reason,
            prompt_tokens=live.prompt_tokens,
            cached_tokens=live.cached or 0,
            reply_tokens=reply_tokens,
            first_token_seconds=self._first_token,
            seconds=self._age(),
        )

    def _age(self) -> float:
        return round(time.monotonic() - self._arrived, 3)


def refused(id: str, kind: str, status: int, metrics: Metrics) -> None:
    """The message is left out, since it may quote the request."""
    metrics.refused(kind)
    (log.warning if status >= 500 else log.info)("refused", request=id, cause=kind, status=status)
