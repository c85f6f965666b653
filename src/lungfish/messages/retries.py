"""The retry rule, for a request that was in the hands of a process when that process failed."""

from typing import Self

from lungfish.message import Message

MAX_FAILURES = 3


class Retries(Message):
    """A request is tried again twice, the second time alone, and fails at the third. Progress clears the count."""

    failures: int = 0
    furthest: int = 0  # The most tokens that it has had computed.

    @property
    def alone(self) -> bool:
        """Its next try is its last, so nothing else may run beside it and take the blame."""
        return self.failures >= MAX_FAILURES - 1

    @property
    def exhausted(self) -> bool:
        return self.failures >= MAX_FAILURES

    def failed(self) -> Self:
        return self.model_copy(update={"failures": self.failures + 1})

    def reached(self, computed: int) -> Self:
        return type(self)(furthest=computed) if computed > self.furthest else self
