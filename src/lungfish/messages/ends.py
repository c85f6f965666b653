"""Who is at the ends of a link."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from lungfish.message import Message

Out = TypeVar("Out", bound=Message)
In = TypeVar("In", bound=Message)

Role = Literal["supervisor", "front", "admission", "scheduler", "runner", "persistence", "spare"]


class ActorName(Message):
    """Outlives any one process. Only runners have an index other than 0."""

    role: Role
    index: int = 0

    def __str__(self) -> str:
        return f"{self.role} {self.index}" if self.index else self.role


@dataclass(frozen=True)
class End(Generic[Out, In]):
    """One end of a kind of link: who is at the other, and the union of messages that they may send."""

    peer: Role
    receives: object
